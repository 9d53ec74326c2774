"""Live weights as a source: a generator's, or those of a trainer that takes no snapshot.

The caller's code can write to them at any time, and torch does not record every write. So each part has a
fingerprint, and a piece is copied and then checked against it before it is sent.
"""

import logging
from collections import defaultdict
from collections.abc import Iterable, Sequence

import torch
import xxhash

from transport._runtime import DTYPES, Copies, Signal, bits, host_view, in_thread, is_lazy

from .. import Box
from .._agreement import Failure, Fault
from .._membership import Stamp
from .protocol import Refused
from .shard_buffer import ShardBuffer
from .snapshot_refs import Delta, Lendable, Wanted
from .staging import Fill

log = logging.getLogger("rl_bridge")
CHANGED = Failure(Fault.GONE, "its weights have changed since they held that version")
_MOST = 16 << 20  # bytes copied at a time


class Live(Lendable):
    def __init__(self, stock: ShardBuffer) -> None:
        super().__init__(stock.layout)
        self.stock = stock
        self.valid = True
        self.wanted = Signal()  # somebody is waiting for the fingerprints
        self._addresses = [tensor.data_ptr() for tensor in stock.flat()]
        self._prints: dict[str, list[tuple[Box, torch.Tensor, bytes]]] | None = None
        self._recorded = Signal()

    def readable(self) -> bool:
        """False once the weights are being replaced, or their memory has been freed."""
        self.valid = self.valid and self._addresses == [tensor.data_ptr() for tensor in self.stock.flat()]
        return self.valid

    def fingerprint(self, fills: Iterable[Fill]) -> None:
        """Note what each destination should hold, going by its source. Runs on a worker."""
        prints = defaultdict(list)
        for name, box, destination, source in fills:
            if source.dtype != destination.dtype or source.device != destination.device:
                source = source.to(destination.device, destination.dtype)
            prints[name].append((box, destination, _fingerprint(source)))
        self._prints = prints

    async def record(self, fills: Iterable[Fill]) -> None:
        try:
            if self.valid:
                await in_thread(lambda: self.fingerprint(fills))
        except RuntimeError as error:  # such as no memory for a temporary: it costs only the right to serve
            log.warning("these weights cannot serve as a source: %s", error)
        finally:
            if self._prints is None:
                self.valid, self._prints = False, {}
            self._recorded.notify()

    async def available(self, wanted: Wanted, indices: Sequence[int]) -> int:
        while self._prints is None:
            self.wanted.notify()
            await self._recorded.wait()
        count, nbytes = 1, wanted.sizes[indices[0]]
        while count < len(indices) and (nbytes := nbytes + wanted.sizes[indices[count]]) <= _MOST:
            count += 1
        return count

    def pack(self, wanted: Wanted, indices: Sequence[int], base: Stamp | None) -> list[torch.Tensor | Delta]:
        pieces, like = [wanted.pieces[i] for i in indices], next(iter(self.stock.flat()))
        copies = [
            like.new_empty(p.box.shape, dtype=DTYPES[self.layout.entries[p.name].dtype]) for p in pieces
        ]
        self.copy(wanted, indices, copies)
        return list(copies)

    def copy(self, wanted: Wanted, indices: Sequence[int], destinations: Sequence[torch.Tensor]) -> None:
        """Copy pieces out, and raise `Refused` unless they are what was fingerprinted. Runs on a worker."""
        pieces = [wanted.pieces[index] for index in indices]
        read: dict[str, list[Box]] = defaultdict(list)
        for piece in pieces:
            read[self.layout.entries[piece.name].alias_of or piece.name].append(piece.box)
        if self.valid and all(tensor.data_ptr() for name in read for tensor in self.stock.tensors[name]):
            Copies(zip(destinations, map(self.stock.view, pieces), strict=True)).run()
            if all(self.unchanged(name, boxes) for name, boxes in read.items()):
                return
        self.valid, self.sent.tampered = False, True
        raise Refused(CHANGED)

    def unchanged(self, name: str, boxes: Sequence[Box]) -> bool:
        """Whether these parts of a tensor are what was fingerprinted. Runs on a worker."""
        return all(
            _fingerprint(view) == taken
            for box, view, taken in (self._prints or {})[self.layout.entries[name].alias_of or name]
            if any(box.intersect(other) for other in boxes)
        )


def _fingerprint(tensor: torch.Tensor) -> bytes:
    if tensor.is_cpu and tensor.is_contiguous() and not is_lazy(tensor):
        return xxhash.xxh3_64_digest(host_view(tensor.data_ptr(), tensor.nbytes))
    values = bits(tensor.resolve_conj().resolve_neg()).contiguous()
    if values.is_cpu:
        return _fingerprint(values)
    # On a device: the sums of the rows and of the columns, hashed on the host.
    rows = values.view(-1, values.shape[-1] if values.ndim else 1)
    return _fingerprint(torch.cat([rows.sum(0, dtype=torch.int64), rows.sum(1, dtype=torch.int64)]).cpu())
