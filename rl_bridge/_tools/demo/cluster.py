"""The demo's processes, driven in lockstep."""

import statistics
import time
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..procs import Child, Supervisor
from .generator import serve
from .messages import (
    PATIENCE,
    DemoError,
    Generate,
    Job,
    Probe,
    Publish,
    Published,
    Stop,
    Sync,
    Train,
)
from .trainer import TRAINERS, train

TOLERANCE = 1e-4  # Of the largest logit. Summing in another order costs about a hundredth of that.


class Timing(NamedTuple):
    bytes_sent: int
    seconds: float
    stall: float


class Check(NamedTuple):
    error: float  # The generator's largest distance from the unsharded model.
    moved: float | None  # The unsharded model's, from its own previous version.


class Cluster:
    def __init__(self, supervisor: Supervisor, job: Job, tp: int, probe: list[int]) -> None:
        self._supervisor, self._job, self._tp, self._probe = supervisor, job, tp, Probe(probe)
        self._version = -1
        self._reference: NDArray[np.float32] | None = None
        self._trainers = [supervisor.start("trainer 0", train, job, 0, 0)]
        port = self._trainers[0].recv(int)
        self._trainers += [supervisor.start(f"trainer {r}", train, job, r, port) for r in range(1, TRAINERS)]
        self._generators = {rank: self._start_generator(rank) for rank in range(tp)}
        _gather([*self._trainers, *self._generators.values()])

    @property
    def degree(self) -> int:
        return len(self._generators)

    def generate(self, request: Generate) -> None:
        first, *others = _ask(self._ranks, request)
        if any(other != first for other in others):
            raise DemoError("the generator's ranks sampled different tokens")

    def train(self) -> float:
        """Take a step on what the generator has sent, and return its mean reward."""
        return statistics.fmean(_ask(self._trainers, Train(self._version)))

    def sync(self) -> Timing:
        """Publish the next version, timed from the first `publish` to the last `apply`."""
        self._version += 1
        _tell(self._ranks, Sync(self._version, self.degree))
        reports = _ask(self._trainers, Publish(self._version), Published)
        seconds = max(_gather(self._ranks)) - min(report.started for report in reports)
        return Timing(sum(r.bytes_sent for r in reports), seconds, max(r.stall for r in reports))

    def check(self) -> Check:
        """Compare every generator rank's logits with the trainers' model."""
        previous, reference = self._reference, self._logits(self._trainers)[0]
        self._reference = reference
        error = float(np.abs(self._logits(self._ranks) - reference).max())
        limit = TOLERANCE * float(np.abs(reference).max())
        if not error <= limit:  # NaN fails too.
            raise DemoError(
                f"the logits check failed at version {self._version}, TP {self.degree}: the generator is "
                f"{error:.2g} away from the unsharded model, and at most {limit:.2g} is allowed"
            )
        return Check(error, None if previous is None else float(np.abs(reference - previous).max()))

    def kill(self, rank: int, request: Generate) -> float:
        """SIGKILL a rank while the others wait for it in an all-reduce. Returns the seconds to recover."""
        victim = self._generators.pop(rank)
        _tell(self._ranks, request)
        time.sleep(0.2)
        started = time.monotonic()
        victim.kill()
        _gather(self._ranks)
        return self._regroup() - started

    def replace(self, rank: int) -> float:
        """Start a new process as `rank`. Returns the seconds until the whole group holds the weights."""
        started = time.monotonic()
        self._generators[rank] = self._start_generator(rank)
        _gather([self._generators[rank]])
        return self._regroup() - started

    def stop(self) -> None:
        for children in (self._trainers, self._ranks):
            _ask(children, Stop())

    @property
    def _ranks(self) -> list[Child]:
        return list(self._generators.values())

    def _start_generator(self, rank: int) -> Child:
        return self._supervisor.start(f"generator {rank}", serve, self._job, rank, self._tp)

    def _regroup(self) -> float:
        return float(max(_ask(self._ranks, Sync(self._version, self.degree))))

    def _logits(self, children: list[Child]) -> NDArray[np.float32]:
        return np.stack([np.frombuffer(raw, np.float32) for raw in _ask(children, self._probe)])


def _tell(children: list[Child], message: object) -> None:
    for child in children:
        child.send(message)


def _gather(children: list[Child], kind: Any = Any) -> list[Any]:
    return [child.recv(kind, timeout=PATIENCE) for child in children]


def _ask(children: list[Child], message: object, kind: Any = Any) -> list[Any]:
    _tell(children, message)
    answers = _gather(children, kind)
    # One rank's failure breaks all the others, so the cause is in only one of the reasons.
    if reasons := [answer for answer in answers if isinstance(answer, str)]:
        raise DemoError("\n".join(["the generator's process group broke:", *reasons]))
    return answers
