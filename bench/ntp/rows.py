"""The figures, and the targets that they are held to. Each is a median of rounds, with their range."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import harmonic_mean, median

from rl_bridge._tools.bench.harness import Bench
from rl_bridge._tools.bench.report import Row

from . import measure
from .measure import label
from .workload import Workload


@dataclass(kw_only=True)
class Training(Bench):
    workload: Workload
    kills: int


def step(bench: Training) -> Iterator[Row]:
    bench.runs["step"] = times = measure.step_times(bench.supervisor, bench.workload, bench.rounds)
    tp = bench.workload.tp
    for name, seconds in times.items():
        yield _time(f"a step at {name}", seconds)
    for overlap in True, False:
        whole, ours, small = (
            times[label(degrees, overlap=overlap)] for degrees in ((tp, tp), (tp, tp - 1), (tp - 1, tp - 1))
        )
        # The unequal job has one replica of each uniform job, so at no cost it would have their mean rate.
        ratios = [t / harmonic_mean(uniform) for t, *uniform in zip(ours, whole, small, strict=True)]
        target = 1.01 if overlap and bench.workload.gpus >= 2 * tp else None
        name = f"{label((tp, tp - 1), overlap=overlap)}, in steps of uniform replicas"
        yield Row(name, median(ratios), "times", _range(ratios, ".3f"), "at most", target)


def overlap(bench: Training) -> Iterator[Row]:
    bench.runs["overlap"] = traces = measure.traces(bench.supervisor, bench.workload, bench.rounds)
    for name, parts, target in (
        ("reshard: under way", [(t.out_begun, t.out) for t in traces], 80),
        ("reshard: complete", [(t.out_done, t.out) for t in traces], None),
        ("reshard back: under way", [(t.back_begun, t.back) for t in traces], None),
        ("both ways: under way", [(t.out_begun + t.back_begun, t.out + t.back) for t in traces], None),
    ):
        shares = [100 * early / total for early, total in parts]
        detail = f"{_range(shares, '.1f')}% of {parts[0][1] / 1e6:,.1f} MB"
        yield Row(f"{name} before backward ended", median(shares), "%", detail, target=target)


def recovery(bench: Training) -> Iterator[Row]:
    bench.runs["recovery"] = kills = [
        measure.recovery(bench.supervisor, bench.workload) for _ in range(bench.kills)
    ]
    yield _time("SIGKILL to the end of the next step", [kill.in_place for kill in kills])
    yield _time("an ordinary step after that", [kill.step for kill in kills])
    for peer, seconds, target in (
        ("a relaunch", [kill.relaunch for kill in kills], 5),
        ("a relaunch without imports", [kill.relaunch_preloaded for kill in kills], None),
    ):
        yield _time(f"{peer}, to the end of its first step", seconds)
        ratios = [theirs / kill.in_place for theirs, kill in zip(seconds, kills, strict=True)]
        yield Row(f"speed-up over {peer}", median(ratios), "times", _range(ratios, ".3g"), target=target)


def _time(name: str, seconds: Sequence[float]) -> Row:
    milliseconds = [1e3 * value for value in seconds]
    return Row(name, median(milliseconds), "ms", f"{_range(milliseconds, ',.0f')} ms")


def _range(values: Sequence[float], form: str) -> str:
    return f"{min(values):{form}} to {max(values):{form}}"


ROWS = {"step": step, "overlap": overlap, "recovery": recovery}
