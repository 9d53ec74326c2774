"""Plans for a model of Kimi K2's size, from 256 trainer ranks to 128 generator ranks.

Exits with status 1 if a target is missed. docs/benchmarks-features.md gives the method.
"""

import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from typing import Annotated

import typer
from rich.console import Console

from resilience._layout.checks import check
from resilience._layout.layout import ShardLayout
from resilience._layout.manifest import merge
from resilience._layout.planner import plan
from rl_bridge._tools.bench.report import Row, machine, table
from rl_bridge._tools.plan.forecast import Rates, forecast
from rl_bridge._tools.plan.model import build
from rl_bridge._tools.plan.parallel import Parallel, Placement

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
RATES = Rates(
    trainer=400e9, generator=400e9, copy=10e9
)  # equal links: the ratio does not depend on their rate


def one_rank(wanted: bytes, manifest: bytes, sent: list[bytes]) -> tuple[float, int, int]:
    """What a generator rank does with the layouts that it is sent: seconds, peak bytes of its process, pieces."""
    start = time.perf_counter()
    layout = ShardLayout.decode(wanted)
    holders = {f"trainer rank {rank}": ShardLayout.decode(data) for rank, data in enumerate(sent)}
    needs = check(layout, ShardLayout.decode(manifest))
    made = plan(layout, needs.missing, holders, cast=True, seed=layout.digest.hex(), needs=needs)
    seconds = time.perf_counter() - start
    with open("/proc/self/status") as lines:
        peak = next(int(line.split()[1]) << 10 for line in lines if line.startswith("VmHWM"))
    planned = sum(2 * use.piece.box.numel for uses in made.reads.values() for use in uses)
    if made.missing or planned != layout.nbytes:
        raise RuntimeError(f"the plan moves {planned} bytes, but the rank wants {layout.nbytes}")
    return seconds, peak, sum(map(len, made.reads.values()))


def main(
    case: Annotated[list[int] | None, typer.Option(min=0, max=len(CASES) - 1, help="Only this case.")] = None,
    links: Annotated[bool, typer.Option(help="Also plan for every rank, to find the busiest link.")] = True,
) -> None:
    console, model, missed = Console(width=120), build(KIMI_K2, {}), False
    console.print(f"{len(model.tensors):,} tensors, {model.nbytes / 1e12:.2f} TB; {machine()}")
    placement = Placement(model)
    for number in case or range(len(CASES)):
        trainer, generator = (Parallel.parse(f"{side},per_host=8") for side in CASES[number])
        sent = [layout.encoded for layout in placement.layouts(trainer)]
        manifest = merge({str(rank): ShardLayout.decode(data) for rank, data in enumerate(sent)})
        wanted = max(placement.layouts(generator), key=lambda layout: layout.nbytes)
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
            seconds, peak, pieces = fresh.submit(one_rank, wanted.encoded, manifest.encoded, sent).result()
        layouts = f"{sum(map(len, sent)) / 1e6:.1f} MB of layouts"
        rows = [
            Row(
                "decode, check and plan",
                1000 * seconds,
                "ms",
                f"{pieces:,} pieces, {layouts}",
                "at most",
                5000,
            ),
            Row("peak memory", peak / 2**20, "MiB", "the whole process, with torch", "at most", 1024),
        ]
        if links:
            start, made = time.perf_counter(), forecast(model, trainer, generator, RATES)
            link = made.busiest_link
            detail = f"{link.nbytes / 1e9:.0f} GB, {link.side} {link.direction}; {time.perf_counter() - start:.0f} s"
            rows.append(
                Row(
                    "busiest link / bound",
                    link.seconds / made.lower_bound_seconds,
                    "times",
                    detail,
                    "at most",
                    1.1,
                )
            )
        console.print(f"\n{number}: {trainer} -> {generator}", table(rows))
        missed |= not all(row.met for row in rows)
    raise typer.Exit(missed)


if __name__ == "__main__":
    typer.run(main)
