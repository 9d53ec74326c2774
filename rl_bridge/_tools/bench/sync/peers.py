"""The usual ways to move weights, with buffers and views made once wherever they allow it."""

import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import torch
import torch.distributed as dist
from safetensors import safe_open
from safetensors.torch import save_file

from resilience import Box

from ...ranks import world
from .rank import Rank, Sync
from .workload import DTYPE, Entry


def _world(rank: Rank, backend: str) -> contextlib.AbstractContextManager[None]:
    size = rank.job.workload.trainers + rank.job.workload.generators
    return world(backend, f"{rank.job.folder}/store", rank.index, size)


def _overlaps(rank: Rank, entry: Entry) -> Iterator[tuple[int, Box, torch.Tensor]]:
    """Each trainer that has something for this generator, with the box and its place in the weights."""
    shard = rank.shards[entry.name]
    for trainer in range(rank.job.workload.trainers):
        if common := entry.boxes[trainer].intersect(shard.box):
            yield trainer, common, shard.tensor[common.slices(shard.box)]


@dataclass
class _Bucket:
    local: torch.Tensor
    gathered: torch.Tensor
    copies: list[tuple[torch.Tensor, torch.Tensor]] = field(default_factory=list)

    def copy(self) -> None:
        for destination, source in self.copies:
            destination.copy_(source)


def _buckets(rank: Rank, limit: int) -> list[_Bucket]:
    """Whole tensors, up to `limit` bytes in a bucket. Buckets take turns in two buffers."""
    trainers = rank.job.workload.trainers
    groups: list[list[Entry]] = []
    sizes: list[int] = []  # Elements per trainer. The first has the largest box; the others are padded.
    for entry in rank.job.workload.entries:
        if not groups or (sizes[-1] + entry.boxes[0].numel) * trainers * DTYPE.itemsize > limit:
            groups.append([])
            sizes.append(0)
        groups[-1].append(entry)
        sizes[-1] += entry.boxes[0].numel
    packed = torch.zeros(max(sizes), dtype=DTYPE, device=rank.device)
    buffers = [packed.new_zeros(trainers * max(sizes)) for _ in range(2)]

    buckets = []
    for entries, size, buffer in zip(groups, sizes, itertools.cycle(buffers)):
        bucket, start = _Bucket(packed[:size], buffer[: trainers * size]), 0
        for entry in entries:
            own = rank.shards[entry.name].tensor
            if not rank.is_trainer:
                for trainer, common, destination in _overlaps(rank, entry):
                    held = entry.boxes[trainer]
                    rows = buffer.narrow(0, trainer * size + start, held.numel).view(held.shape)
                    bucket.copies.append((destination, rows[common.slices(held)]))
            elif len(entries) == 1 and own.numel() == size:
                bucket.local = own.view(-1)
            else:
                bucket.copies.append((packed.narrow(0, start, own.numel()), own.view(-1)))
            start += entry.boxes[0].numel
        buckets.append(bucket)
    return buckets


@contextlib.contextmanager
def gather_and_broadcast(rank: Rank) -> Iterator[Sync]:
    """The trainers all-gather, the first broadcasts, and each generator keeps its slice.

    With the option `bucket_bytes` at 0 that is done tensor by tensor. A broadcast overlaps the next
    all-gather and the previous slicing.
    """
    trainers, generators = rank.job.workload.trainers, rank.job.workload.generators
    buckets = _buckets(rank, rank.job.options["bucket_bytes"])
    all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)

    def send(version: int) -> None:
        pending = None
        for bucket in buckets:
            bucket.copy()
            all_gather(bucket.gathered, bucket.local, group=gathering)
            if pending is not None:
                pending.wait()
            if rank.index == 0:
                pending = dist.broadcast(bucket.gathered, 0, broadcasting, async_op=True)
        if pending is not None:
            pending.wait()

    def receive(version: int) -> None:
        arrived = None
        for bucket in buckets:
            pending = dist.broadcast(bucket.gathered, 0, broadcasting, async_op=True)
            if arrived is not None:
                arrived.copy()
            pending.wait()
            arrived = bucket
        buckets[-1].copy()

    with _world(rank, "nccl" if rank.device.type == "cuda" else "gloo"):
        gathering = dist.new_group(list(range(trainers)))
        broadcasting = dist.new_group([0, *range(trainers, trainers + generators)])
        yield send if rank.is_trainer else receive


@contextlib.contextmanager
def files(rank: Rank) -> Iterator[Sync]:
    """Each trainer saves its own shards, and each generator copies only its parts out of the mapped files."""
    paths = [Path(rank.job.folder, f"{index}.safetensors") for index in range(rank.job.workload.trainers)]
    tensors = {name: shard.tensor for name, shard in rank.shards.items()}
    reads: list[list[tuple[str, tuple[slice, ...], torch.Tensor]]] = [[] for _ in paths]
    for entry in rank.job.workload.entries:
        for trainer, common, destination in _overlaps(rank, entry):
            reads[trainer].append((entry.name, common.slices(entry.boxes[trainer]), destination))

    def save(version: int) -> None:
        save_file(tensors, paths[rank.index])
        dist.barrier()
        dist.barrier()
        paths[rank.index].unlink()  # Freeing the pages is slow, and need not delay a sync.

    def load(version: int) -> None:
        dist.barrier()
        for path, parts in zip(paths, reads, strict=True):
            with safe_open(path, "pt") as file:
                for name, index, destination in parts:
                    destination.copy_(file.get_tensor(name)[index])
        dist.barrier()

    with _world(rank, "gloo"):
        yield save if rank.is_trainer else load
