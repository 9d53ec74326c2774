"""Each fault, made with real processes, has its culprit and no other."""

import json

import pytest
import torch

from resilience import LayoutError
from rl_bridge import blocking
from tests.etcd import free_ports
from tests.procs import times_out_saying, until
from tests.rl_bridge.actors import everyone, full
from tests.rl_bridge.tools.inspect.commands import status
from tests.rl_bridge.tools.trace.rig import LONG, Job, judged, named, refusal, trace


def start(job, lease=LONG, warm=False, **options):
    """Two trainer ranks, and groups of two ranks and of one, all at version 1. `lease` is the first generator's."""
    trainers = job.trainers(2, lease=LONG, **options)
    a = job.group("a", 2, [0], lease=lease, **options) + job.group("a", 2, [1], lease=LONG, **options)
    b = job.group("b", lease=LONG, **options)
    if warm:
        step(trainers, a + b, 0)
    step(trainers, a + b, 1)
    return trainers, a, b


def step(trainers, generators, version, **options):
    everyone(trainers, "publish", version)
    everyone(generators, "sync", version)
    return trainers[0].wait(**options)


def times_out(remote, *call, **options):
    with pytest.raises(TimeoutError):
        remote.call(*call, timeout=0.5, **options)


def test_a_healthy_run_has_no_culprit(job, tmp_path):
    trainers, a, b = start(job)
    for version in 2, 3:
        step(trainers, a + b, version)
    times_out(b[0], "sync")  # the trainer is in its next step
    a[0].start("sync")
    trace(job.url, "--perfetto", tmp_path / "timeline.json")
    found = job.expect([])
    assert "version is 3" in found["summary"]
    assert not found["waiting"]

    records = json.loads((tmp_path / "timeline.json").read_text())["traceEvents"]
    names = {r["pid"]: r["args"]["name"] for r in records if r["name"] == "process_name"}
    slices = {(names[r["pid"]], r["name"]): r for r in records if r["ph"] == "X"}
    assert len(names) == 5
    for version in 1, 2, 3:
        assert (
            slices["trainer rank 1", f"publish {version}"]["ts"]
            < slices["rank 0 of group 'b'", f"apply {version}"]["ts"]
        )


@pytest.mark.parametrize("first", ["trainers", "generators"])
def test_a_healthy_run_that_has_ended(job, first):
    trainers, a, b = start(job)
    step(trainers, a + b, 2)
    for ranks in (trainers, a + b) if first == "trainers" else (a + b, trainers):
        everyone(ranks, "close")
    for source in job.url, job.directory:
        found = trace(source, "--json", "--timeout", 30)
        assert found["culprits"] == found["consequences"] == [], found
    job.expect_afterwards([])


def test_a_killed_generator_rank(job):
    trainers, a, b = start(job)
    a[1].kill()
    assert step(trainers, b, 2).dropped.keys() == {"a"}
    times_out(a[0], "sync", 2)
    found = job.expect([("a", 1)], "died after applying version 1")
    assert [(entry["group"], entry["rank"]) for entry in found["waiting"]] == [("a", 0)]


def test_a_frozen_generator_rank(job):
    trainers, a, b = start(job, lease=2)
    a[0].freeze()
    assert step(trainers, b, 2).dropped.keys() == {"a"}
    job.expect([("a", 0)], "froze")


def test_a_frozen_rank_is_found_before_its_lease_ends(job):
    trainers, a, b = start(job)
    a[1].freeze()
    everyone(trainers, "publish", 2)
    a[0].start("sync", 2)
    b[0].sync(2)
    times_out(trainers[0], "wait")
    for source in job.url, job.directory:
        if source is job.directory:
            job.settle()
        found = trace(source, "--json", "--timeout", 2)
        assert named(found) == [("a", 1)], found
        assert "frozen" in found["culprits"][0]["reason"], found


@pytest.mark.parametrize("end", ["generator", "trainer"])
def test_a_slow_link(job, end):
    trainers, a, b = start(job, backend="tcp", mib=2)
    (a[1] if end == "generator" else trainers[1]).each_chunk("slow", seconds=1.0)
    step(trainers, a + b, 2)
    if end == "generator":
        job.expect([("a", 1)], "slow link", "version 2", needed="rank-1-of-group-a")
    else:
        assert named(trace(job.url, "--json", "--timeout", 30)) == [(None, 1)]


@pytest.mark.parametrize("rank", [0, 1])
def test_a_trainer_rank_that_never_publishes(job, rank):
    trainers, a, b = start(job, warm=True)  # or a slow first publish would pass for the rank's usual lag
    trainers[1 - rank].publish(2)
    a[0].start("sync", 2)
    a[1].start("sync", 2)
    times_out(b[0], "sync", 2)
    needed = f"trainer-rank-{1 - rank}", "rank-0-of-group-b"  # one shows the version, and one the deadline
    found = job.expect([(None, rank)], "never published version 2", needed=needed)
    assert len(found["waiting"]) == 3


@pytest.mark.parametrize("rank", [0, 1])
def test_a_generator_rank_that_never_applies(job, rank):
    trainers, a, b = start(job)
    everyone(trainers, "publish", 2)
    a[rank].start("fetch", 2)
    everyone([a[1 - rank], *b], "sync", 2)
    times_out(trainers[0], "wait")
    job.expect(
        [("a", rank)], "never applied version 2", "staged", needed=("trainer-rank-0", f"rank-{1 - rank}")
    )


def test_a_group_that_is_dropped_for_not_applying(job):
    trainers, group = job.trainers(lease=LONG, apply_timeout=3), job.group("a", 2, lease=LONG)
    group[0].start("sync")
    until(lambda: any(b'"ask"' in data for data in job.files().values()))
    trainers[0].publish(1)
    assert trainers[0].wait().dropped.keys() == {"a"}
    assert named(trace(job.url, "--json", "--timeout", 30)) == [("a", None)]  # the dropped are not asked
    job.settle()
    found = trace(job.directory, "--json", "--timeout", 30)
    assert named(found) == [("a", 1)], found
    assert "never applied version 1" in found["culprits"][0]["reason"]


def misfit(parent, url, rank):
    """A script that lets the error end it. Rank 1 has a wrong tensor."""
    weights = {name: torch.zeros_like(tensor) for name, tensor in full(0).items()}
    weights["norm"] = torch.zeros(7 + rank, dtype=torch.int32)
    with blocking.Subscriber(url, weights, group="bad", rank=rank, world_size=2, lease=LONG) as subscriber:
        parent.send("entered")
        subscriber.sync(timeout=30)


def test_a_shape_mismatch_that_ends_its_group(job):
    trainers, good = job.trainers(lease=LONG), job.group("good", lease=LONG)
    bad = [job.spawn(misfit, job.url, rank) for rank in range(2)]
    assert [child.recv() for child in bad] == ["entered"] * 2
    assert step(trainers, good, 1).dropped.keys() == {"bad"}
    for child in bad:
        with pytest.raises(LayoutError):
            child.recv()
    job.expect([("bad", 1)], "shape", "'norm'")


def test_a_trainer_rank_that_disagrees_on_a_shape(job):
    trainers = job.trainers(2, [0], lease=LONG) + job.trainers(2, [1], lease=LONG, mib=1)
    (generator,) = job.group("a", lease=LONG)
    everyone(trainers, "publish", 1)
    with pytest.raises(LayoutError):
        generator.sync()
    until(lambda: judged(job.files()))
    job.expect_afterwards([(None, 1)], needed="rank-0-of")


def impatient(parent, url):
    with blocking.Subscriber(url, {"norm": full(0)["norm"]}, group="c", lease=LONG) as subscriber:
        subscriber.sync(2, timeout=0.1)


def test_a_killed_trainer_rank_and_not_those_who_gave_up_on_it(job):
    trainers, a, _ = start(job)
    trainers[1].kill()
    trainers[0].publish(2)
    a[0].start("sync", 2)
    with pytest.raises(TimeoutError):
        job.spawn(impatient, job.url).recv()
    found = job.expect([(None, 1)], "died after publishing version 1")
    assert [entry["group"] for entry in found["consequences"]] == ["c"]


def test_a_rank_that_was_replaced_is_no_longer_the_culprit(job):
    trainers, a, b = start(job)
    a[1].kill()
    step(trainers, b, 2)
    a[1:] = job.group("a", 2, [1], lease=LONG)
    step(trainers, a + b, 3)
    everyone(trainers, "publish", 4)
    everyone(a, "sync", 4)
    times_out(trainers[0], "wait")
    found = trace(job.url, "--json", "--timeout", 30)
    assert named(found) == [("b", 0)]
    assert [(entry["group"], entry["rank"]) for entry in found["recovered"]] == [("a", 1)]


def test_a_rank_that_never_joins(job):
    trainers, (first,) = job.trainers(lease=LONG), job.group("a", 2, [0], lease=LONG)
    trainers[0].publish(1)
    times_out(first, "sync")
    assert named(trace(job.url, "--json", "--timeout", 30)) == [("a", 1)]


def test_only_the_second_of_two_generators_with_one_rank_is_reported(job):
    trainer, (first,) = job.trainers(lease=LONG), job.group("g", lease=LONG)
    step(trainer, [first], 1)
    with pytest.raises(LayoutError, match=r"duplicate.*its own group="):
        job.group("g", lease=LONG)
    step(trainer, [first], 2)
    (drop,) = status(job.url)["drops"]
    assert "duplicate" in drop["reason"]
    assert "its own group=" in drop["reason"]
    job.settle()
    for source in job.url, job.directory:
        said = trace(source, "--timeout", 30)
        assert "a second process started as rank 0 of group 'g'" in said
        assert "its own group=" in said
        assert "froze" not in said
        assert "replaced" not in said


def test_the_death_of_the_rank_that_hosts_the_coordinator(spawn, tmp_path):
    job = Job(f"tcp://127.0.0.1:{free_ports(1)[0]}", spawn, tmp_path)
    trainers = job.trainers(2, ranks=[0], hosts=True, lease=LONG) + job.trainers(2, ranks=[1], lease=LONG)
    groups = [job.group(name, lease=LONG)[0] for name in "abc"]
    step(trainers, groups, 1)
    trainers[0].kill()
    trainers[1].publish(2)
    for remote, call in (trainers[1], "wait"), *((group, "sync") for group in groups):
        assert "late" not in times_out_saying("trainer rank 0 has died", remote.call, call)
    assert all(words in refusal(job.url, "--timeout", 0.3) for words in ("trainer rank 0", "trace DIR"))
    job.settle()
    found = trace(job.directory, "--json")
    assert named(found) == [(None, 0)]
    assert "died after publishing version 1" in found["culprits"][0]["reason"]
    job.kill()
    job.expect_afterwards([(None, 0)])
