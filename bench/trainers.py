"""Sync from ZeRO-3 and FSDP1, beside each trainer's own gather and a broadcast. Exits with 1 on a missed target."""

import contextlib
import functools
import os
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
import transformers
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

from bench import harness, peaks
from resilience._layout import whole
from rl_bridge import blocking, models
from rl_bridge._tools.bench.harness import Bench
from rl_bridge._tools.bench.memory import release_free_memory
from rl_bridge._tools.bench.report import Row
from rl_bridge._tools.procs import Parent, gather

_TRAINERS, _GENERATORS = 3, 2
_WARM_UP, _ROUNDS, _PEER_ROUNDS = 3, 9, 3
_CONFIG = transformers.LlamaConfig(  # SmolLM2-135M
    hidden_size=576,
    intermediate_size=1536,
    num_hidden_layers=30,
    num_attention_heads=9,
    num_key_value_heads=3,
    vocab_size=49152,
    tie_word_embeddings=True,
)
_NAMES = {"zero3": "ZeRO-3", "fsdp1": "FSDP1"}
# How much each way gathers at a time. The faster one counts.
_PEERS = {"zero3": ("parameter", "layer"), "fsdp1": ("layer",)}


def _model(device: str) -> Any:
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(_CONFIG).bfloat16()
    model.to_empty(device=device).tie_weights()
    torch.manual_seed(0)
    for parameter in model.parameters():
        parameter.data.copy_(torch.randn(parameter.shape[-1])).mul_(torch.rand(*parameter.shape[:-1], 1))
    return model


def _units(model: Any) -> list[list[tuple[str, nn.Parameter]]]:
    """What lies outside the layers, and then each layer."""
    named = list(model.named_parameters())
    layers = [[pair for pair in named if f".layers.{n}." in pair[0]] for n in range(len(model.model.layers))]
    return [[pair for pair in named if ".layers." not in pair[0]], *layers]


class _Trainer:
    def __init__(self, kind: str) -> None:
        self.kind, self.model = kind, _model("cpu")
        self.units = _units(self.model)
        if kind == "zero3":
            import deepspeed

            deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # Gloo, as for FSDP1
            config = {"train_micro_batch_size_per_gpu": 1, "bf16": {"enabled": True}}
            config["zero_optimization"] = {"stage": 3}
            self.wrapped = deepspeed.initialize(model=self.model, config=config)[0]
            self.local = [p.ds_tensor for p in self.model.parameters()]
        else:
            policy = ModuleWrapPolicy({type(self.model.model.layers[0])})
            self.wrapped = FullyShardedDataParallel(
                self.model, auto_wrap_policy=policy, device_id=torch.device("cpu")
            )
            self.local = [p.data for p in self.wrapped.parameters()]

    def gathered(self, at_a_time: str) -> Iterator[torch.Tensor]:
        if self.kind == "zero3":
            from deepspeed import zero

            for unit in self.units if at_a_time == "layer" else ([pair] for u in self.units for pair in u):
                with zero.GatheredParameters([parameter for _, parameter in unit]):
                    yield from (parameter.data for _, parameter in unit)
            return
        for unit, module in zip(self.units, [self.wrapped, *self.model.model.layers], strict=True):
            with FullyShardedDataParallel.summon_full_params(module, recurse=False, writeback=False):
                yield from (functools.reduce(getattr, name.split("."), self.model).data for name, _ in unit)


def _group(store: Any, name: str, rank: int, size: int) -> Any:
    return dist.ProcessGroupGloo(dist.PrefixStore(name, store), rank, size)


def _timed(everyone: Any, work: Callable[[], object]) -> tuple[float, float]:
    everyone.barrier().wait()
    started = time.monotonic()
    work()
    ended = time.monotonic()
    everyone.barrier().wait()
    return started, ended


def _train(rank: int, kind: str, url: str, store: Any, everyone: Any) -> dict[str, Any]:
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(_TRAINERS))
    dist.init_process_group("gloo", store=dist.PrefixStore("trainer", store), rank=rank, world_size=_TRAINERS)
    trainer, found = _Trainer(kind), {"ours": [], "peak": 0}
    release_free_memory()
    peaks.reset()
    before = peaks.private()
    with blocking.Publisher(url, rank=rank, world_size=_TRAINERS, lease=30) as publisher:
        for version in range(_WARM_UP + _ROUNDS):
            for tensor in trainer.local:
                tensor.mul_(-1.01)  # in place of a step
            peaks.reset()
            found["ours"].append(
                _timed(everyone, functools.partial(publisher.publish, trainer.wrapped, version))
            )
            found["peak"] = max(found["peak"], peaks.private() - before)
    line = _group(store, "broadcast", 0, 1 + _GENERATORS) if rank == 0 else None

    def usual(at_a_time: str) -> None:
        for tensor in trainer.gathered(at_a_time):
            if line:
                line.broadcast(tensor, 0).wait()

    for way in _PEERS[kind]:
        found[way] = [_timed(everyone, functools.partial(usual, way)) for _ in range(1 + _PEER_ROUNDS)]
    return found


def _generate(rank: int, kind: str, url: str, store: Any, everyone: Any) -> dict[str, Any]:
    shards = models.layout(_CONFIG, rank, _GENERATORS).allocate(torch.bfloat16)
    with blocking.Subscriber(
        url, shards, group="g", rank=rank, world_size=_GENERATORS, lease=30
    ) as subscriber:
        sync = functools.partial(subscriber.sync, timeout=120)
        found = {"ours": [_timed(everyone, functools.partial(sync, v)) for v in range(_WARM_UP + _ROUNDS)]}
    ours = {name: shard.tensor.clone() for name, shard in shards.items()}
    line = _group(store, "broadcast", 1 + rank, 1 + _GENERATORS)
    wanted = [shards[name] for unit in _units(_model("meta")) for name, _ in unit]
    buffers = {shard.global_shape: torch.zeros(shard.global_shape, dtype=torch.bfloat16) for shard in wanted}

    def usual() -> None:
        for shard in wanted:
            line.broadcast(full := buffers[shard.global_shape], 0).wait()
            shard.tensor.copy_(full[shard.box.slices(whole(full.shape))])

    for way in _PEERS[kind]:
        for shard in wanted:
            shard.tensor.zero_()
        found[way] = [_timed(everyone, usual) for _ in range(1 + _PEER_ROUNDS)]
        if wrong := [name for name, shard in shards.items() if not torch.equal(shard.tensor, ours[name])]:
            raise AssertionError(f"{wrong[0]!r} differs from what the trainer's own gather gives")
    return found


def _rank(parent: Parent, index: int, kind: str, url: str, path: str) -> dict[str, Any]:
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    store = dist.FileStore(path)
    everyone = _group(store, "everyone", index, _TRAINERS + _GENERATORS)
    with contextlib.redirect_stdout(None):  # DeepSpeed logs there
        if index < _TRAINERS:
            return _train(index, kind, url, store, everyone)
        return _generate(index - _TRAINERS, kind, url, store, everyone)


def _seconds(ranks: list[dict[str, Any]], way: str, rounds: int) -> float:
    """From the first trainer's start to the last generator's end."""
    spans = list(zip(*(rank[way] for rank in ranks), strict=True))[-rounds:]
    return statistics.median(
        max(end for _, end in s) - min(start for start, _ in s[:_TRAINERS]) for s in spans
    )


def _rows(kind: str, bench: Bench) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder, bench.job() as url:
        children = [
            bench.supervisor.start(f"rank {index}", _rank, index, kind, url, f"{folder}/store")
            for index in range(_TRAINERS + _GENERATORS)
        ]
        bench.runs[kind] = ranks = gather(children)
    ours = _seconds(ranks, "ours", _ROUNDS)
    theirs, way = min((_seconds(ranks, way, _PEER_ROUNDS), way) for way in _PEERS[kind])
    detail = f"{ours * 1e3:.0f} ms, against {theirs * 1e3:.0f} ms by gathering each {way} and broadcasting"
    yield Row(f"{_NAMES[kind]}: speed-up", theirs / ours, "times", detail, "at least", 8)
    peak = max(rank["peak"] for rank in ranks[:_TRAINERS]) / (1 << 20)
    yield Row(f"{_NAMES[kind]}: a rank's peak beyond its snapshots", peak, "MiB", "", "at most", 128)


def main() -> None:
    args = harness.parser("bench.trainers", __doc__, _NAMES).parse_args()
    harness.run(
        args,
        f"SmolLM2-135M's shapes in bf16, from {_TRAINERS} ranks to TP {_GENERATORS} on one host",
        {kind: functools.partial(_rows, kind) for kind in _NAMES},
        preload=[__name__, "transformers.models.llama.modeling_llama"],
        env={"GLOO_SOCKET_IFNAME": "lo", "DS_ACCELERATOR": "cpu"},
    )


if __name__ == "__main__":
    from bench import trainers  # child processes import their functions by name

    trainers.main()
