"""Each figure beside its target."""

import json
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterator

from rl_bridge._tools.bench.report import Row
from rl_bridge._tools.bench.sync.workload import of_model

from . import adamw, truth
from .cluster import BYTES_A_SECOND, RATE, Round, seconds
from .member import Method
from .runs import DELTA_AUTO, DENSE, SIX, WARM_UP, Runs

# One broadcast of the whole model is slower, and so are smaller buckets.
_GLOO_BUCKETS = {"in 8 MiB buckets": 8 << 20, "in 2 MiB buckets": 2 << 20, "in 512 KiB buckets": 512 << 10}
_ONE_COPY = 1.1  # with headers and control traffic
_ONE_HOST_ROUNDS = 7  # for each round on a link, since they are short and vary more


def dense(runs: Runs) -> Iterator[Row]:
    ours, nbytes = runs.dense_to_one(), runs.workload.nbytes
    (bare,) = runs.of({"a bare socket": Method("socket")}, warm_up=1)
    rate = nbytes / seconds(ours)
    detail = f"{rate / 1e6:.1f} of {BYTES_A_SECOND / 1e6:.0f} MB/s"
    yield Row("dense to 1: share of the link", 100 * rate / BYTES_A_SECOND, "%", detail, target=90)
    yield _slower("dense to 1: time, in a bare socket's", ours, bare)


def relay(runs: Runs) -> Iterator[Row]:
    six = runs.dense_to_six()
    yield _slower("dense to 6: time, in that to 1", six, runs.dense_to_one(), 1.4)
    yield _copies("dense to 6: copies that the trainer sends", runs, max(r.sent[0] for r in six), 1.2)


def gloo(runs: Runs) -> Iterator[Row]:
    tried = {
        name: runs.of({f"Gloo, {name}": Method("gloo", bucket_bytes=size)}, SIX, warm_up=1, rounds=1)[0]
        for name, size in _GLOO_BUCKETS.items()
    }
    name = min(tried, key=lambda name: seconds(tried[name]))
    yield _faster(f"dense to 6: speed-up over Gloo broadcast, {name}", runs.dense_to_six(), tried[name])
    yield _copies("dense to 6: copies that Gloo's root sends", runs, tried[name][0].sent[0])


def killed(runs: Runs) -> Iterator[Row]:
    rounds, relayed = runs.with_a_relay_killed()
    slowest = [max(rounds, key=lambda one: one.seconds)]
    yield _slower("a relay killed: slowest time, in that of dense to 6", slowest, runs.dense_to_six(), 2)
    # Or the row above could be met by killing a generator that nobody reads from.
    share, detail = 100 * min(relayed) / runs.workload.nbytes, f"{_mb(min(relayed))} at the least"
    yield Row("a relay killed: share of the model that it had relayed", share, "%", detail, target=10)


def shared(runs: Runs) -> Iterator[Row]:
    rounds = runs.dense_to_two_hosts()
    most = max(max(one.received[1:]) for one in rounds)
    yield _copies("2 hosts of 3 generators: copies that a host receives", runs, most, _ONE_COPY)
    yield _slower("2 hosts of 3 generators: time, in that to 1", rounds, runs.dense_to_one())


def steps(runs: Runs) -> Iterator[Row]:
    replay, rounds = runs.replay(), adamw.STEPS + 1 - WARM_UP
    (ours,) = runs.of({"AdamW steps": DELTA_AUTO}, change=replay, rounds=rounds)
    changed = f"; {statistics.fmean(replay.shares[-rounds:]):.2%} changed"
    yield _fewer("AdamW steps: fewer bytes than dense", ours, runs.dense_to_one(), 200, changed)
    yield _faster("AdamW steps: speed-up over dense", ours, runs.dense_to_one(), 20)


def resharded(runs: Runs) -> Iterator[Row]:
    load, rounds = of_model(runs.workload.name, 2, 2), adamw.STEPS + 1 - WARM_UP
    (full,) = runs.of({"dense, 2 to 2 ranks": DENSE}, workload=load)
    (ours,) = runs.of(
        {"AdamW steps, 2 to 2 ranks": DELTA_AUTO}, (1,), runs.replay(), workload=load, rounds=rounds
    )
    yield _fewer("AdamW steps, FSDP 2 to TP 2: fewer bytes than dense", ours, full, 200)
    yield _faster("AdamW steps, FSDP 2 to TP 2: speed-up over dense", ours, full, 10)


def random(runs: Runs) -> Iterator[Row]:
    (ours,) = runs.of({"1% changed": DELTA_AUTO}, change=truth.one_percent)
    yield _fewer("1% changed at random: fewer bytes than dense", ours, runs.dense_to_one(), 50)
    yield _faster("1% changed at random: speed-up over dense", ours, runs.dense_to_one())


def everything(runs: Runs) -> Iterator[Row]:
    ours, full = runs.of({"all changed": DELTA_AUTO, "dense to 1": DENSE})
    yield _slower('all changed, "auto": time, in dense\'s', ours, full, 1.1)
    methods = {"all changed, one host": DELTA_AUTO, "dense, one host": DENSE}
    ours, full = runs.of(methods, (0,), rounds=_ONE_HOST_ROUNDS * runs.rounds)
    yield _slower('all changed, "auto", one host: time, in dense\'s', ours, full, 1.1)


def plan(runs: Runs) -> Iterator[Row]:
    cases = {
        "dense to 1": ("replicas=1", runs.dense_to_one()),
        "dense to 6": ("replicas=6", runs.dense_to_six()),
        "2 hosts of 3 generators": ("replicas=6,per_host=3", runs.dense_to_two_hosts()),
    }
    for name, (layout, rounds) in cases.items():
        command = [sys.executable, "-c", "from rl_bridge._tools.cli import main; main()", "plan"]
        options = [runs.workload.folder, "--generator", layout, "--link", RATE, "--json"]
        printed = subprocess.run([*command, *options], stdout=subprocess.PIPE, check=True, timeout=120).stdout
        predicted, measured = json.loads(printed)["predicted_seconds"], seconds(rounds)
        detail = f"{predicted * 1e3:,.0f} ms predicted, {measured * 1e3:,.0f} ms measured"
        yield Row(
            f"`rl-bridge plan`, {name}: error",
            100 * abs(predicted / measured - 1),
            "%",
            detail,
            "at most",
            20,
        )


ROWS: dict[str, Callable[[Runs], Iterator[Row]]] = {
    row.__name__: row
    for row in (dense, relay, gloo, killed, shared, steps, resharded, random, everything, plan)
}


def _slower(name: str, ours: list[Round], other: list[Round], target: float | None = None) -> Row:
    return Row(name, seconds(ours) / seconds(other), "times", _times(ours, other), "at most", target)


def _faster(name: str, ours: list[Round], other: list[Round], target: float | None = None) -> Row:
    return Row(name, seconds(other) / seconds(ours), "times", _times(ours, other), target=target)


def _fewer(name: str, ours: list[Round], other: list[Round], target: float, remark: str = "") -> Row:
    few, many = (statistics.fmean(one.traffic for one in rounds) for rounds in (ours, other))
    return Row(name, many / few, "times", f"{_mb(few)} against {_mb(many)}{remark}", target=target)


def _copies(name: str, runs: Runs, nbytes: int, target: float | None = None) -> Row:
    return Row(name, nbytes / runs.workload.nbytes, "times", _mb(nbytes), "at most", target)


def _times(ours: list[Round], other: list[Round]) -> str:
    return f"{seconds(ours) * 1e3:,.0f} ms against {seconds(other) * 1e3:,.0f} ms"


def _mb(nbytes: float) -> str:
    return f"{nbytes / 1e6:.3g} MB"
