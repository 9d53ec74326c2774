"""Live weights as a source: a generator's, or those of a trainer that takes no snapshot.

The caller's code can write to them at any time, and torch does not record every write. So they are copied a
group at a time, the copy is checked against that group's fingerprint, and pieces are cut from the copy.
A group that is wanted whole is copied straight to where it is sent from.
"""

import functools
import logging
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch

from transport._runtime import DTYPES, Buffer, Copies, RangeTable, Signal, fault_point, in_thread, typed
from transport.backends import Payload

from .. import Box
from .._agreement import Failure, Fault
from .._layout import planner, tiles
from .fingerprints import Fill, Fingerprinter, Group
from .glance import memory_of
from .protocol import Refused
from .shard_buffer import ShardBuffer
from .snapshot_refs import Basis, Lendable, PackedBatch
from .wanted import Scratch, Wanted

log = logging.getLogger("rl_bridge")
CHANGED = Failure(Fault.GONE, "its weights have changed since they held that version")
_ON_HOST, _ON_GPU = planner.PIECE_BYTES, 64 << 20  # the most bytes in a batch
_Need = tuple[torch.Tensor, int, tuple[slice, ...]]  # a view of a batch, a part of a group, and where in that


class _Cut(NamedTuple):
    """What one group gives to a batch."""

    group: int
    storages: list[torch.UntypedStorage]
    memory: torch.Tensor
    copy_in: Copies
    copy_out: Copies


class _Reader:
    def __init__(self) -> None:
        self.window = Scratch()
        self.batches: dict[tuple[int, int], tuple[Payload, list[_Cut]]] = {}


class _Grouping:
    """The groups of some weights, and the copies that have been prepared for each reader."""

    def __init__(self, groups: list[Group]) -> None:
        self.groups = groups
        self.readers: weakref.WeakKeyDictionary[Wanted, _Reader] = weakref.WeakKeyDictionary()

    @functools.cached_property
    def by_name(self) -> dict[str, list[tuple[Box, int, int]]]:
        """Each part's box, its group, and its index in that."""
        found = defaultdict(list)
        for number, group in enumerate(self.groups):
            for index, (name, box) in enumerate(group.parts):
                found[name].append((box, number, index))
        return found

    def cuts(self, wanted: Wanted, start: int, stop: int, into: torch.Tensor) -> list[_Cut]:
        needs: dict[int, list[_Need]] = defaultdict(list)
        for piece, at in zip(wanted.pieces[start:stop], wanted.starts[start:stop], strict=True):
            entry = wanted.layout.entries[piece.name]
            view = typed(into, at - wanted.starts[start], DTYPES[entry.dtype], piece.box.shape)
            for box, number, index in self.by_name[entry.alias_of or entry.name]:
                if common := box.intersect(piece.box):
                    needs[number].append((view[common.slices(piece.box)], index, common.slices(box)))
        return [self._cut_for(number, some, into, wanted.scratch) for number, some in needs.items()]

    def cut(self, number: int, memory: torch.Tensor, needs: Iterable[_Need] = ()) -> _Cut:
        group = self.groups[number]
        views = group.views(memory)
        return _Cut(
            number,
            [tensor.untyped_storage() for tensor in group.tensors],
            memory,
            Copies(zip(views, group.tensors, strict=True)),
            Copies((view, views[index][part]) for view, index, part in needs),
        )

    def _cut_for(self, number: int, needs: list[_Need], into: torch.Tensor, scratch: Scratch) -> _Cut:
        """Scratch is needed unless the batch has all of the group's bytes, uncast and in their own order."""
        group, first = self.groups[number], needs[0][0].data_ptr()
        parts = enumerate(zip(group.tensors, group.starts, strict=True))
        whole = [(index, first + at, part.dtype, part.shape, True) for index, (part, at) in parts]
        needed = [(index, v.data_ptr(), v.dtype, v.shape, v.is_contiguous()) for v, index, _ in needs]
        if needed == whole and into.device == group.device:
            return self.cut(number, into[first - into.data_ptr() :][: group.nbytes])
        return self.cut(number, group.room(scratch), needs)


class Live(Lendable):
    """Weights that hold a version for as long as nobody writes to them."""

    def __init__(self, shard_buffer: ShardBuffer) -> None:
        super().__init__(shard_buffer.layout)
        self.shard_buffer = shard_buffer
        self.valid = True
        self.wanted = Signal()  # somebody is waiting for the fingerprints
        self._addresses = _addresses(shard_buffer)
        self._grouping = _Grouping([])
        self._prints: list[int] | None = None
        self._recorded = Signal()

    def readable(self) -> bool:
        """False once the weights are being replaced, or their memory has been freed."""
        self.valid = self.valid and self._addresses == _addresses(self.shard_buffer)
        return self.valid

    async def record(self, prepare: Callable[[], Sequence[Fingerprinter]]) -> None:
        """Note what the weights should hold, going by what they were filled from."""

        def record() -> None:
            printers = prepare()
            self._grouping = _Grouping([group for printer in printers for group in printer.groups])
            self._prints = [taken for printer in printers for taken in printer.run()]

        try:
            if self.valid:
                await in_thread(record)
        except RuntimeError as error:  # such as no memory for a temporary: it costs only the right to serve
            log.warning("these weights cannot serve as a source: %s", error)
        finally:
            if self._prints is None:
                self.valid, self._prints = False, []
            self._recorded.notify()

    async def available(self, wanted: Wanted, start: int, stop: int, basis: Basis | None) -> int:
        while self._prints is None:
            self.wanted.notify()
            await self._recorded.wait()
        most = _ON_HOST if self._device.type == "cpu" else _ON_GPU
        return min(stop, max(start + 1, wanted.reach(start, most)))

    def pack(self, wanted: Wanted, start: int, stop: int, basis: Basis | None, grain: int) -> PackedBatch:
        self._require(self.valid)
        reader = self._grouping.readers.setdefault(wanted, _Reader())
        if (start, stop) not in reader.batches:
            if any(start < high and low < stop for low, high in reader.batches):
                reader.batches.clear()
            nbytes = wanted.count([(start, stop)])
            window = reader.window.take(nbytes, self._device)
            payload = Payload.of(window, RangeTable.flat(0, nbytes))
            reader.batches[start, stop] = payload, self._cuts(wanted, start, stop, window)
        payload, cuts = reader.batches[start, stop]
        self._require(all(map(self._run, cuts)))
        return PackedBatch(payload)

    def copy(self, wanted: Wanted, into: Buffer) -> None:
        """Copy a whole route, and raise `Refused` unless it is what was fingerprinted. Runs on a worker."""
        self._require(all(map(self._run, self._cuts(wanted, 0, len(wanted.pieces), into))))

    def unchanged(self, parts: Iterable[tuple[str, Box]]) -> bool:
        """Whether these parts of tensors are what was fingerprinted. Runs on a worker."""
        numbers = {
            number
            for name, part in parts
            for box, number, _ in self._grouping.by_name[self.layout.entries[name].alias_of or name]
            if box.intersect(part)
        }
        scratch, grouping = Scratch(), self._grouping
        cuts = (grouping.cut(number, grouping.groups[number].room(scratch)) for number in numbers)
        return self.readable() and all(map(self._run, cuts))

    @property
    def _device(self) -> torch.device:
        return next(iter(self.shard_buffer.flat())).device

    def _cuts(self, wanted: Wanted, start: int, stop: int, into: Buffer) -> list[_Cut]:
        self._require(self.readable())  # torch refuses views of memory that has been freed
        return self._grouping.cuts(wanted, start, stop, into.tensor)

    def _run(self, cut: _Cut) -> bool:
        if not (self.valid and self._prints and all(map(torch.UntypedStorage.nbytes, cut.storages))):
            return False
        fault_point("live.copying")
        cut.copy_in.run()
        fault_point("live.copied")
        if self._grouping.groups[cut.group].checksum(cut.memory) != self._prints[cut.group]:
            return False
        cut.copy_out.run()
        return True

    def _require(self, unchanged: bool) -> None:
        if not unchanged:
            self.valid, self.sent.tampered = False, True
            raise Refused(CHANGED)


class InPlace:
    """Publishes a trainer's weights without a snapshot. It prepares again only if their memory has moved."""

    def __init__(self) -> None:
        self._memory: object = None
        self._prepared: tuple[ShardBuffer, Fingerprinter, _Grouping] | None = None

    def hold(self, weights: ShardBuffer) -> Live:
        """Runs on a worker."""
        memory = weights.layout, memory_of(list(weights.flat()))
        # A storage that was freed has left its address to others, so an equal address alone proves nothing.
        if (
            self._prepared is None
            or memory != self._memory
            or _addresses(self._prepared[0]) != _addresses(weights)
        ):
            detached = {name: [t.detach() for t in tensors] for name, tensors in weights.tensors.items()}
            shard_buffer = ShardBuffer(weights.layout, detached)
            printer = Fingerprinter(_tiles(shard_buffer), Scratch())
            self._memory, self._prepared = memory, (shard_buffer, printer, _Grouping(printer.groups))
        shard_buffer, printer, grouping = self._prepared
        live = Live(shard_buffer)
        live._grouping, live._prints = grouping, printer.run()
        return live


def _addresses(shard_buffer: ShardBuffer) -> list[int]:
    return list(map(torch.Tensor.data_ptr, shard_buffer.flat()))


def _tiles(shard_buffer: ShardBuffer) -> Iterable[Fill]:
    for name, entry in shard_buffer.layout.distinct.items():
        for box, tensor in zip(entry.boxes, shard_buffer.tensors[name], strict=True):
            for tile in tiles(box, planner.PIECE_BYTES // tensor.itemsize):
                view = tensor if tile == box else tensor[tile.slices(box)]
                yield Fill(name, tile, view, view)
