"""A cluster's long-run goodput, as the mean over sampled sets of failed GPUs.

GPUs fail and are repaired independently, so in the long run each is down with the same probability,
whatever the distribution of repair times. No timeline is needed: only how many TP groups have each degree.
"""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from resilience.ntp import POWER_EXPONENT, pace

POLICIES = {
    "restart": "relaunch from a checkpoint on the whole TP groups",
    "drop": "go on without the damaged TP groups",
    "ntp": "damaged groups go on at a lower degree, with a smaller batch",
    "ntp_boost": "as ntp, but with more power before a smaller batch",
}
# In arXiv 2504.06095, 78% of faults are in hardware and take 5 days to repair; the rest take 3 hours.
REPAIR_RATE = 1 / (0.78 * 5 + 0.22 * 3 / 24)

_DAY = 86400
_CELLS = 1_000_000  # samples times degrees, which bounds time and memory
_DIVISIBLE = 10**12  # a count of MLP units so large that it divides evenly


@dataclass(frozen=True)
class Cluster:
    """The fields are the options of `rl-bridge goodput`. Rates are per GPU and day."""

    gpus: int
    tp: int
    failed: float
    repair_rate: float = REPAIR_RATE
    pp: int = 8
    batch: int = 8
    heads: int | None = None
    power_cap: float = 1.3
    power_exponent: float = POWER_EXPONENT
    pause_seconds: float = 0
    restart_seconds: float = 300
    checkpoint_seconds: float = 900

    def __post_init__(self) -> None:
        _within("tp", self.tp, 1, 1024)
        _within("gpus", self.gpus, self.tp, 10**9)
        _within("failed", self.failed, 0, 1)
        _check_repair_rate(self.repair_rate)
        for name in ("pp", "batch", "power_cap", "power_exponent"):
            _within(name, getattr(self, name), 1, 10**9)
        for name in ("pause_seconds", "restart_seconds", "checkpoint_seconds"):
            _within(name, getattr(self, name), 0, 10**9)
        if self.heads is not None:
            _within("heads", self.heads, 1, 10**9)

    @property
    def groups(self) -> int:
        return self.gpus // self.tp

    @property
    def failures_per_day(self) -> float:
        """In the whole cluster. In the long run they are as frequent as repairs."""
        return self.groups * self.tp * self.failed * self.repair_rate


def failed_at(failure_rate: float, repair_rate: float) -> float:
    """The fraction of GPUs that is down in the long run."""
    _within("failure_rate", failure_rate, 0, 10**9)
    _check_repair_rate(repair_rate)
    return failure_rate / (failure_rate + repair_rate)


def simulate(cluster: Cluster, seed: int = 0) -> dict[str, float]:
    """Each policy's throughput, as a fraction of the same cluster's with no failures."""
    _within("seed", seed, 0, math.inf)
    if cluster.failed in (0, 1):
        return dict.fromkeys(POLICIES, 1.0 - cluster.failed)
    odds = _odds(cluster.tp, cluster.failed)
    degrees = list(odds)
    samples = max(2000, _CELLS // max(len(degrees), 10))
    counts = np.random.default_rng(seed).multinomial(cluster.groups, list(odds.values()), samples)

    whole = counts @ np.equal(degrees, cluster.tp)
    running = math.exp(-2 * cluster.failures_per_day / _DAY * cluster.pause_seconds)
    working = {"restart": whole * _kept(cluster, whole), "drop": whole * running}
    for policy, cap in (("ntp", 1.0), ("ntp_boost", cluster.power_cap)):
        speeds = np.array([_speed(cluster, degree, cap) for degree in degrees])
        working[policy] = packed(counts, speeds, cluster.pp) * running
    return {policy: float(working[policy].mean()) / cluster.groups for policy in POLICIES}


def packed(counts: NDArray[np.int64], speeds: NDArray[np.float64], pp: int) -> NDArray[np.float64]:
    """For each row of group counts, slowest kind first, how many whole groups' work they do together.

    Groups fill replicas of `pp` in that order, and a replica runs at the speed of its slowest. The slowest
    kinds are left out where that gains more than it costs.
    """
    best = np.zeros(len(counts))
    for first in np.flatnonzero(np.diff(speeds, prepend=0)):
        placed = counts[:, first:].cumsum(axis=1)
        held_back = np.minimum(-(-placed // pp) * pp, placed[:, -1:])
        best = np.maximum(best, np.diff(held_back, axis=1, prepend=0) @ speeds[first:])
    return best


def _odds(tp: int, failed: float) -> dict[int, float]:
    """The binomial chance of each degree, lowest first, less those too rare ever to be drawn."""
    logs = {
        up: math.log(math.comb(tp, up)) + up * math.log1p(-failed) + (tp - up) * math.log(failed)
        for up in range(tp + 1)
    }
    odds = {up: math.exp(log) for up, log in logs.items() if log > -40}
    total = math.fsum(odds.values())
    return {up: chance / total for up, chance in odds.items()}


def _speed(cluster: Cluster, degree: int, cap: float) -> float:
    """A replica's share of its full batch. One that cannot keep pace with any batch sits out."""
    if not degree:
        return 0.0
    # A layer has 4h^2 weights in attention, and 8h^2 in an MLP of width 4h.
    units, work = ((cluster.heads, _DIVISIBLE), (4, 8)) if cluster.heads else (None, None)
    found = pace(
        cluster.tp,
        degree,
        cluster.batch,
        units=units,
        work=work,
        power_cap=cap,
        power_exponent=cluster.power_exponent,
    )
    return found.batch / cluster.batch if found.step_time == 1 else 0.0


def _kept(cluster: Cluster, whole: NDArray[np.int64]) -> NDArray[np.float64]:
    """The share of time that ends up in a checkpoint, if every failure in `whole` groups restarts the job.

    With Poisson failures at rate r, an interval T takes e^(rR) (e^(rT) - 1) / r when a restart takes R.
    """
    rate = whole * (cluster.tp * cluster.repair_rate / _DAY * cluster.failed / (1 - cluster.failed))
    expected = np.clip(rate * cluster.checkpoint_seconds, 1e-300, 700)  # neither 0 / 0 nor an overflow
    kept: NDArray[np.float64] = expected / np.expm1(expected) * np.exp(-rate * cluster.restart_seconds)
    return kept


def _check_repair_rate(rate: float) -> None:
    _within("repair_rate", rate, 1e-9, 10**9)


def _within(name: str, value: float, low: float, high: float) -> None:
    if not low <= value <= high:
        raise ValueError(f"--{name.replace('_', '-')} must be from {low:g} to {high:g}, not {value}")
