"""Whatever dies, and whenever, training gives what one uninterrupted process gives."""

import os
import random
import signal
import tempfile
from dataclasses import replace
from pathlib import Path

import psutil
import pytest

from resilience import Dropped, RunFinished, ntp
from rl_bridge.blocking import Coordinator, Job
from tests.etcd import free_address
from tests.fault_points import freeze
from tests.procs import until
from tests.resilience.ntp.rig import Rank, Run, after, assert_matches, start, train

KILLED = -signal.SIGKILL


def kill_and_replace(spawn, url, run, faults):
    with tempfile.TemporaryDirectory() as folder:
        reached = Path(folder, "reached")
        children = start(spawn, url, replace(run, reached=reached), faults)
        for seat in faults:
            assert children[seat].join() == KILLED
        until(reached.exists, 120)
        children |= {seat: spawn(train, url, run, *seat) for seat in faults}
        results = {seat: child.recv() for seat, child in children.items()}
    assert_matches(run, results.values())
    assert all(result.degrees[run.steps - 1] == run.degrees for result in results.values())
    return [result for seat, result in results.items() if seat not in faults]


@pytest.mark.parametrize(
    ("phase", "victim", "repeated"),
    [
        ("forward", (0, 0), True),
        ("backward", (1, 1), True),
        ("after backward", (0, 1), True),
        ("commit: not begun", (1, 0), True),
        ("commit: others may have finished", (0, 0), None),
        ("before the optimizer", (0, 1), None),
        ("after the optimizer", (1, 0), None),
        ("between steps", (0, 2), None),
    ],
)
def test_twenty_steps_with_a_kill_and_a_replacement(spawn, url, phase, victim, repeated):
    run = Run((3, 2), clip=0.5, whole_at=12)
    survivors = kill_and_replace(spawn, url, run, {victim: (phase, 5)})
    reduced = tuple(degree - (replica == victim[0]) for replica, degree in enumerate(run.degrees))
    for result in survivors:
        assert list(result.losses) == list(range(20))  # each exactly once
        assert (result.degrees[3], result.degrees[8]) == (run.degrees, reduced)
        assert result.goodput.lost["recovery"] > 0
        assert result.goodput.lost["reduced"] > 0
    if repeated:
        assert all(result.degrees[5] == reduced for result in survivors)
        assert any(result.goodput.lost.get("interrupted") for result in survivors)


def test_tp_8_goes_on_at_7_and_returns(spawn, url):
    changes = ("num_attention_heads", 8), ("head_dim", 4)
    run = Run((8, 8), 5, changes=changes, whole_at=3, options={"lease": 20})
    survivors = kill_and_replace(spawn, url, run, {(1, 3): ("backward", 1)})
    assert {result.degrees[2] for result in survivors} == {(8, 7)}


@pytest.mark.parametrize("seed", range(int(os.environ.get("NTP_KILLS", "1"))))
def test_a_kill_at_a_random_moment(spawn, store_url, seed):
    chance = random.Random(seed)
    run = Run((2, 3), clip=0.5, whole_at=16)
    victim = (1, chance.randrange(3)) if seed % 2 else (0, chance.randrange(2))

    kill_and_replace(spawn, store_url, run, {victim: ("between steps", 3, after(chance.uniform(0, 0.1)))})


@pytest.mark.parametrize(
    "faults",
    [
        {(0, 0): ("backward", 2), (1, 2): ("backward", 2)},
        {(1, 0): ("forward", 2), (1, 1): ("forward", 2), (1, 2): ("forward", 2)},
        {(0, 0): ("backward", 2), (0, 1): ("build", 2)},
        {(0, 1): ("backward", 2), (1, 0): ("backward", 3)},
    ],
    ids=["one in each replica", "a whole replica", "during recovery", "one after the other"],
)
def test_several_deaths(spawn, url, faults):
    kill_and_replace(spawn, url, Run((3, 3), 8, whole_at=5), faults)


def test_a_replica_below_min_degree_sits_out_and_returns(spawn, url):
    run = Run((2, 2), 8, whole_at=5, options={"min_degree": 2})
    idle, *others = kill_and_replace(spawn, url, run, {(0, 0): ("backward", 2)})
    assert 3 not in idle.losses
    assert {result.degrees[3] for result in others} == {(0, 2)}


def test_a_frozen_rank_that_wakes_after_the_job_has_ended_is_told(spawn, url):
    run = Run((2, 2), 6, stalled=((0, 1),))
    children = start(spawn, url, run, {(0, 1): ("backward", 2, freeze)})
    frozen = children.pop((0, 1))
    assert_matches(run, [child.recv() for child in children.values()])
    frozen.thaw()
    with pytest.raises(Dropped, match="rank 1 of replica 0"):
        frozen.recv()


def hang(me):
    me.parent.recv()


def test_a_rank_that_hangs_in_its_own_code_is_dropped_after_the_timeout(spawn, url):
    run = Run((2, 2), 4, options={"timeout": 4})
    children = start(spawn, url, run, {(1, 0): ("forward", 2, hang)})
    hung = children.pop((1, 0))
    assert_matches(run, [child.recv() for child in children.values()])
    with pytest.raises(Dropped, match="kept the other training ranks waiting"):
        hung.ask("go on")


def fail(_):
    raise ZeroDivisionError("the user's own")


@pytest.mark.parametrize("phase", ["forward", "before the optimizer"])
def test_an_error_on_one_rank_reaches_its_caller_and_the_others_go_on(spawn, url, phase):
    run = Run((2, 2), 5)
    children = start(spawn, url, run, {(0, 0): (phase, 2, fail)})
    with pytest.raises(ZeroDivisionError):
        children.pop((0, 0)).recv()
    assert_matches(run, [child.recv() for child in children.values()])


@pytest.mark.parametrize(
    ("degrees", "victims"), [((3,), [(0, 1)]), ((2, 2), [(0, 1), (1, 1)])], ids=["one replica", "both copies"]
)
def test_a_shard_that_nobody_holds_stops_every_rank(spawn, url, degrees, victims):
    children = start(spawn, url, Run(degrees), dict.fromkeys(victims, ("forward", 2)))
    for seat in children.keys() - victims:
        with pytest.raises(ntp.ShardLost, match=r"no live rank holds .*'model\..* step 2.*rank 1 of replica"):
            children[seat].recv()


def leave_early(parent, url, run, replica, rank, fault):
    me = Rank(url, run, replica, rank)
    with me.trainer as trainer:
        while trainer.steps < (fault or run.steps):
            me.step()
        return me.result()


def test_a_planned_exit_hands_over_the_only_copy(spawn, url):
    run = Run((3,), 6)
    children = start(spawn, url, run, {(0, 0): 2}, leave_early)
    assert list(children.pop((0, 0)).recv().losses) == [0, 1]
    results = [child.recv() for child in children.values()]
    assert_matches(run, results)
    assert results[0].degrees[5] == (2,)


def test_a_spare_takes_the_seat_and_an_unused_one_is_told_of_the_end(spawn, url):
    run = Run((2, 2), 6, whole_at=4)
    needed, unused = (spawn(train, url, run, replica, None) for replica in (0, 1))
    with Job(url) as job:
        until(lambda: len(job.members()) == 2)
    children = start(spawn, url, run, {(0, 0): ("backward", 2)})
    children[0, 0] = needed
    results = [child.recv() for child in children.values()]
    assert_matches(run, results)
    assert results[0].degrees[5] == (2, 2)
    with pytest.raises(RunFinished):
        unused.recv()


def report_and_wait(me):
    me.parent.send("here")
    me.parent.recv()


def test_training_goes_on_without_the_store_and_recovers_once_it_is_back(spawn):
    run = Run((2, 2), 8, options={"lease": 2})
    with Coordinator(free_address()) as coordinator:
        url = coordinator.url
        faults = {(0, 0): ("forward", 1, report_and_wait), (1, 1): ("backward", 4)}
        children = start(spawn, url, run, faults)
        children[0, 0].recv()
    children[0, 0].send("the store is gone")
    assert children.pop((1, 1)).join() == KILLED
    with Coordinator(url.partition("://")[2] or url):
        assert_matches(run, [child.recv() for child in children.values()])


@pytest.mark.parametrize("stalled", [[(0, 1)], [(0, 0), (0, 1), (1, 0), (1, 1)]], ids=["one", "all"])
def test_ranks_that_were_dropped_for_a_stall_train_on(spawn, url, tmp_path, stalled):
    run = Run((2, 2), 8, whole_at=6, reached=tmp_path / "reached", stalled=tuple(stalled))
    children = start(spawn, url, run, dict.fromkeys(stalled, ("between steps", 2, freeze)))
    until(lambda: all(psutil.Process(children[s].pid).status() == psutil.STATUS_STOPPED for s in stalled), 60)
    with Job(url) as job:
        until(lambda: len(job.members()) == 4 - len(stalled))
    until(lambda: len(stalled) == 4 or run.reached.exists(), 60)
    for seat in stalled:
        children[seat].thaw()
    results = [child.recv() for child in children.values()]
    assert_matches(run, results)
    assert all(result.degrees[7] == (2, 2) for result in results)
