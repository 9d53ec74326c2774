"""The same trainer side behind vLLM's `WeightTransferTrainerFactory`, for frameworks that are built on it."""

from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

import numpy as np
import torch
from vllm.distributed.weight_transfer.base import TrainerInitInfo, TrainerWeightTransferEngine

from resilience._layout import Shard

from .._publisher import Report
from ..blocking import Publisher
from ._plugin import BACKEND, register
from ._replicas import Replicas

register()  # vLLM loads its plug-ins in its own processes only


@dataclass
class TrainerInfo(TrainerInitInfo):  # type: ignore[misc]
    """`publisher` and `replicas` hold further arguments for `Publisher` and `Replicas`."""

    backend: ClassVar[str] = BACKEND

    url: str
    world_size: int = 1
    rank: int = field(kw_only=True)
    timeout: float = field(default=300.0, kw_only=True)
    publisher: dict[str, Any] = field(default_factory=dict, kw_only=True)
    replicas: dict[str, Any] = field(default_factory=dict, kw_only=True)


class BridgeTrainerEngine(TrainerWeightTransferEngine):  # type: ignore[misc]
    """rl-bridge behind vLLM's trainer interface."""

    init_info_cls = TrainerInfo

    def __init__(self, info: TrainerInfo, client: Any, source: Any) -> None:
        super().__init__(client=client, source=source, is_sender=info.is_sender, rank=info.rank)
        clients = client if isinstance(client, list | tuple) else [client]
        if not all(hasattr(one, "base_url") for one in clients):
            raise TypeError(
                "client must be an HTTPVLLMWeightSyncClient or a list of them: "
                "the other clients can neither pause a server nor reset its prefix cache"
            )
        if source is None:
            raise TypeError("source is needed, such as ModuleSource(model)")
        self._replicas = Replicas([one.base_url for one in clients], **info.replicas)
        self._publisher = Publisher(info.url, rank=info.rank, world_size=info.world_size, **info.publisher)
        self._timeout, self._version = info.timeout, 0
        self._publisher.__enter__()

    @classmethod
    def trainer_init(cls, init_info: TrainerInfo, *, client: Any, source: Any = None) -> Self:
        return cls(init_info, client, source)

    def send_weights(self) -> Report | None:
        """Versions count from 1. Rank 0 pushes, and gets the report."""
        self._version += 1
        update = self._publisher.publish(self._shards(), self._version, timeout=self._timeout)
        return self._replicas.push(update, timeout=self._timeout) if self.is_sender else None

    def shutdown(self) -> None:
        self._publisher.__exit__(None, None, None)

    def _shards(self) -> dict[str, torch.Tensor | Shard]:
        if not self.source.implements_iter_local():
            return dict(self.source.iter_full())
        metas = {meta.name: meta for meta in self.source.metadata}
        return {name: _placed(local, metas[name], self.rank) for name, local in self.source.iter_local()}


def _placed(local: torch.Tensor, meta: Any, rank: int) -> Shard:
    """Each mesh axis splits what the ones before it have left, as `torch.chunk` does."""
    offset, shape = [0] * len(meta.shape), list(meta.shape)
    if meta.placements:
        position = np.unravel_index(meta.owners.index(rank), meta.mesh_shape)
        for placement, parts, index in zip(meta.placements, meta.mesh_shape, position, strict=True):
            if (dim := getattr(placement, "dim", None)) is not None:
                chunk = -(-shape[dim] // parts)
                start = min(chunk * int(index), shape[dim])
                offset[dim], shape[dim] = offset[dim] + start, min(chunk, shape[dim] - start)
    if list(local.shape) != shape:
        raise ValueError(
            f"the source gives {meta.name!r} the shape {tuple(local.shape)} on rank {rank}, "
            f"but its placements make that {tuple(shape)}"
        )
    return Shard(local, meta.shape, offset)
