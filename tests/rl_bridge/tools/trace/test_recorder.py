"""When dumps are written, what is kept out of them, and that no disk can hold up a sync."""

import contextlib
import logging
import math
import os
import subprocess
import sys
import tracemalloc

import pytest
import torch

from resilience._membership import MemberOwner, MemberRecorder, read_dump
from rl_bridge import blocking
from tests.procs import until
from tests.rl_bridge.actors import everyone
from tests.rl_bridge.tools.trace.rig import LONG, closed, named, trace
from transport._runtime import inject
from transport._runtime.recorder import format
from transport._runtime.recorder.format import Owner
from transport._runtime.recorder.ring import Recorder


@pytest.fixture
def directory(tmp_path, monkeypatch):
    """Comes before `url`, so that the engine ends first."""
    monkeypatch.setenv("RL_BRIDGE_TRACE_DIR", str(tmp_path / "traces"))
    return tmp_path / "traces"


def path_of(directory, label):
    (path,) = until(lambda: list(directory.glob(f"{label}*{format.SUFFIX}")))
    return path


def read(directory, label):
    return read_dump(path_of(directory, label).read_bytes())


def events(directory, label, kind):
    return [event for event in read(directory, label).events if event.kind == kind]


@contextlib.contextmanager
def pair(url, **options):
    """Gives a function that syncs one version, and checks it."""
    weights = {"w": torch.zeros(1000), "b": torch.zeros(24)}
    with (
        blocking.Publisher(url, lease=LONG, **options) as publisher,
        blocking.Subscriber(url, weights, group="g", lease=LONG, **options) as subscriber,
    ):

        def sync(version):
            publisher.publish({n: torch.full_like(w, version) for n, w in weights.items()}, version=version)
            assert subscriber.sync(version, timeout=30) == version
            assert all((w == version).all() for w in weights.values())

        yield sync


def test_a_transfer_is_recorded_at_both_ends(directory, url):
    with pair(url, backend="tcp") as sync:
        sync(7)
    closed(directory, 2)
    trainer, generator = read(directory, "trainer"), read(directory, "rank")
    (sent,), (got,) = events(directory, "trainer", "send"), events(directory, "rank", "read")
    assert (sent.peer, got.peer) == (generator.header.owner.id, trainer.header.owner.id)
    for event in sent, got:
        assert (event.backend, event.version, event.tensors, event.bytes) == ("tcp", 7, 2, 4096)
    (applied,) = events(directory, "rank", "apply")
    assert got.start <= got.end <= applied.start <= applied.end <= generator.header.now
    assert applied.epoch == events(directory, "rank", "view")[-1].epoch
    assert [e.state for e in events(directory, "trainer", "member") if e.team == "g"] == ["joined", "left"]


def test_nothing_is_written_without_a_directory(url, tmp_path, monkeypatch):
    monkeypatch.delenv("RL_BRIDGE_TRACE_DIR", raising=False)
    monkeypatch.chdir(tmp_path)
    with pair(url) as sync:
        sync(1)
        assert "2 members; the newest complete version is 1" in trace(url, "--timeout", 30)
    assert not list(tmp_path.iterdir())


def test_the_ring_is_bounded_and_a_flood_keeps_what_is_rare():
    recorder = MemberRecorder(MemberOwner("id", "label"))
    recorder.note("member", "dropped", peer="the only one")

    def flood(count):
        for version in range(count):
            with recorder.operation("apply", version=version):
                pass
            with contextlib.suppress(OSError), recorder.operation("fetch", version=version):
                raise OSError("x" * 1000)
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        full, later = flood(1000), flood(10_000)
    finally:
        tracemalloc.stop()
    assert later < 1.1 * full
    kept = read_dump(recorder.dump()).events
    assert kept[0].peer == "the only one"
    assert [e.version for e in kept if e.kind == "apply"] == list(range(10_000 - 256, 10_000))
    assert recorder.totals["apply", "done"].count == 11_000


def test_a_dump_over_the_limit_loses_its_oldest_events():
    recorder = MemberRecorder(MemberOwner("id", "label"))
    for epoch in range(200):
        recorder.note("view", epoch=epoch, names=("0123456789abcdef",) * 1000)
    dump = read_dump(data := recorder.dump())
    assert 0.9 * format.MAX_BYTES < len(data) <= format.MAX_BYTES
    assert dump.whole
    assert 0 < dump.events[0].epoch < dump.events[-1].epoch == 199


def test_dumps_come_at_intervals_and_a_reader_never_sees_half_of_one(job):
    trainers, group = job.trainers(lease=LONG), job.group("g", lease=LONG)
    seen = set()
    with path_of(job.directory, "rank").open("rb") as first:
        while len(seen) < 4:
            dump = read(job.directory, "rank")
            assert dump.whole
            seen.add(dump.header.now)
        assert read_dump(first.read()).header.now <= min(seen)  # it was replaced, not overwritten
    everyone(trainers, "publish", 1)
    everyone(group, "sync")
    until(lambda: events(job.directory, "rank", "apply"))


@pytest.fixture
def no_intervals():
    def put_off(file):
        file.due_anyway = file.due_if_changed = math.inf

    with inject("dump.written", put_off):
        yield


def test_a_deadline_and_a_lost_peer_each_cause_a_dump(directory, no_intervals, job):
    with blocking.Subscriber(job.url, {"w": torch.zeros(1)}, group="g", lease=LONG) as subscriber:
        with pytest.raises(TimeoutError):
            subscriber.sync(timeout=0.01)
        until(lambda: [e for e in events(directory, "rank", "ask") if e.state == "timeout"])
        (trainer,) = job.trainers(lease=LONG)
        trainer.kill()
        until(lambda: [e for e in events(directory, "rank", "member") if e.state == "dropped"], 2 * LONG)


UNHANDLED = """
import math, sys, torch
from rl_bridge import blocking
from transport._runtime import inject

def put_off(file):
    file.written = file.due_anyway = file.due_if_changed = math.inf

(armed := inject("dump.written", put_off)).__enter__()
blocking.Publisher(sys.argv[1], lease=60).__enter__().publish({"w": torch.ones(1)}, version=3)
raise MemoryError("in the optimizer")
"""


def test_an_unhandled_error_causes_a_dump_without_any_with_block(directory, url):
    result = subprocess.run([sys.executable, "-c", UNHANDLED, url], capture_output=True, text=True)
    assert result.stderr.endswith("MemoryError: in the optimizer\n")
    found = trace(directory, "--json")
    assert named(found) == [(None, 0)]
    assert "MemoryError(in the optimizer)" in found["culprits"][0]["reason"]


@pytest.mark.parametrize("padding", [0, 440], ids=["whole", "cut in the token"])
def test_no_token_and_no_values_reach_a_dump(directory, padding):
    token, weights = "s3cret-job-token-0123456789-abcdefghijklmnopqrstuvwxyz", {"w": torch.zeros(3)}

    def on_apply(version):
        raise RuntimeError(f"{'.' * padding}{token} {weights['w']} {weights['w'].numpy()!r}")

    with (
        blocking.Coordinator(token=token) as coordinator,
        blocking.Publisher(coordinator.url, token=token, lease=LONG) as publisher,
    ):
        publisher.publish({"w": torch.full((3,), 1234.5678)}, version=1)
        options = {"group": "g", "token": token, "lease": LONG, "on_apply": on_apply}
        with pytest.raises(RuntimeError), blocking.Subscriber(coordinator.url, weights, **options) as bad:
            bad.sync(timeout=30)
    closed(directory, 2)
    for label in "trainer", "rank":
        data = path_of(directory, label).read_bytes()
        assert b"RuntimeError" in data
        for secret in token[:8].encode(), b"1234.56", weights["w"][0].numpy().tobytes():
            assert secret not in data
    assert named(trace(directory, "--json")) == [("g", 0)]


def test_a_short_token_leaves_other_words_alone():
    assert Recorder(Owner("", ""), b"t").clean("its port is gone: t") == "its port is gone: <token>"


def obstruct(path, make):
    """Put something where the next dump will be written."""

    def made():
        with contextlib.suppress(FileExistsError):
            make(path.with_name(f".{path.name}.tmp"))
            return True

    until(made)


def test_a_full_disk_costs_only_the_dumps_of_that_time(directory, url, caplog):
    with caplog.at_level(logging.WARNING, "transport"), pair(url) as sync:
        obstruct(path_of(directory, "rank"), lambda partial: partial.symlink_to("/dev/full"))
        sync(1)
        until(lambda: "No space left" in caplog.text)
        assert read(directory, "rank").whole
        sync(2)
    closed(directory, 2)
    assert [event.version for event in events(directory, "rank", "apply")] == [1, 2]
    assert len(list(directory.iterdir())) == 2


def test_a_directory_that_cannot_be_made_gives_one_warning_for_each_member(directory, url, caplog):
    directory.write_text("a file")
    with caplog.at_level(logging.WARNING, "transport"), pair(url) as sync:
        sync(1)
        sync(2)
        until(lambda: caplog.text.count("cannot write the trace") >= 2)
    assert caplog.text.count("cannot write the trace") == 2


def test_a_disk_that_hangs_holds_up_neither_syncs_nor_leaving(job):
    (trainer,), (generator,) = job.trainers(lease=LONG), job.group("g", lease=LONG)
    obstruct(path_of(job.directory, "rank"), os.mkfifo)
    for version in 1, 2:
        trainer.publish(version)
        assert generator.sync() == version
    generator.close()
    assert not read(job.directory, "rank").header.closed
