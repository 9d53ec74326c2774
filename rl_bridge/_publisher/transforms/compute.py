"""Fills a snapshot with merged and quantised tensors, one small tile at a time."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import TypeVar

import torch

from resilience import Box
from resilience._layout import SCALES, scale_box, whole
from resilience._transfer import ShardBuffer
from transport._runtime import fault_point, in_thread
from transport._runtime.cuda import streams

from ..._weights import Factor, Trained
from ..._weights import fp8 as blocks
from .contributions import Posts
from .exchange import Exchange, PulledPart, Trade
from .recipe import PEAKS, ComputedTensor, Recipe

T = TypeVar("T")
_Work = Callable[[ComputedTensor, dict[str, torch.Tensor]], None]  # given the whole LoRA factors, by key
# Elements at a time: within the cache on a CPU, and enough to hide the launches on a GPU.
_HOST_TILE, _GPU_TILE = 1 << 18, 1 << 23


class Computation:
    """One version on one rank. The trainer's tensors are only read."""

    def __init__(self, recipe: Recipe, trained: Trained) -> None:
        self.recipe, self._loras = recipe, trained.loras
        self._tensors = {
            job.name: [shard.tensor for shard in trained.shards[job.name] if shard.tensor.numel()]
            for batch in recipe.batches
            for job in batch
        }
        self._factors = {f.key: f for loras in self._loras.values() for x in loras for f in (x.b, x.a)}
        self._edges: Posts = defaultdict(list)
        self._gpus = {streams.gpu(device) for device in {tensor.device for tensor in self.sources()}}

    @property
    def trades(self) -> bool:
        return bool(self.recipe.offers.entries or self.recipe.wants.entries)

    def sources(self) -> Iterator[torch.Tensor]:
        yield from (tensor for tensors in self._tensors.values() for tensor in tensors)
        yield from (shard.tensor for factor in self._factors.values() for shard in factor.shards)

    async def run(self, exchange: Exchange, version: int, term: int | None, snapshot: ShardBuffer) -> None:
        """`term` is the trainer's when the snapshot was begun."""
        batches, edges = self.recipe.batches, defaultdict[str, list[PulledPart]](list)

        async def each(trade: Trade | None, jobs: list[ComputedTensor], work: _Work) -> None:
            keys = [f.key for job in jobs for x in self._loras.get(job.name, ()) for f in (x.b, x.a)]
            parts = await exchange.pull(trade, set(keys)) if trade else []

            def batch() -> None:
                factors = {key: _gathered(self._factors[key], parts) for key in keys}
                for job in jobs:
                    work(job, factors)

            if jobs:
                await self._compute(batch)

        async def steps(trade: Trade | None) -> None:
            factors = await self._compute(self._offered_factors)
            if trade:
                exchange.post(trade, factors, full=False)
            for batch in batches:
                await each(trade, [job for job in batch if job.edges], self._measure)
            if trade:
                exchange.post(trade, self._edges, full=True)
                for part in await exchange.pull(trade, self._edges):
                    edges[part.key].append(part)
            for key, own in self._edges.items():
                edges[key] += [PulledPart(key, scale_box(box), largest) for box, largest in own]
            for batch in batches:
                await each(trade, batch, lambda job, factors: self._fill(job, factors, edges, snapshot))

        await (exchange.trade(term, version, self.recipe, steps) if self.trades else steps(None))

    async def _compute(self, work: Callable[[], T]) -> T:
        def run() -> T:
            with torch.inference_mode(), contextlib.ExitStack() as stack:
                for index in sorted(index for index in self._gpus if index is not None):
                    stack.enter_context(streams.side(index))
                return work()

        return await in_thread(run)

    def _offered_factors(self) -> Posts:
        """Copies, since the trainer goes on while a slower rank still needs them."""
        fault_point("transform.computing")
        return {
            key: [(s.box, s.tensor.to("cpu", copy=True)) for s in factor.shards if s.tensor.numel()]
            for key, factor in self._factors.items()
            if key in self.recipe.offers.entries
        }

    def _measure(self, job: ComputedTensor, factors: dict[str, torch.Tensor]) -> None:
        for shard, edge in job.edges:
            covered = scale_box(edge)
            largest = self._tensors[job.name][shard].new_empty(covered.shape, dtype=torch.float32)
            for tile, values in self._tiles(job.name, shard, edge, factors):
                largest[scale_box(tile).slices(covered)] = blocks.peaks(values)
            self._edges[PEAKS + job.name].append((edge, largest.cpu()))

    def _fill(
        self,
        job: ComputedTensor,
        factors: dict[str, torch.Tensor],
        edges: dict[str, list[PulledPart]],
        snapshot: ShardBuffer,
    ) -> None:
        name, entries = job.name, snapshot.layout.entries
        for shard, region in job.regions:
            held, stored = entries[name].boxes[shard], snapshot.tensors[name][shard]
            for tile, values in self._tiles(name, shard, region, factors):
                if not job.quantised:
                    stored[tile.slices(held)].copy_(values)
                    continue
                largest, covered = blocks.peaks(values), scale_box(tile)
                for _, box, theirs in edges.get(PEAKS + name, ()):
                    if common := covered.intersect(box):
                        ours = largest[common.slices(covered)]
                        ours.copy_(torch.maximum(ours, theirs[common.slices(box)].to(ours.device)))
                scales = blocks.quantise(values, largest, stored[tile.slices(held)])
                for box, into in zip(
                    entries[name + SCALES].boxes, snapshot.tensors[name + SCALES], strict=True
                ):
                    if common := covered.intersect(box):
                        into[common.slices(box)].copy_(scales[common.slices(covered)])

    def _tiles(
        self, name: str, shard: int, region: Box, factors: dict[str, torch.Tensor]
    ) -> Iterator[tuple[Box, torch.Tensor]]:
        """A region's values, with the updates added in PEFT's own order and precision."""
        tensor, held = self._tensors[name][shard], self.recipe.layout.entries[name].boxes[shard]
        for tile in blocks.tiles(region, _HOST_TILE if tensor.is_cpu else _GPU_TILE):
            values = tensor[tile.slices(held)]
            for lora in self._loras.get(name, ()):
                if lora.expert not in (None, tile.offset[0]):
                    continue
                spans = [slice(at, at + size) for at, size in zip(tile.offset, tile.shape, strict=True)][-2:]
                outputs, inputs = spans[::-1] if lora.transposed else spans
                b, a = factors[lora.b.key][outputs], factors[lora.a.key][:, inputs]
                work = torch.promote_types(b.dtype, torch.float32) if b.is_cpu else b.dtype
                update = (b.to(work) @ a.to(work)).mul_(lora.scale).to(tensor.device, b.dtype)
                update = update.T if lora.transposed else update
                values = (values + (update.to(tensor.dtype) if lora.rounded else update)).to(tensor.dtype)
            yield tile, values


def _gathered(factor: Factor, parts: list[PulledPart]) -> torch.Tensor:
    """In its full shape, of which only what this rank's shards depend on is set."""
    first = factor.shards[0]
    if first.tensor.shape == first.global_shape:
        return first.tensor
    full, everything = first.tensor.new_empty(first.global_shape), whole(first.global_shape)
    if factor.zeros:
        full.zero_()
    theirs = [(part.box, part.tensor) for part in parts if part.key == factor.key]
    for box, tensor in [(shard.box, shard.tensor) for shard in factor.shards] + theirs:
        full[box.slices(everything)].copy_(tensor)
    return full
