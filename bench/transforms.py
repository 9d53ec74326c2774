"""Weigh merging LoRA and quantising to FP8 under FSDP2, and exit with status 1 if either needs over one layer."""

import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from bench import harness
from rl_bridge import blocking
from rl_bridge._tools.bench.memory import release_free_memory
from rl_bridge._tools.bench.report import Row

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


def _status() -> dict[str, int]:
    lines = (line.split() for line in Path("/proc/self/status").read_text().splitlines())
    return {line[0].rstrip(":"): int(line[1]) * 1024 for line in lines if line[-1] == "kB"}


def _rank(rank: int, url: str, store: str, cases: list[str]) -> dict[str, list[tuple[int, float]]]:
    """For each version, the peak of private memory above that before the first, and the seconds."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=_RANKS)
    results: dict[str, list[tuple[int, float]]] = {case: [] for case in cases}
    for case in cases:
        adapted, fp8 = CASES[case]
        model = _model(adapted)
        with blocking.Publisher(url, rank=rank, world_size=_RANKS, fp8=fp8, lease=30) as publisher:
            release_free_memory()
            before = _status()["RssAnon"]
            for version in range(_VERSIONS):
                dist.barrier()
                Path("/proc/self/clear_refs").write_text("5")  # the kernel's high-water mark starts again
                started = time.perf_counter()
                publisher.publish(model, version, timeout=120)
                seconds, after = time.perf_counter() - started, _status()
                # Snapshots are shared memory.
                peak = after["VmHWM"] - after["RssShmem"] - after["RssFile"]
                results[case].append((peak - before, seconds))
        del model
        dist.barrier()
    dist.destroy_process_group()
    return results


def _rows(case: str, ranks: list[Any]) -> Iterator[Row]:
    peak = max(extra for rank in ranks for extra, _ in rank[case]) / _MIB
    last = zip(*(rank[case][-3:] for rank in ranks), strict=True)
    seconds = statistics.median(max(taken for _, taken in version) for version in last)
    detail = f"{peak / _LAYER_MIB:.2f} of a layer; publish took {seconds * 1e3:.0f} ms"
    target = None if case == "plain" else _LAYER_MIB
    yield Row(f"{_NAMES[case]}: a rank's peak beyond its snapshots", peak, "MiB", detail, "at most", target)


def main() -> None:
    args = harness.parser("bench.transforms", __doc__, CASES).parse_args()
    cases = list(dict.fromkeys(args.only or CASES))
    with (
        blocking.Coordinator() as coordinator,
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(_RANKS, multiprocessing.get_context("spawn")) as pool,
    ):
        futures = [pool.submit(_rank, r, coordinator.url, f"{folder}/store", cases) for r in range(_RANKS)]
        ranks = [future.result() for future in futures]
    heading = f"{_LAYERS} layers of {_LAYER_MIB:.0f} MiB in bf16, LoRA rank {_R}, FSDP2 over {_RANKS} ranks"
    rows = [row for case in cases for row in _rows(case, ranks)]
    harness.conclude(heading, rows, ranks, as_json=args.json)


if __name__ == "__main__":
    main()
