"""What is moved: bf16 tensors, and the box of each that every rank holds."""

import math
import zlib
from collections.abc import Iterator

import msgspec
import numpy as np
import torch

from resilience import Box, split
from resilience._layout import whole

from ....models import layout
from ...checkpoints.reading import Checkpoint, config_of

DTYPE = torch.bfloat16


class Entry(msgspec.Struct, array_like=True):
    name: str
    shape: tuple[int, ...]
    boxes: list[Box]  # By rank: the trainers, then the generators.


class Workload(msgspec.Struct):
    name: str
    trainers: int
    generators: int
    entries: list[Entry]
    folder: str | None = None  # The checkpoint that has the values. Those that it lacks are random.

    @property
    def nbytes(self) -> int:
        return sum(math.prod(entry.shape) for entry in self.entries) * DTYPE.itemsize

    def facts(self) -> dict[str, object]:
        sides = {"trainers": self.trainers, "generators": self.generators}
        return {"model": self.name, "tensors": len(self.entries), "nbytes": self.nbytes, **sides}

    def shard_bytes(self, rank: int) -> int:
        return sum(entry.boxes[rank].numel for entry in self.entries) * DTYPE.itemsize

    def tensors(self) -> Iterator[tuple[Entry, torch.Tensor]]:
        stored = Checkpoint(self.folder).tensors if self.folder else {}
        for entry in self.entries:
            yield entry, stored[entry.name] if entry.name in stored else _random(entry)

    def values(self, rank: int) -> Iterator[torch.Tensor]:
        """The rank's box of each full tensor, by plain indexing."""
        for entry, full in self.tensors():
            part = full[entry.boxes[rank].slices(whole(entry.shape))]
            yield part.to(DTYPE, copy=True, memory_format=torch.contiguous_format)


def of_model(model: str, trainers: int, generators: int) -> Workload:
    """A checkpoint's own values, split as `rl_bridge.models.layout` says. A tied tensor counts once."""
    config = config_of(model)
    layouts = [layout(config, rank, generators) for rank in range(generators)]
    checkpoint, entries = Checkpoint(model), []
    for name, (shape, _) in layouts[0].items():
        if name in layouts[0].tied:
            continue
        if name not in checkpoint.tensors or checkpoint.tensors[name].shape != shape:
            raise ValueError(f"its safetensors files have no {name!r} of shape {shape}")
        entries.append(Entry(name, shape, _rows(shape, trainers) + [parts[name].box for parts in layouts]))
    return Workload(model, trainers, generators, entries, str(checkpoint.folder.resolve()))


def synthetic(nbytes: int, tensors: int, trainers: int, generators: int) -> Workload:
    """Equal matrices, which the generators split by rows and by columns in turn."""
    elements = nbytes // DTYPE.itemsize // tensors
    if elements < 1:
        raise ValueError(f"{nbytes} bytes are too few for {tensors} tensors: ask for more, or fewer tensors")
    columns = 1 << math.isqrt(elements).bit_length() - 1
    shape = (elements // columns, columns)
    boxes = [
        _rows(shape, trainers) + [whole(shape).along(dim, r.start, r.stop) for r in split(size, generators)]
        for dim, size in enumerate(shape)
    ]
    entries = [Entry(f"layers.{index}.weight", shape, boxes[index % 2]) for index in range(tensors)]
    return Workload("synthetic", trainers, generators, entries)


def _random(entry: Entry) -> torch.Tensor:
    count = math.prod(entry.shape)
    bits = np.random.SFC64(zlib.crc32(entry.name.encode())).random_raw(-(-count // 4))
    bits &= np.uint64(0xBFFF_BFFF_BFFF_BFFF)  # Finite, as weights are.
    return torch.from_numpy(bits).view(DTYPE)[:count].view(entry.shape)


def _rows(shape: tuple[int, ...], trainers: int) -> list[Box]:
    """As FSDP2 shards: equal chunks, of which the last may be short or empty."""
    step = -(-shape[0] // trainers)
    edges = [min(rank * step, shape[0]) for rank in range(trainers + 1)]
    return [whole(shape).along(0, edges[rank], edges[rank + 1]) for rank in range(trainers)]
