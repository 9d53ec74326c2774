"""The experiments. Times are in seconds, round by round."""

import contextlib
import math
import tempfile
import time
from collections.abc import Iterator, Sequence

import msgspec

from resilience.ntp._gradients import BucketEvent
from rl_bridge import blocking
from rl_bridge._tools.procs import Child, ChildError, Supervisor, ask, gather, tell

from . import ranks
from .ranks import Rank, Seat, Stepped
from .workload import Workload

ENVIRONMENT = {
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "2",
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # Asking CUDA itself would make it unusable after a fork.
    "TRANSFORMERS_VERBOSITY": "error",
}
_WARM_UP = 2  # steps, after which the optimizer's state and the buckets have been touched


class Trace(msgspec.Struct):
    """The bytes of one step, summed over the ranks. Each sender's own backward pass sets its deadline."""

    out: int = 0
    out_begun: int = 0
    out_done: int = 0
    back: int = 0
    back_begun: int = 0

    @classmethod
    def of(cls, timelines: Sequence[Sequence[BucketEvent]]) -> "Trace":
        trace = cls()
        for events in timelines:
            end = max(event.time for event in events if event.what == "gradient")
            reducing = {event.bucket for event in events if event.what == "all-reduce" and event.time < end}
            for event in events:
                early = event.nbytes * (event.time < end)
                if event.what == "reshard":
                    trace.out += event.nbytes
                    trace.out_begun += early
                    trace.out_done += event.nbytes * (event.bucket in reducing)
                elif event.what == "reshard back":
                    trace.back += event.nbytes
                    trace.back_begun += early
        return trace


class Recovery(msgspec.Struct):
    """To the end of the next step, on the last rank."""

    in_place: float
    relaunch: float
    relaunch_preloaded: float
    step: float  # an ordinary one at the reduced degree, for scale


def label(degrees: Sequence[int], *, overlap: bool = True) -> str:
    return f"TP {'|'.join(map(str, degrees))}{'' if overlap else ' without overlap'}"


def step_times(supervisor: Supervisor, workload: Workload, rounds: int) -> dict[str, list[float]]:
    """All three jobs are alive at once, and take their steps in turn."""
    tp = workload.tp
    with contextlib.ExitStack() as stack:
        jobs = {
            degrees: stack.enter_context(_job(supervisor, workload, degrees))
            for degrees in ((tp, tp), (tp, tp - 1), (tp - 1, tp - 1))
        }
        turns = [(degrees, overlap) for overlap in (True, False) for degrees in jobs]
        times: dict[str, list[float]] = {label(degrees, overlap=overlap): [] for degrees, overlap in turns}
        for _ in range(rounds):
            for degrees, overlap in turns:
                times[label(degrees, overlap=overlap)].append(_step(jobs[degrees], overlap=overlap)[0])
            turns.reverse()  # so that a drift in the machine's speed favours nobody
        return times


def traces(supervisor: Supervisor, workload: Workload, rounds: int) -> list[Trace]:
    with _job(supervisor, workload, (workload.tp, workload.tp - 1)) as job:
        return [Trace.of([report.timeline for report in _step(job)[1]]) for _ in range(rounds)]


def recovery(supervisor: Supervisor, workload: Workload) -> Recovery:
    """A replica's rank 0 dies, so its last rank moves to that seat and keeps next to nothing of what it had."""
    with tempfile.TemporaryDirectory(prefix="rl-bridge-bench-") as folder:
        with _job(supervisor, workload, (workload.tp, workload.tp)) as job:
            doomed = job.pop(workload.tp)
            stepping = tell(job, Rank.step)
            ask([doomed], Rank.stall)
            start = time.monotonic()
            doomed.kill()
            in_place = max(report.ended for report in stepping()) - start
            ask(job, Rank.save, folder)
            # The loss of the second step depends on the optimizer state that the first one began with.
            (_, first), (seconds, second) = _step(job), _step(job)
        steps = [list(pair) for pair in zip(first, second, strict=True)]
        fresh, forked = (_relaunch(workload, folder, steps, host) for host in (None, supervisor))
    return Recovery(in_place, fresh, forked, seconds)


def _relaunch(
    workload: Workload, folder: str, steps: list[list[Stepped]], preloaded: Supervisor | None
) -> float:
    """Each rank is a new interpreter, or else a fork of one that has done the imports."""
    with contextlib.ExitStack() as stack:
        meeting, start = f"{tempfile.mkdtemp(dir=folder)}/store", time.monotonic()
        hosts = [preloaded or stack.enter_context(Supervisor(env=ENVIRONMENT)) for _ in steps]
        job = [
            host.start(f"relaunched rank {number}", ranks.relaunch, workload, folder, meeting, its)
            for number, (host, its) in enumerate(zip(hosts, steps, strict=True))
        ]
        for rank in job:
            stack.callback(rank.kill)
        seconds = max(rank.recv(tuple[float, float])[0] for rank in job) - start
        for rank in job:
            rank.send(None)
        for rank, (_, expected) in zip(job, steps, strict=True):
            if not math.isclose(loss := rank.recv(tuple[float, float])[1], expected.loss, rel_tol=1e-5):
                raise ChildError(
                    f"{rank.name} has the loss {loss}, but the recovered job had {expected.loss}"
                )
        return seconds


@contextlib.contextmanager
def _job(supervisor: Supervisor, workload: Workload, degrees: tuple[int, ...]) -> Iterator[list[Child]]:
    with blocking.Coordinator("127.0.0.1:0") as coordinator, contextlib.ExitStack() as stack:
        job = []
        for replica, degree in enumerate(degrees):
            for rank in range(degree):
                name = f"rank {rank} of replica {replica} at {label(degrees)}"
                job.append(
                    supervisor.start(name, Rank, coordinator.url, workload, Seat(degrees, replica, rank))
                )
                stack.callback(job[-1].kill)
        gather(job)
        for _ in range(_WARM_UP):
            _step(job)
        yield job


def _step(job: Sequence[Child], *, overlap: bool = True) -> tuple[float, list[Stepped]]:
    start = time.monotonic()
    reports = ask(job, Rank.step, overlap)
    return max(report.ended for report in reports) - start, reports
