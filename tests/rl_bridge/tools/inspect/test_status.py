"""`rl-bridge status`, and names from users in the output of the commands."""

import contextlib
import json
import signal
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from resilience._membership.member import Membership, new_id
from resilience._membership.records import MEMBER, TRAINING, MemberRecord
from rl_bridge import blocking
from rl_bridge._job import observing
from rl_bridge._job.text import plain
from tests.etcd import Etcd
from tests.procs import until
from tests.rl_bridge.actors import Cluster, blank, everyone, full
from tests.rl_bridge.tools.inspect.commands import run, status, verify
from transport._link.sockets import job_token
from transport._runtime.io_thread import IoThread

NASTY = "\x1b]0;title\x07\x9b2J\r\n\u202e[red]:smile:"


def roster(url):
    with observing(url, 5) as (_, observer):
        return observer.roster


def pick(rows, *keys):
    return [tuple(row[key] for key in keys) for row in rows]


@pytest.mark.parametrize("store", ["coordinator", "etcd"])
def test_a_job_with_a_lagging_a_frozen_and_a_long_dead_member(store, spawn):
    with Etcd() if store == "etcd" else blocking.Coordinator() as running:
        url = running.url() if store == "etcd" else running.url
        cluster = Cluster(url, spawn)
        (trainer,) = cluster.trainers(lease=60, backend="tcp")
        ranks, (slow,) = cluster.group("fast", 2, lease=60), cluster.group("slow", lease=60)
        trainer.publish(3)
        everyone([*ranks, slow], "sync")
        trainer.publish(7)
        everyone(ranks, "sync")
        (doomed,), (polite,) = cluster.group("doomed", lease=2), cluster.group("polite", lease=2)
        polite.close()
        doomed.kill()
        until(lambda: sum(key.startswith(MEMBER) for key in roster(url).records) == 4)
        assert not roster(url).departed  # the store has forgotten both

        found = status(url)
        assert found["version"] == 7
        assert pick(found["groups"], "group", "role", "state", "world_size", "version", "lag") == [
            (None, "trainer", "active", 1, 7, None),
            ("fast", "generator", "active", 2, 7, 0),
            ("slow", "generator", "active", 1, 3, 4),
        ]
        assert pick(found["members"], "group", "rank", "version", "backends", "error") == [
            (None, 0, 7, ["tcp"], None),
            ("fast", 0, 7, ["tcp"], None),
            ("fast", 1, 7, ["tcp"], None),
            ("slow", 0, 3, ["tcp"], None),
        ]
        assert found["members"][0]["send_rate"] > 0 < found["members"][3]["fetch_rate"]
        assert found["members"][3]["bytes_fetched"] == sum(t.nbytes for t in full(3).values())
        (drop,) = found["drops"]
        assert (drop["group"], drop["rank"]) == ("doomed", 0)
        assert drop["seconds_ago"] > 0
        assert "has died" in drop["reason"] or "silent" in drop["reason"]

        ranks[1].freeze()
        rows = [line.split() for line in run("status", url, "--timeout", 2).stdout.splitlines()]
        assert [row[:2] for row in rows if "ANSWER" in row] == [["fast", "1"]]
        assert ["slow", "generator", "active", "1", "0", "3", "4"] in rows


def test_it_says_why_a_group_is_stuck(url):
    def refuse(version):
        raise RuntimeError("no room")

    with (
        blocking.Publisher(url, linger=0) as publisher,
        blocking.Subscriber(url, blank(), group="broken", on_apply=refuse) as subscriber,
        blocking.Subscriber(url, blank(1, 3), group="short", rank=1, world_size=3),
    ):
        update = publisher.publish(full(1), version=1)
        with pytest.raises(RuntimeError, match="no room"):
            subscriber.sync(timeout=30)
        update.wait(30)
        _, broken, short = status(url)["groups"]
    assert (broken["version"], broken["lag"]) == (None, None)
    assert "no room" in broken["trouble"]
    assert (short["state"], short["trouble"]) == ("waiting", "it lacks rank [0, 2]")


def test_training_ranks_are_shown_as_replicas_and_never_verified(url):
    engine = IoThread.acquire()
    with contextlib.ExitStack() as stack:
        stack.callback(engine.release)
        job = stack.enter_context(blocking.Job(url))
        changes = job.watch()
        for rank in range(3):
            me = MemberRecord(new_id(), f"{TRAINING}3", rank, 3, min_world_size=1)
            membership = Membership(url, job_token(None), 60.0, me, None)
            engine.call_blocking(membership.join)
            stack.callback(engine.call_blocking, membership.leave)
        assert next(c for c in changes if c.kind == "regrouped").group == "replica 3"
        before = job.members()
        assert [(m.role, m.group, m.rank) for m in before] == [("replica", "replica 3", r) for r in range(3)]
        found = status(url)
        assert pick(found["groups"], "group", "role", "world_size", "version", "lag") == [
            ("replica 3", "replica", 3, None, None)
        ]
        assert pick(found["members"], "error") == [(None,)] * 3
        assert verify(url)["ranks"] == []
        with blocking.Subscriber(url, blank(), group="replica 3"), pytest.raises(LookupError, match="both"):
            job.exclude("replica 3")
        assert "rank 0 of replica 3 at" in run("exclude", url, "--group", "replica 3", "--rank", 0).stdout
        until(lambda: status(url)["groups"][0]["world_size"] == 2)
        found = status(url)
        assert found["groups"][0]["trouble"] == "down from 3 ranks: rank 0 of replica 3 was excluded"
        assert pick(found["drops"], "group", "rank", "reason") == [("replica 3", 0, "was excluded")]
        assert [m.id for m in job.members()] == [before[2].id, before[1].id]  # the last one fills the vacancy


def test_names_and_reasons_stay_plain_text(url):
    def printable(result):
        return all(line.isprintable() for line in result.output.split("\n"))

    name = "[bold]:smile:[/] 世界"
    with blocking.Publisher(url), blocking.Subscriber(url, blank(), group=name):
        with contextlib.suppress(SystemError), blocking.Subscriber(url, blank(), group="g"):
            raise type("Error", (SystemError,), {"__repr__": lambda _: NASTY})
        assert run("exclude", url, "--group", name, "--reason", NASTY).exit_code == 0
        text, as_json = run("status", url), run("status", url, "--json")
    assert printable(text)
    assert printable(as_json)
    assert f"was excluded: {plain(NASTY)}" in next(line for line in text.stdout.splitlines() if name in line)
    assert f"left on an error: {NASTY}" in [drop["reason"] for drop in json.loads(as_json.stdout)["drops"]]

    previous = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        failed = (
            run("pull", f"/dev/null/{NASTY}", "--url", url),
            run("publish", f"/dev/null/{NASTY}.safetensors"),
        )
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
    for result in failed:
        assert (result.exit_code, len(result.stderr.splitlines())) == (1, 1)
        assert printable(result)


@given(st.text(st.characters(exclude_categories=())))
def test_plain_text_is_printable_and_loses_nothing(text):
    shown = plain(text)
    assert shown.isprintable()
    if "\\" not in text:
        assert shown.encode("latin-1", "backslashreplace").decode("unicode_escape") == text
    assert (shown == text) == text.isprintable()


def test_watch_outlasts_the_coordinator_and_ends_cleanly():
    with blocking.Coordinator() as coordinator:
        url = coordinator.url
        command = [sys.executable, "-c", "from rl_bridge._tools.cli import main; main()", "status", url]
        process = subprocess.Popen(
            [*command, "--watch", "--json", "--timeout", "2"],
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        try:
            assert json.loads(process.stdout.readline())["members"] == []
        except BaseException:
            process.kill()
            raise
    with process, contextlib.ExitStack() as stack:
        stack.callback(process.kill)
        assert process.stderr.readline().startswith("error: cannot reach the job")
        stack.enter_context(blocking.Coordinator(url.removeprefix("tcp://")))
        stack.enter_context(blocking.Publisher(url))
        assert any(json.loads(line)["members"] for line in process.stdout)
        process.terminate()
        assert process.wait(30) == 0


@pytest.mark.parametrize(("command", "code"), [("status", 1), ("verify", 3)])
def test_bad_input_is_one_line(command, code):
    with blocking.Coordinator(token="another") as coordinator:
        for arguments, cause in [
            (["nonsense"], "nonsense"),
            ([coordinator.url, "--timeout", "-1"], "timeout must be"),
            ([coordinator.url], "tokens differ"),
        ]:
            result = run(command, *arguments)
            assert (result.exit_code, result.stdout, len(result.stderr.splitlines())) == (code, "", 1)
            assert cause in result.stderr
