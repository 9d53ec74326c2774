"""Weigh merging LoRA and quantising to FP8 under FSDP2, and exit with status 1 if either needs over one layer."""

import functools
import statistics
import time
from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch import nn

from bench import harness, peaks
from rl_bridge import blocking
from rl_bridge._tools.bench.harness import Bench
from rl_bridge._tools.bench.memory import release_free_memory
from rl_bridge._tools.bench.report import Row
from rl_bridge._tools.procs import Child, Parent, Supervisor, ask, gather
from rl_bridge._tools.ranks import meeting_file, world

_MIB = 1 << 20
_RANKS = 3  # so that every boundary between two ranks falls inside a block
_LAYERS, _HIDDEN, _KV, _MLP, _R = 6, 2048, 512, 8192, 16  # the layers of Llama 3.2 1B
_SHAPES = {
    "q_proj": (_HIDDEN, _HIDDEN),
    "k_proj": (_HIDDEN, _KV),
    "v_proj": (_HIDDEN, _KV),
    "o_proj": (_HIDDEN, _HIDDEN),
    "gate_proj": (_HIDDEN, _MLP),
    "up_proj": (_HIDDEN, _MLP),
    "down_proj": (_MLP, _HIDDEN),
}
_LAYER_MIB = sum(2 * inputs * outputs for inputs, outputs in _SHAPES.values()) / _MIB
_VERSIONS = 5
# Whether the model has an adapter, and whether it is quantised.
CASES = {"plain": (False, False), "lora": (True, False), "fp8": (False, True), "both": (True, True)}
_NAMES = {"plain": "plain copy", "lora": "LoRA merged", "fp8": "FP8", "both": "LoRA merged, then FP8"}


def _model(adapted: bool) -> nn.Module:
    import peft
    from torch.distributed.fsdp import fully_shard

    with torch.device("meta"):
        layers = (
            nn.ModuleDict({name: nn.Linear(*shape, bias=False) for name, shape in _SHAPES.items()})
            for _ in range(_LAYERS)
        )
        model: nn.Module = nn.Sequential(*layers).bfloat16()
        if adapted:
            model = peft.get_peft_model(model, peft.LoraConfig(r=_R, target_modules=list(_SHAPES)))
    fully_shard(model).to_empty(device="cpu")
    for parameter in model.parameters():
        local = parameter.detach().to_local()
        local.copy_(torch.randn(local.shape[1]) / 50).mul_(torch.rand(len(local), 1))
    return model


class Rank:
    """The same processes take every case, in turn."""

    def __init__(self, parent: Parent, rank: int, url: str, meeting: str) -> None:
        self._rank, self._url = rank, url
        torch.set_num_threads(1)
        parent.enter(world("gloo", meeting, rank, _RANKS))

    def weigh(self, adapted: bool, fp8: bool) -> list[tuple[int, float]]:
        """For each version, the peak of private memory above that before the first, and the seconds."""
        model, results = _model(adapted), []
        with blocking.Publisher(
            self._url, rank=self._rank, world_size=_RANKS, fp8=fp8, lease=30
        ) as publisher:
            release_free_memory()
            before = peaks.status()["RssAnon"]
            for version in range(_VERSIONS):
                dist.barrier()
                peaks.reset()
                started = time.perf_counter()
                publisher.publish(model, version, timeout=120)
                seconds = time.perf_counter() - started
                results.append((peaks.private() - before, seconds))
        return results


def _rows(case: str, ranks: list[Child], bench: Bench) -> Iterator[Row]:
    bench.runs[case] = results = ask(ranks, Rank.weigh, *CASES[case])
    peak = max(extra for rank in results for extra, _ in rank) / _MIB
    last = zip(*(rank[-3:] for rank in results), strict=True)
    seconds = statistics.median(max(taken for _, taken in version) for version in last)
    detail = f"{peak / _LAYER_MIB:.2f} of a layer; publish took {seconds * 1e3:.0f} ms"
    target = None if case == "plain" else _LAYER_MIB
    yield Row(f"{_NAMES[case]}: a rank's peak beyond its snapshots", peak, "MiB", detail, "at most", target)


def main() -> None:
    args = harness.parser("bench.transforms", __doc__, CASES).parse_args()
    with (
        meeting_file() as meeting,
        Supervisor() as supervisor,
        (bench := Bench(supervisor)).job() as url,
    ):
        gather(ranks := [supervisor.start(f"rank {r}", Rank, r, url, meeting) for r in range(_RANKS)])
        rows = harness.measured(
            {case: functools.partial(_rows, case, ranks) for case in CASES}, args.only, bench
        )
    heading = f"{_LAYERS} layers of {_LAYER_MIB:.0f} MiB in bf16, LoRA rank {_R}, FSDP2 over {_RANKS} ranks"
    harness.conclude(heading, rows, bench.runs, as_json=args.json)


if __name__ == "__main__":
    from bench import transforms  # child processes import their functions by name

    transforms.main()
