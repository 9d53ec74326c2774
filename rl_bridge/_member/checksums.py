"""A member's side of `rl-bridge verify`: which versions it holds, and checksums of parts of them.

Nothing is locked or kept for it, so no sync waits. A checksum counts only if the memory still holds that version
once it has been read.
"""

import contextlib
import threading
from collections.abc import Callable
from dataclasses import dataclass

import msgspec
import torch
import xxhash

from resilience import Box
from resilience._layout import PIECE_BYTES, Piece, tiles, whole
from resilience._membership import Stamp
from resilience._transfer import ShardBuffer
from transport._runtime import DTYPES, Copies, bits, fault_point, host_view, in_thread, is_lazy, msgpack

HOLDINGS, LAYOUT, CHECKSUMS = "holdings", "layout", "checksums"
MOVED_ON = "it moved on to another version while it was being read"
_CHECKED_TOGETHER = 256  # parts, since live weights are checked a few MiB at a time


class Held(msgspec.Struct, frozen=True):
    """One version that a member holds."""

    stamp: Stamp
    digest: bytes
    term: int = 0
    manifest: bytes = b""  # its digest, on a generator


class Holdings(msgspec.Struct):
    """All the versions that a member holds."""

    versions: list[Held]
    why_none: str = ""


class CheckedPart(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """A box within the box number `shard` of a tensor."""

    name: str
    shard: int
    box: Box
    cast: str | None  # the generator's dtype, if it is not the published one


class Question(msgspec.Struct):
    """Asks for the checksums of parts of one version."""

    held: Held
    parts: list[CheckedPart]


class Checksums(msgspec.Struct):
    """A member's answer to a `Question`."""

    values: list[int]  # of the first parts
    stopped: str | None = None  # why there are no more


_questions = msgspec.msgpack.Decoder(Question)


class Unreadable(Exception):
    """Why a member cannot give checksums of a version."""


@dataclass(frozen=True)
class Readable:
    """The memory that holds one version."""

    shard_buffer: Callable[[], ShardBuffer]
    check: Callable[[list[CheckedPart]], None]
    """Called after a read. It raises `Unreadable` unless what was read was that version."""
    mapped: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext
    """Keeps it mapped during a read, or raises `Unreadable`."""


async def answer_question(readable: Callable[[], dict[Held, Readable]], body: bytes) -> bytes:
    """Answer a `Question`."""
    question = await in_thread(lambda: msgpack.decode(_questions, body))
    answer, cancelled = Checksums([]), threading.Event()
    try:
        if (memory := readable().get(question.held)) is None:
            raise Unreadable(MOVED_ON)
        await in_thread(lambda: _read(memory, question.parts, answer.values, cancelled), cancelled.set)
    except Unreadable as why:
        answer.stopped = str(why)
    except (RuntimeError, TypeError, ValueError, LookupError) as error:
        answer.stopped = f"its weights cannot be read: {error}"
    return msgspec.msgpack.encode(answer)


def _read(memory: Readable, parts: list[CheckedPart], values: list[int], cancelled: threading.Event) -> None:
    shard_buffer = memory.shard_buffer()
    for start in range(0, len(parts), _CHECKED_TOGETHER):
        batch, taken = parts[start : start + _CHECKED_TOGETHER], []
        for part in batch:
            if cancelled.is_set():
                return
            with memory.mapped():
                view = shard_buffer.view(Piece(part.name, part.shard, part.box, 0))
                if not view.untyped_storage().nbytes():
                    raise Unreadable(f"the memory of {part.name!r} has been freed")
                dtype = DTYPES[shard_buffer.layout.entries[part.name].dtype]
                taken.append(checksum(view, dtype, DTYPES[part.cast] if part.cast else None))
        memory.check(batch)
        values += taken


def checksum(view: torch.Tensor, dtype: torch.dtype, cast_to: torch.dtype | None) -> int:
    """Of the elements in row-major order, as `dtype` and then as `cast_to`. It stages a few MiB at a time."""
    fault_point("checksum.reading", view)
    state, box = xxhash.xxh3_64(), whole(view.shape)
    for tile in tiles(box, PIECE_BYTES // max(dtype.itemsize, (cast_to or dtype).itemsize)):
        values = part = view[tile.slices(box)]
        if not (part.is_cpu and part.dtype == dtype and part.is_contiguous()) or is_lazy(part):
            values = torch.empty(tile.shape, dtype=dtype, device="cpu")
            fault_point("checksum.staging", values)
            Copies([(values, part)]).run()
        if cast_to:
            values = _one_nan(values.to(cast_to))
        state.update(host_view(values.data_ptr(), values.nbytes))
    return state.intdigest()


def _one_nan(values: torch.Tensor) -> torch.Tensor:
    """Which NaN a cast gives depends on the device, and even on the element's place in a vector."""
    values = torch.view_as_real(values) if values.is_complex() else values
    if not values.is_floating_point():
        return values
    nan = bits(torch.full((), torch.nan, dtype=values.dtype, device="cpu"))
    return torch.where(values.isnan(), nan, bits(values))
