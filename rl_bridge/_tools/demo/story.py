"""The order of events, with the demo's processes in lockstep, and what the user sees of them."""

import statistics
import time
from collections.abc import Sequence
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray
from rich.console import Console
from rich.filesize import decimal

from ..procs import Child, Supervisor, ask, gather, stop, tell
from .checkpoint import find
from .generator import Broken, Generator
from .job import DemoError, Job, running
from .task import Sums
from .trainer import TRAINERS, Trainer

T = TypeVar("T")
_ROW = "{:>4} {:>3} {:>7} {:>10} {:>9} {:>9} {:>13} {:>12}"
_TOLERANCE = 1e-4  # Of the largest logit. Summing in another order costs about a hundredth of that.


def run(supervisor: Supervisor, console: Console, model: str, tp: int, steps: int) -> None:
    started = time.monotonic()
    folder, tokenizer = find(model)
    ranks = f"{TRAINERS} FSDP2 trainers, a generator at TP {tp}"
    with running(console, model, folder, ranks, steps) as (job, screen):
        cluster = _Cluster(supervisor, job, tp, Sums(tokenizer).probe)
        header = "step", "TP", "reward", "sent", "sync", "stall", "logits moved", "logits error"
        console.print(_ROW.format(*header), style="bold")
        screen.doing("sending the first weights", 0)
        console.print(_ROW.format(0, tp, "-", *cluster.sync()))

        victim, kill_after, replace_after = tp // 2, max(1, steps // 3), max(1, 2 * steps // 3)
        for step in range(1, steps + 1):
            screen.doing(f"step {step}: generating", step - 1)
            cluster.generate(step)
            screen.doing(f"step {step}: training", step - 1)
            reward = cluster.train()
            screen.doing(f"step {step}: syncing and checking", step - 1)
            console.print(_ROW.format(step, len(cluster.generators), f"{reward:.2f}", *cluster.sync()))
            if tp > 1 and step == kill_after:
                screen.doing("killing a generator rank", step)
                screen.note(f"SIGKILL to rank {victim}: {cluster.kill(victim, step)}")
            if tp > 1 and step == replace_after:
                screen.doing("starting a replacement", step)
                screen.note(f"a new rank {victim} joins: {cluster.replace(victim)}")
        screen.doing("stopping", steps)
        stop(cluster.trainers)
        stop(cluster.generators)
    console.print(
        f"\nEvery check passed in {time.monotonic() - started:.0f} s: "
        "the generator's logits match the unsharded model's.",
        style="green",
    )


class _Cluster:
    """Whatever changes the generator's weights ends in a check, and returns its figures as they are shown."""

    def __init__(self, supervisor: Supervisor, job: Job, tp: int, probe: list[int]) -> None:
        self._supervisor, self._job, self._tp, self._probe = supervisor, job, tp, probe
        self._version = -1
        self._reference: NDArray[np.float32] | None = None
        self.trainers = [supervisor.start(f"trainer {r}", Trainer, job, r) for r in range(TRAINERS)]
        self.generators = [self._start_generator(rank) for rank in range(tp)]
        gather(self.trainers + self.generators)

    def generate(self, seed: int) -> None:
        first, *others = _unbroken(ask(self.generators, Generator.generate, seed))
        if any(other != first for other in others):
            raise DemoError("the generator's ranks sampled different tokens")

    def train(self) -> float:
        """Take a step on what the generator has sent, and return its mean reward."""
        return statistics.fmean(ask(self.trainers, Trainer.step, self._version))

    def sync(self) -> tuple[str, ...]:
        """Publish the next version, timed from the first `publish` to the last `apply`."""
        self._version += 1
        applying = tell(self.generators, Generator.sync, self._version, len(self.generators))
        reports = ask(self.trainers, Trainer.publish, self._version)
        seconds = max(applying()) - min(report.started for report in reports)
        sent, stall = sum(report.bytes_sent for report in reports), max(report.stall for report in reports)
        return decimal(sent), f"{seconds * 1e3:.0f} ms", f"{stall * 1e3:.0f} ms", *self._check()

    def kill(self, rank: int, seed: int) -> str:
        """SIGKILL a rank while the others wait for it in an all-reduce."""
        victim = self.generators.pop(rank)
        generating = tell(self.generators, Generator.generate, seed)
        time.sleep(0.2)
        started = time.monotonic()
        victim.kill()
        generating()
        return self._regroup(started)

    def replace(self, rank: int) -> str:
        started = time.monotonic()
        self.generators.append(self._start_generator(rank))
        self.generators[-1].recv()
        return self._regroup(started)

    def _start_generator(self, rank: int) -> Child:
        return self._supervisor.start(f"generator {rank}", Generator, self._job, rank, self._tp)

    def _regroup(self, started: float) -> str:
        """Timed until the whole group holds the weights."""
        degree = len(self.generators)
        seconds = max(ask(self.generators, Generator.sync, self._version, degree)) - started
        return f"at TP {degree} after {seconds:.2f} s, logits error {self._check()[1]}"

    def _check(self) -> tuple[str, str]:
        """How far the unsharded model's logits have moved, and how far any generator rank's are from them."""
        reference = np.frombuffer(ask(self.trainers, Trainer.logits, self._probe)[0], np.float32)
        answers = _unbroken(ask(self.generators, Generator.logits, self._probe))
        error = np.abs(np.stack([np.frombuffer(raw, np.float32) for raw in answers]) - reference).max()
        limit = _TOLERANCE * np.abs(reference).max()
        if not error <= limit:  # NaN fails too.
            raise DemoError(
                f"the logits check failed at version {self._version}, TP {len(answers)}: the generator is "
                f"{error:.2g} away from the unsharded model, and at most {limit:.2g} is allowed"
            )
        previous, self._reference = self._reference, reference
        return "-" if previous is None else f"{np.abs(reference - previous).max():.1e}", f"{error:.1e}"


def _unbroken(answers: Sequence[T | Broken]) -> list[T]:
    """One rank's failure breaks all the others, so the cause is in only one of the reasons."""
    if reasons := [answer.reason for answer in answers if isinstance(answer, Broken)]:
        raise DemoError("\n".join(["the generator's process group broke:", *reasons]))
    return [answer for answer in answers if not isinstance(answer, Broken)]
