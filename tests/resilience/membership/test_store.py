"""One suite for both stores, and then what only etcd has: clusters, compaction, TLS and several jobs."""

import contextlib
import functools
import http.server
import threading
import time
import urllib.request

import anyio
import psutil
import pytest
import torch

from resilience._membership.store import check_url, connect
from resilience._membership.store.base import Put, Txn
from rl_bridge.blocking import Coordinator, Publisher, Subscriber
from tests.etcd import Certificates, Etcd, free_ports
from transport import AuthError, PeerLost, ProtocolError
from transport._runtime import inject
from transport._runtime.io_thread import IoThread


@pytest.fixture
def url(store_url):
    return store_url


def on_engine(test):
    @functools.wraps(test)
    def run(**fixtures):
        async def bounded():
            with anyio.fail_after(30):
                await test(**fixtures)

        engine = IoThread.acquire()
        try:
            engine.call_blocking(bounded)
        finally:
            engine.release()

    return run


class Mirror:
    def __init__(self, store):
        self.store, self.revision, self.records, self.seen = store, 0, {}, []

    async def step(self):
        self.seen.append(changes := await self.store.changes())
        assert changes.revision >= self.revision
        merged = ({} if changes.reset else self.records) | changes.records
        self.revision, self.records = changes.revision, {key: r for key, r in merged.items() if r}

    async def reach(self, revision):
        while self.revision < revision:
            await self.step()
        return {key: record.value for key, record in self.records.items()}

    async def write(self, writes, expect=None):
        return await self.reach(await self.store.commit(Txn(writes, expect or {})))


@contextlib.asynccontextmanager
async def opened(url, lease=20.0):
    async with contextlib.aclosing(await connect(url, b"", lease)) as store:
        mirror = Mirror(store)
        await mirror.step()
        assert mirror.seen[0].reset
        yield mirror


@on_engine
async def test_writes_reach_every_watcher_and_a_late_one(url):
    values = {"a": bytes(range(256)) * 1000, "empty": b"", "view/grüppe 1/\n": b"\n"}
    async with opened(url) as one, opened(url) as other:
        assert one.store.local_host == "127.0.0.1"
        assert await one.write({key: Put(value) for key, value in values.items()}) == values
        assert await other.reach(one.revision) == values
        created = one.revision
        assert set(await one.write({"a": Put(b"2"), "empty": None})) == set(values) - {"empty"}
        assert (one.records["a"].created, one.records["a"].revision) == (created, one.revision)
        async with opened(url) as late:
            assert late.records == one.records


@on_engine
async def test_quiet_keys_reach_only_those_who_ask(url):
    async with opened(url) as m, opened(url) as listener:
        assert await m.write({"+a": Put(b"1"), "a": Put(b"")}) == {"a": b""}
        listener.store.watch_quiet()
        while "+a" not in listener.records:
            await listener.step()
        await listener.reach(reached := m.revision)
        assert await m.store.commit(Txn({"+a": None, "+b": Put(b"2")}))
        while "+b" not in listener.records:
            await listener.step()
        assert (set(listener.records), listener.revision) == ({"a", "+b"}, reached)
        assert await m.store.read_quiet() == {"+b": listener.records["+b"]}
        assert await m.write({"b": Put(b"")}) == {"a": b"", "b": b""}
        async with opened(url) as late:
            assert set(late.records) == {"a", "b"}


@on_engine
async def test_a_transaction_is_all_or_nothing(url):
    async with opened(url) as m:
        await m.write({"a": Put(b"1")}, {"a": 0})
        now = m.records["a"].revision
        for expect in {"a": 0}, {"a": now + 1}, {"a": now, "b": now}:
            assert await m.store.commit(Txn({"a": None, "b": Put(b"2")}, expect)) is None
        assert await m.store.commit(Txn({"a": None, "b": Put(b"2", lease=12345)})) is None
        assert await m.store.commit(Txn({"absent": None})) == 0
        assert await m.write({"a": None, "b": Put(b"3")}, {"a": now, "b": 0}) == {"b": b"3"}
        assert [set(changes.records) for changes in m.seen] == [set(), {"a"}, {"a", "b"}]


@on_engine
async def test_racing_writers_lose_no_update(url):
    async def count():
        async with opened(url) as m:
            done = 0
            while done < 10:
                old = m.records["n"]
                txn = Txn({"n": Put(b"%d" % (int(old.value) + 1))}, {"n": old.revision})
                done += await m.store.commit(txn) is not None
                await m.reach(old.revision + 1)
                while m.records["n"] == old:
                    await m.step()

    async with opened(url) as m:
        await m.write({"n": Put(b"0")})
        async with anyio.create_task_group() as group:
            for _ in range(4):
                group.start_soon(count)
        assert (await m.write({"end": Put(b"")}))["n"] == b"40"


@on_engine
async def test_on_etcd_a_renewal_that_joins_an_earlier_one_counts_from_then(etcd):
    async with opened(etcd.url("renewals")) as m:
        lease, before, (node,) = await m.store.grant(20), time.monotonic(), etcd.nodes
        node.freeze()
        with anyio.move_on_after(0.05):
            await m.store.renew(lease)
        node.thaw()
        after = time.monotonic()
        assert before <= await m.store.renew(lease) < after


@on_engine
async def test_a_lease_outlives_its_connection_and_ends_without_renewals(url):
    async with opened(url) as first:
        started = time.monotonic()
        kept, neglected = await first.store.grant(1), await first.store.grant(1)
        await first.write({"kept": Put(b"", kept), "neglected": Put(b"", neglected)})
    async with opened(url) as m:
        assert m.records["kept"].lease == kept
        while "neglected" in m.records:
            assert await m.store.renew(kept)
            with anyio.move_on_after(0.2):
                await m.step()
        assert time.monotonic() - started > 0.8  # the coordinator's clock may be a tick behind
        assert set(m.records) == {"kept"}
        assert not await m.store.renew(neglected)
        assert not await m.store.renew(12345)
        assert await m.store.commit(Txn({"late": Put(b"", neglected)})) is None


@on_engine
async def test_a_cancelled_request_leaves_the_answers_in_order(url):
    async with opened(url) as m:
        for delay in 0, 0.0001, 0.001:
            with anyio.move_on_after(delay):
                await m.store.commit(Txn({"a": Put(b"")}))
            assert await m.store.commit(Txn({"b": Put(b"")}, {"never": 7})) is None


@on_engine
async def test_closing_wakes_a_waiter_and_leaves_no_descriptor(url):
    before = psutil.Process().num_fds()
    async with opened(url) as m, anyio.create_task_group() as group:
        await m.store.grant(1)
        group.start_soon(m.store.aclose)
        with pytest.raises(PeerLost, match="closed by this side"):
            await m.store.changes()
    while psutil.Process().num_fds() > before:
        await anyio.sleep(0.01)


@on_engine
async def test_jobs_on_one_etcd_do_not_see_each_other(etcd):
    async with contextlib.AsyncExitStack() as stack:
        names = "run", "run0", "run.", "run-2"  # "." and "0" are the neighbours of "/"
        jobs = {name: await stack.enter_async_context(opened(etcd.url(name))) for name in names}
        for name, m in jobs.items():
            await m.write({name: Put(b""), "head": Put(name.encode())}, {"head": 0})
        for name, m in jobs.items():
            expected = {name: b"", "head": name.encode(), "end": b""}
            assert await m.write({"end": Put(b"")}) == expected
            async with opened(etcd.url(name)) as late:
                assert await late.reach(0) == expected


@on_engine
async def test_a_watch_survives_compaction(etcd):
    url, (node,), overtaken = etcd.url("compaction"), etcd.nodes, []

    def overtake(path, request):
        if (
            path == "watch"
            and request["create_request"]["start_revision"] > writer.revision
            and not overtaken
        ):
            node.call("kv/deleterange", {"key": b"/rl-bridge/compaction/old"})
            revision = node.call("kv/put", {"key": b"/rl-bridge/compaction/new"})["header"]["revision"]
            node.call("kv/compaction", {"revision": revision})
            overtaken.append(int(revision))

    async with opened(url) as writer:
        await writer.write({"old": Put(b"")})
        with inject("etcd.request", overtake):
            async with opened(url) as slow:
                await slow.step()
                assert await slow.reach(overtaken[0]) == {"new": b""}
                assert slow.seen[-1].reset
                await writer.write({"newer": Put(b"")})
                assert set(await slow.reach(writer.revision)) == {"new", "newer"}


@on_engine
async def test_a_watch_that_falls_silent_on_a_node_that_answers_is_replaced(etcd):
    url, silenced = etcd.url("silent"), []

    def silence(path, request):
        if path == "watch" and not silenced:
            silenced.append(request)
            request["create_request"]["start_revision"] += 1 << 40

    with inject("etcd.request", silence):
        async with opened(url, lease=1.5) as m:
            await m.store.commit(Txn({"first": Put(b"1")}))
            with anyio.fail_after(15):
                assert await m.write({"second": Put(b"2")}) == {"first": b"1", "second": b"2"}
            assert silenced
            assert [changes.reset for changes in m.seen] == [True] + [False] * (len(m.seen) - 1)


@on_engine
async def test_a_renewal_that_a_frozen_node_passes_on_late_does_not_end_the_lease(etcd):
    url, (node,), held_up = etcd.url("late"), etcd.nodes, []

    def hold_up(path, request):
        if path == "kv/txn":
            held_up.append(request)
            raise PeerLost("the node froze")

    async with opened(url) as first:
        lease = await first.store.grant(1)
        await first.write({"kept": Put(b"", lease)})
    async with opened(url) as second:
        with inject("etcd.request", hold_up), pytest.raises(PeerLost):
            await second.store.renew(lease)
    async with opened(url) as m:
        assert await m.store.renew(lease)
        node.call("kv/txn", held_up[0])
        node.call(
            "lease/revoke", {"ID": held_up[0]["success"][-1]["request_put"]["lease"]}
        )  # its pulse runs out
        for _ in range(10):
            assert await m.store.renew(lease)
            await anyio.sleep(0.15)
        assert "kept" in await m.write({"end": Put(b"")})


@on_engine
async def test_a_node_without_a_quorum_is_given_up_and_refused():
    with Etcd(3) as etcd:
        alone, *others = etcd.nodes
        async with opened(etcd.url(nodes=[alone]), lease=60) as m:  # so no deadline of ours ends it
            await m.write({"a": Put(b"1")})
            for node in others:
                node.freeze()
            with pytest.raises(PeerLost, match="no leader"):
                await m.store.changes()
        with pytest.raises(PeerLost, match="no leader"):
            await connect(etcd.url(), b"", 1)
        alone.kill()
        for node in others:
            node.thaw()
        others[0].wait()
        async with opened(etcd.url()) as m:
            assert await m.reach(0) == {"a": b"1"}


@pytest.mark.parametrize("mutual", [False, True])
@on_engine
async def test_tls(mutual, tmp_path):
    (tmp_path / "other").mkdir()
    ours, other = Certificates(tmp_path), Certificates(tmp_path / "other")
    with Etcd(tls=ours, mutual=mutual) as etcd:
        async with opened(etcd.url()) as m:
            assert await m.write({"a": Put(b"1", await m.store.grant(5))}) == {"a": b"1"}
        bare = etcd.url().partition("?")[0]
        for bad in f"{bare}?ca={other.ca}", etcd.url().replace("127.0.0.1", "localhost"):
            with pytest.raises(AuthError, match="certificate verify failed"):
                await connect(bad, b"", 20)
        with pytest.raises((PeerLost, ProtocolError), match=r"add \?ca=FILE"):
            await connect(bare, b"", 20)
        for identity in ("", f"&cert={other.cert}&key={other.key}") if mutual else ():
            with pytest.raises((AuthError, PeerLost), match="cert="):
                await connect(f"{bare}?ca={ours.ca}{identity}", b"", 20)


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ("etcd://127.0.0.1:1", "job name"),
        ("etcd://127.0.0.1:1/a/b", "job name"),
        ("etcd://127.0.0.1/job", "host:port"),
        ("etcd://127.0.0.1:1,/job", "host:port"),
        ("etcd://a b:1/job", "no host name"),
        ("etcd://me:secret@127.0.0.1:1/job", "no user name"),
        ("etcd://127.0.0.1:1/job?cacert=x", "the options are"),
        ("etcd://127.0.0.1:1/job?ca=/no/such.pem", "cannot load ca=/no/such.pem"),
        ("etcd://127.0.0.1:1/job?ca=system&key=x", "needs cert="),
        ("http://127.0.0.1:1", "tcp://host:port or etcd://"),
        (None, "tcp://host:port or etcd://"),
    ],
)
def test_a_bad_url_says_what_is_wrong(bad, message):
    with pytest.raises(ValueError, match=message):
        check_url(bad)


def test_a_coordinator_checks_that_etcd_answers(etcd):
    dead = f"127.0.0.1:{free_ports(1)[0]}"
    url = etcd.url().replace("//", f"//{dead},")
    with Coordinator(url) as coordinator:
        assert coordinator.url == url
    with pytest.raises(PeerLost, match=f"etcd at {dead}"), Coordinator(f"etcd://{dead}/job"):
        pass


def test_another_web_server_is_not_taken_for_etcd():
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.send_error(404)

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        url = f"etcd://127.0.0.1:{server.server_port}/job"
        with pytest.raises(ProtocolError, match="client port of etcd"), Coordinator(url):
            pass


def test_a_full_etcd_is_named_and_retried_slowly(caplog):
    def alarm(action):
        node.call("maintenance/alarm", {"action": action, "memberID": member, "alarm": "NOSPACE"})

    def requests():
        with urllib.request.urlopen(f"http://{node.address}/metrics") as page:
            lines = page.read().decode().splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith("grpc_server_started_total"))

    with Etcd() as etcd, Publisher(etcd.url(), linger=0) as publisher:
        (node,), weights = etcd.nodes, {"w": torch.ones(4)}
        member = node.wait()["header"]["member_id"]
        alarm("ACTIVATE")
        with pytest.raises(PeerLost, match="alarm disarm"), Publisher(etcd.url("another")):
            pass
        before, update = requests(), publisher.publish(weights, 1)
        time.sleep(2)
        assert requests() - before < 150
        assert 1 <= caplog.text.count("alarm disarm") <= 2
        alarm("DEACTIVATE")
        with Subscriber(etcd.url(), mine := {"w": torch.zeros(4)}) as subscriber:
            assert subscriber.sync(timeout=30) == update.version
        assert torch.equal(mine["w"], weights["w"])
