"""Inboxes and outboxes: order, fairness, back-pressure, restarts, names, and what the tools show of them."""

import contextlib
import re
import time

import anyio
import numpy as np
import pytest
import torch

import rl_bridge
import transport
from rl_bridge import blocking
from rl_bridge._tools.trace import evidence
from tests.etcd import Certificates, free_address
from tests.procs import times_out_saying, until
from tests.rl_bridge.job.rollouts.soak import soak
from tests.rl_bridge.tools.inspect.commands import run, status
from tests.rl_bridge.tools.trace.rig import closed
from tests.transport import samples

ITEM = 32 << 10  # what a small item counts as


def put(outbox, numbers, version=0, **options):
    for number in numbers:
        outbox.put({"n": torch.tensor(number)}, version=version, **options)


def take(inbox, count, **options):
    return [inbox.get(timeout=30, **options).tensors["n"].item() for _ in range(count)]


def is_empty(inbox):
    with pytest.raises(TimeoutError):
        inbox.get(timeout=0.05)
    return True


@pytest.mark.anyio
@pytest.mark.parametrize(("anyio_backend", "backend"), [("asyncio", "shm"), ("trio", "tcp")])
async def test_items_are_exact_copies_and_cancelled_calls_lose_none(url, anyio_backend, backend):
    def items():
        return [
            samples.every_dtype("cpu"),
            {},
            {"large": samples.noise(40 << 20, 1)},
            {"t": torch.eye(3).T[1:]},
        ]

    async def send():
        async with rl_bridge.Outbox(url, "r", group="gen", backend=backend) as outbox:
            for number, tensors in enumerate(items()):
                await outbox.put(tensors, version=np.int64(number), meta={"reward": number / 2})
                for tensor in tensors.values() if number else ():
                    tensor.zero_()
                await anyio.sleep(0.005)

    got = []
    async with anyio.create_task_group() as group:
        group.start_soon(send)  # first, so that it has to wait for the inbox
        await anyio.sleep(0.05)
        async with rl_bridge.Inbox(url, "r") as inbox:
            while len(got) < 4:
                with anyio.move_on_after(0.001):
                    got.append(await inbox.get())
    for number, (item, sent) in enumerate(zip(got, items(), strict=True)):
        samples.assert_same(item.tensors, sent)
        assert (item.group, item.version, item.sequence) == ("gen", number, number)
        assert item.meta == {"reward": number / 2}
    with pytest.raises(transport.Closed):
        await inbox.get()


def test_items_travel_under_tls_and_another_jobs_token_is_refused(tmp_path, monkeypatch):
    for pair in Certificates(tmp_path).env.items():
        monkeypatch.setenv(*pair)
    sent = {"w": samples.noise(3 << 20, 1)}
    with (
        blocking.Coordinator(token="ours") as coordinator,
        blocking.Inbox(coordinator.url, "r", token="ours", backend="tcp") as inbox,
        blocking.Outbox(coordinator.url, "r", group="g", token="ours") as outbox,
    ):
        with pytest.raises(transport.AuthError):
            blocking.Outbox(coordinator.url, "r", group="g", token="theirs").__enter__()
        for _ in range(3):
            outbox.put(sent, version=0)
        for _ in range(3):
            samples.assert_same(inbox.get(timeout=30).tensors, sent)


def test_outboxes_take_turns_and_a_full_one_holds_up_only_itself(url):
    with (
        blocking.Inbox(url, "r", max_bytes=10 * ITEM) as inbox,
        blocking.Outbox(url, "r", group="fast") as fast,
        blocking.Outbox(url, "r", group="slow") as slow,
    ):
        put(fast, range(10))
        fast.flush()
        with pytest.raises(TimeoutError, match="inbox 'r' is not taking items"):
            put(fast, [-1], timeout=0.1)
        put(slow, [100, 101])
        slow.flush()
        assert inbox.statistics().waiting == 12
        assert take(inbox, 5) == [0, 100, 1, 101, 2]
        put(fast, [10, 11, 12], timeout=30)
        assert take(inbox, 10) == list(range(3, 13))
        with pytest.raises(TimeoutError, match=r"inbox 'r' has no item; groups \['fast', 'slow'\]"):
            inbox.get(timeout=0)


def test_outboxes_that_come_and_go_are_held_back_too(url):
    with blocking.Inbox(url, "r", max_bytes=2 * ITEM) as inbox:
        for numbers in ([0, 1], [2]):
            with blocking.Outbox(url, "r", group="g") as outbox:
                put(outbox, numbers)
        until(lambda: not inbox.statistics().groups["g"].outboxes)
        with blocking.Outbox(url, "r", group="g") as outbox:
            times_out_saying("has not let this outbox in yet", put, outbox, [-1])
            assert sorted(take(inbox, 3)) == [0, 1, 2]
            put(outbox, [3], timeout=30)
            assert take(inbox, 1) == [3]


def test_old_items_are_refused_and_the_tools_show_it(url, tmp_path, monkeypatch):
    monkeypatch.setenv("RL_BRIDGE_TRACE_DIR", str(tmp_path))
    with blocking.Inbox(url, "r") as inbox, blocking.Outbox(url, "r", group="[b]gen") as outbox:
        for version in (1, 1, 2, 3, 3):
            put(outbox, [version], version)
        outbox.flush()
        assert take(inbox, 1, min_version=3) == [3]
        traffic = {
            "outboxes": 1,
            "received": 5,
            "bytes": 40,
            "taken": 1,
            "refused": 3,
            "waiting": 1,
            "version": 3,
        }
        assert inbox.statistics().groups == {"[b]gen": rl_bridge.GroupTraffic(**traffic)}
        (shown,) = status(url)["inboxes"]
        assert (shown["name"], shown["error"], shown["groups"]) == ("r", None, {"[b]gen": traffic})
        assert re.search(r"\nr +\[b\]gen +1 +3 +1 +1 +3 +40 bytes", run("status", url).stdout)
        until(lambda: outbox.statistics().pending == 1)
        scraped = {
            (s.name, s.labels.get("outcome")): s.value
            for family in rl_bridge.Metrics().collect()
            for s in family.samples
            if (s.labels["inbox"], s.labels["group"]) == ("r", "[b]gen")
        }
        assert scraped["rl_bridge_inbox_items_total", "refused"] == 3
        assert scraped["rl_bridge_outbox_items_total", None] == 5
        (dump,) = evidence.from_job(url, 5).dumps
        assert [event.kind for event in dump.events].count("refuse") == 3
        with pytest.raises(TimeoutError):
            inbox.get(min_version=4, timeout=0)
    assert not any(family.samples for family in rl_bridge.Metrics().collect())
    closed(tmp_path, 2)
    dumps = {path.name[0]: path.read_text() for path in tmp_path.iterdir()}
    assert (dumps["i"].count('"kind":"refuse"'), dumps["o"].count('"kind":"put"')) == (4, 5)
    assert "an outbox of group '[b]gen'" in dumps["i"]


def test_bad_items_are_named_and_cost_nothing(url):
    with blocking.Inbox(url, "r", max_bytes=1 << 20) as inbox, blocking.Outbox(url, "r", group="g") as outbox:
        for tensors, options, error, text in [
            ({"w": torch.zeros(1 << 18)}, {}, ValueError, "inbox 'r' holds at most 1048576.*max_bytes"),
            ({}, {"meta": bytes(2 << 20)}, ValueError, "holds at most"),
            ({}, {"meta": object()}, TypeError, "meta must be plain data"),
            ({}, {"version": None}, ValueError, "once it has synced"),
            ({}, {"version": 1.5}, TypeError, "version"),
            ({}, {"version": -1}, ValueError, "version"),
            ({"w": [1]}, {}, TypeError, "'w' is a list"),
            ({1: torch.zeros(1)}, {}, TypeError, "names must be strings"),
            (torch.zeros(1), {}, TypeError, "mapping"),
        ]:
            with pytest.raises(error, match=text):
                outbox.put(tensors, **{"version": 0, **options})
        put(outbox, [7])
        assert (take(inbox, 1), is_empty(inbox)) == ([7], True)
        with (
            blocking.Outbox(url, "misspelt", group="g") as lost,
            pytest.raises(TimeoutError, match=r"no inbox 'misspelt', only \['r'\]"),
        ):
            put(lost, [0], timeout=0.05)
    for make in (
        lambda: rl_bridge.Inbox(url, ""),
        lambda: rl_bridge.Inbox(url, "r", max_bytes=5),
        lambda: rl_bridge.Outbox(url, "r", group=None),
    ):
        with pytest.raises(ValueError, match="must be"):
            make()


def test_a_name_is_held_by_one_inbox_and_the_next_gets_exactly_what_was_not_taken(store_url):
    with blocking.Outbox(store_url, "r", group="g") as outbox:
        with blocking.Inbox(store_url, "r") as first:
            with pytest.raises(ValueError, match="already has an inbox 'r'"):
                blocking.Inbox(store_url, "r").__enter__()
            put(outbox, range(6))
            assert take(first, 4) == [0, 1, 2, 3]
            outbox.flush()
        put(outbox, [6])
        with pytest.raises(TimeoutError, match="1 items of group 'g' have not arrived"):
            outbox.flush(timeout=0.05)
        with blocking.Inbox(store_url, "r") as second:
            assert (take(second, 3), is_empty(second)) == ([4, 5, 6], True)
        assert outbox.statistics().resent == 2


def _hold(parent, url, lease):
    with blocking.Inbox(url, "r", lease=lease) as inbox:
        parent.send("open")
        while True:
            parent.send(take(inbox, parent.recv()))


@pytest.mark.parametrize("fault", ["kill", "freeze"])
def test_an_inbox_that_is_lost_is_replaced_and_its_items_come_again(url, spawn, fault):
    old = spawn(_hold, url, 60 if fault == "kill" else 1.5)
    assert old.recv() == "open"
    with blocking.Outbox(url, "r", group="g", lease=60) as outbox:
        put(outbox, range(5))
        assert old.ask(2) == [0, 1]
        until(lambda: outbox.statistics().pending == 3)
        outbox.flush()
        getattr(old, fault)()
        put(outbox, [5])
        with blocking.Inbox(url, "r", join_timeout=30) as new:
            assert (take(new, 4), is_empty(new)) == ([2, 3, 4, 5], True)
            if fault == "freeze":
                old.send(1)
                old.thaw()
                with pytest.raises(rl_bridge.Dropped, match="has taken its name"):
                    old.recv()


def test_items_flow_without_the_coordinator_and_the_name_comes_back_with_it():
    with contextlib.ExitStack() as stack:
        with blocking.Coordinator(free_address()) as coordinator:
            url = coordinator.url
            inbox = stack.enter_context(blocking.Inbox(url, "r", lease=1))
            outbox = stack.enter_context(blocking.Outbox(url, "r", group="g"))
            put(outbox, [0])
            outbox.flush()
        time.sleep(1.1)
        put(outbox, [1])
        assert take(inbox, 2) == [0, 1]
        with (
            blocking.Coordinator(url.removeprefix("tcp://")),
            blocking.Outbox(url, "r", group="late") as late,
        ):
            put(late, [2], timeout=30)
            assert take(inbox, 1) == [2]


def test_leaving_with_items_that_reached_no_inbox_is_an_error_unless_the_run_has_finished(url):
    def leave(then):
        with blocking.Outbox(url, "r", group="g", linger=0.2) as outbox:
            with blocking.Inbox(url, "r"):
                put(outbox, [0])
            put(outbox, [1])
            then(outbox)

    def finish(outbox):
        weights = {"w": torch.zeros(1)}
        with blocking.Publisher(url) as publisher, blocking.Subscriber(url, weights, group="g") as subscriber:
            publisher.publish({"w": torch.ones(1)}, version=0)
            publisher.finish()
            assert list(subscriber) == [0]
        with pytest.raises(rl_bridge.RunFinished):
            put(outbox, range(10_000), timeout=10)

    with pytest.raises(TimeoutError, match="of group 'g' have not arrived"):
        leave(lambda _: None)
    leave(finish)


def test_killed_frozen_and_cut_outboxes_lose_double_and_reorder_nothing():
    tally = soak(6000, seed=1, every=300)
    assert tally["items"] >= 6000
    assert min(tally["kill"], tally["freeze"], tally["cut"]) >= 4
