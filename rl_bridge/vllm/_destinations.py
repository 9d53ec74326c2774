"""vLLM's load plan for one worker, as the shards that a subscriber fills."""

from collections.abc import Sequence
from typing import Any

import torch

from resilience._layout import Shard
from transport._runtime import DTYPES

from ._api import ParamMeta, log, mark_loaded, plan_loads
from ._messages import Published


class Destinations:
    """Make it, write to `shards` and call `complete` only between `start_reload` and `finish_reload`."""

    def __init__(self, model: Any, tensors: Sequence[Published]) -> None:
        self.shards: dict[str, list[Shard]] = {}
        self._model = model
        self._unplanned: list[tuple[str, torch.Tensor]] = []
        self._indirect: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._written: set[str] = set()
        metas = [ParamMeta(tensor.name, DTYPES[tensor.dtype], tensor.shape) for tensor in tensors]
        try:
            plan = plan_loads(model, metas)
        except RuntimeError as error:
            log.warning("Each worker fetches whole tensors, since vLLM has no plan: %s", error)
            plan = None
        for meta in metas:
            if plan is None or (parts := plan.get_dest(meta.name)) is None:
                whole = torch.empty(meta.shape, dtype=meta.dtype, device="cpu")
                self._unplanned.append((meta.name, whole))
                self.shards[meta.name] = [Shard(whole, meta.shape, [0] * len(meta.shape))]
            elif parts:
                self.shards[meta.name] = self._planned(meta, parts)
                self._written.update(
                    f"{write.module}.{write.tensor}" if write.module else write.tensor
                    for write in plan.entries[meta.name].writes
                )

    def complete(self) -> None:
        """Once the shards are filled, put the rest in place."""
        for live, buffer in self._indirect:
            live.copy_(buffer.view(live.shape))
        for name in self._written:  # for vLLM's check that an update leaves out no parameter
            mark_loaded(self._model, name)
        if self._unplanned:
            self._model.load_weights(iter(self._unplanned))

    def _planned(self, meta: Any, parts: list[tuple[Sequence[tuple[int, int]], torch.Tensor]]) -> list[Shard]:
        shapes = [tuple(stop - start for start, stop in box) for box, _ in parts]
        views = [live for _, live in parts]
        # A loader may split a dimension, as for interleaved heads, and then no view has the box's shape.
        if [live.shape for live in views] != shapes or len({live.dtype for live in views}) > 1:
            buffers = [torch.empty(shape, dtype=meta.dtype, device="cpu") for shape in shapes]
            self._indirect += zip(views, buffers, strict=True)
            views = buffers
        return [
            Shard(view, meta.shape, [start for start, _ in box])
            for view, (box, _) in zip(views, parts, strict=True)
        ]
