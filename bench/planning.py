"""Plans for a model of Kimi K2's size, from 256 trainer ranks to 128 generator ranks.

Exits with status 1 if a target is missed. docs/benchmarks-features.md gives the method.
"""

import argparse
import functools
import time
from collections.abc import Iterator

from bench import harness, peaks
from resilience._layout.checks import check
from resilience._layout.layout import ShardLayout
from resilience._layout.manifest import merge
from resilience._layout.planner import plan
from rl_bridge._tools.bench.harness import Bench
from rl_bridge._tools.bench.report import Row
from rl_bridge._tools.plan.forecast import Rates, forecast
from rl_bridge._tools.plan.model import Model, build
from rl_bridge._tools.plan.parallel import Parallel, Placement
from rl_bridge._tools.procs import Parent

KIMI_K2 = {
    "model_type": "kimi_k2",
    "dtype": "bfloat16",
    "num_hidden_layers": 61,
    "first_k_dense_replace": 1,
    "hidden_size": 7168,
    "intermediate_size": 18432,
    "moe_intermediate_size": 2048,
    "n_routed_experts": 384,
    "n_shared_experts": 1,
    "num_attention_heads": 64,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "vocab_size": 163840,
}
CASES = [
    ("fsdp=256", "tp=128,ep=128"),
    ("fsdp=256,ep=64", "tp=128,ep=128"),
    ("fsdp=256", "replicas=4,tp=32,ep=32"),
    ("pp=4,dp=64,ep=16", "tp=128,ep=128"),
    ("replicas=2,fsdp=128", "replicas=4,tp=32,ep=32"),
    ("fsdp=256", "tp=128"),
]
# Equal links: the ratio does not depend on their rate.
RATES = Rates(trainer=400e9, generator=400e9, copy=10e9)


def one_rank(parent: Parent) -> tuple[float, int, int]:
    """What a generator rank does with the layouts that it is sent: seconds, peak bytes of its process, pieces."""
    wanted, manifest, sent = parent.recv()  # As arguments they would be in memory twice.
    start = time.perf_counter()
    layout = ShardLayout.decode(wanted)
    holders = {f"trainer rank {rank}": ShardLayout.decode(data) for rank, data in enumerate(sent)}
    needs = check(layout, ShardLayout.decode(manifest))
    made = plan(layout, needs.missing, holders, cast=True, seed=layout.digest.hex(), needs=needs)
    seconds = time.perf_counter() - start
    peak = peaks.status()["VmHWM"]
    planned = sum(2 * use.piece.box.numel for uses in made.reads.values() for use in uses)
    if made.missing or planned != layout.nbytes:
        raise RuntimeError(f"the plan moves {planned} bytes, but the rank wants {layout.nbytes}")
    return seconds, peak, sum(map(len, made.reads.values()))


def _rows(
    model: Model, placement: Placement, case: tuple[str, str], links: bool, bench: Bench
) -> Iterator[Row]:
    name = " -> ".join(case)
    trainer, generator = (Parallel.parse(f"{side},per_host=8") for side in case)
    sent = [layout.encoded for layout in placement.layouts(trainer)]
    manifest = merge({str(rank): ShardLayout.decode(data) for rank, data in enumerate(sent)})
    wanted = max(placement.layouts(generator), key=lambda layout: layout.nbytes)
    rank = bench.supervisor.start("the generator rank", one_rank)
    rank.send((wanted.encoded, manifest.encoded, sent))
    seconds, peak, pieces = rank.recv()
    rank.join()
    detail = f"{pieces:,} pieces, {sum(map(len, sent)) / 1e6:.1f} MB of layouts"
    yield Row(f"{name}: decode, check and plan", 1000 * seconds, "ms", detail, "at most", 5000)
    yield Row(f"{name}: peak memory", peak / 2**20, "MiB", "the whole process, with torch", "at most", 1024)
    if links:
        start, made = time.perf_counter(), forecast(model, trainer, generator, RATES)
        link, taken = made.busiest_link, time.perf_counter() - start
        detail = f"{link.nbytes / 1e9:.0f} GB, {link.side} {link.direction}; {taken:.0f} s"
        ratio = link.seconds / made.lower_bound_seconds
        yield Row(f"{name}: busiest link / bound", ratio, "times", detail, "at most", 1.1)


def main() -> None:
    cases = {str(number): case for number, case in enumerate(CASES)}
    parser = harness.parser("bench planning", __doc__, cases)
    parser.add_argument(
        "--case", dest="only", action="append", choices=list(cases), help="the same as --only"
    )
    parser.add_argument(
        "--links",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="also plan for every rank, to find the busiest link",
    )
    args, model = parser.parse_args(), build(KIMI_K2, {})
    placement = Placement(model)
    rows = {key: functools.partial(_rows, model, placement, case, args.links) for key, case in cases.items()}
    harness.run(
        args, f"{len(model.tensors):,} tensors, {model.nbytes / 1e12:.2f} TB, 8 ranks on a host", rows
    )


if __name__ == "__main__":
    from bench import planning  # child processes import their functions by name

    planning.main()
