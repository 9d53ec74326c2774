import contextlib
import os
import signal
import time

import msgspec
import psutil
import pytest

from rl_bridge._tools.procs import ChildError, Supervisor, ask, gather, stop, tell
from tests.procs import until


class Point(msgspec.Struct):
    x: int
    tags: tuple[str, ...]


def echo(parent, point: Point, plain):
    parent.send([point.tags == ("a",), plain, os.environ["GREETING"]])
    return Point(parent.recv(int) + point.x, point.tags)


def misbehave(parent, how):
    if how == "raise":
        raise KeyError("no such weight")
    if how == "exit":
        os._exit(3)
    if how == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    parent.send("asleep")
    time.sleep(60)


def gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.fixture(scope="module")
def supervisor():
    with Supervisor() as supervisor:
        yield supervisor


def test_typed_messages_go_both_ways(supervisor):
    child = supervisor.start("echo", echo, Point(1, ("a",)), {"k": b"v"}, env={"GREETING": "hi"})
    assert child.recv() == [True, {"k": b"v"}, "hi"]
    child.send(41)
    assert child.recv(Point) == Point(42, ("a",))
    with pytest.raises(ChildError, match="echo has ended"):
        child.recv()
    assert child.exit_code == 0


@pytest.mark.parametrize(
    ("how", "message"),
    [("raise", "failed: KeyError: 'no such weight'"), ("exit", "status 3"), ("kill", "killed by SIGKILL")],
)
def test_a_failure_is_raised_while_waiting_for_another_child(supervisor, how, message):
    sleeper = supervisor.start("sleeper", misbehave, "sleep")
    sleeper.recv()
    supervisor.start("culprit", misbehave, how)
    with pytest.raises(ChildError, match=f"culprit.*{message}"):
        sleeper.recv()
    with pytest.raises(TimeoutError, match="sleeper"):
        sleeper.recv(timeout=0.01)
    supervisor.kill_all()
    assert not psutil.pid_exists(sleeper.pid)


class Walker:
    def __init__(self, parent, start: Point, file: str):
        self.at = start
        parent.enter(contextlib.ExitStack()).callback(os.mkdir, file)

    def walk(self, step: Point, times: int = 1) -> Point:
        self.at = Point(self.at.x + step.x // times, self.at.tags + step.tags)
        return self.at


def test_a_class_is_served_and_closes_what_it_entered_when_it_stops_or_raises(supervisor, tmp_path):
    children = [supervisor.start(f"walker {x}", Walker, Point(x, ()), f"{tmp_path}/{x}") for x in (0, 10)]
    gather(children)
    walking = tell(children, Walker.walk, Point(1, ("a",)))
    assert walking() == [Point(1, ("a",)), Point(11, ("a",))]
    assert not os.listdir(tmp_path)
    with pytest.raises(ChildError, match="walker 0 failed: ZeroDivisionError"):
        ask(children[:1], Walker.walk, Point(1, ()), times=0)
    stop(children[1:])
    assert (sorted(os.listdir(tmp_path)), children[1].exit_code) == (["0", "10"], 0)


def supervise(parent):
    with Supervisor() as supervisor:
        child = supervisor.start("sleeper", misbehave, "sleep")
        child.recv()
        os.kill(child.pid, signal.SIGSTOP)
        parent.send("ready")
        parent.recv()


@pytest.mark.parametrize("killed", [False, True])
def test_even_a_frozen_child_ends_with_its_parent(spawn, killed):
    parent = spawn(supervise)
    parent.recv()
    family = psutil.Process(parent.pid).children(recursive=True)
    assert len(family) == 2
    if killed:
        parent.kill()
        until(lambda: all(map(gone, family)), timeout=10)
    else:
        parent.ask("leave")
        assert not any(process.is_running() for process in family)
