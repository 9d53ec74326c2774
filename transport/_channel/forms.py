"""What a message's tensors are: their names, dtypes and shapes, which travel once however often they repeat."""

import math
from collections.abc import Callable, Mapping
from typing import Any, Self

import msgspec
import torch

from .._link import wire
from .._runtime import CPU, DTYPE_NAMES, DTYPES, Copies, ProtocolError, Ready, as_tensor, empty, move, msgpack
from . import protocol

Key = tuple[tuple[str, ...], tuple[torch.dtype, ...], tuple[tuple[int, ...], ...]]
_PLAIN = frozenset({torch.Tensor, torch.nn.Parameter})
_LARGE = 256 << 10  # forms that weigh more take turns in one slot, which bounds the memory of all the slots
_COMPLEX = frozenset(dtype for dtype in DTYPE_NAMES if dtype.is_complex)


class Bundle:
    """A caller's tensors, looked at once."""

    __slots__ = ("addresses", "key", "tensors")

    def __init__(self, tensors: Mapping[str, Any], check: Callable[[str, Any], torch.Tensor] = as_tensor):
        self.tensors: dict[str, torch.Tensor] = dict(tensors)
        self.addresses: list[int] | None = None
        """Set if each tensor is one range of host memory."""
        try:
            if _PLAIN.issuperset(map(type, self.tensors.values())) and self._look():
                return
        except RuntimeError:  # `check` says what is wrong with it
            pass
        self.tensors = {name: check(name, value) for name, value in tensors.items()}
        self._look()

    def _look(self) -> bool:
        """True if no tensor needs a closer look."""
        dtypes, shapes, addresses = [], [], []
        distinct: dict[torch.Size, torch.Size] = {}  # thousands of equal ones would set off the collector
        for t in self.tensors.values():
            dtypes.append(dtype := t.dtype)
            shapes.append(distinct.setdefault(shape := t.shape, shape))
            if t.is_cpu and t.is_contiguous() and not (t.is_neg() or (dtype in _COMPLEX and t.is_conj())):
                addresses.append(t.data_ptr())
        self.key: Key = tuple(self.tensors), tuple(dtypes), tuple(shapes)
        self.addresses = addresses if len(addresses) == len(shapes) else None
        return self.addresses is not None and all(addresses)

    def host_copy(self) -> dict[str, torch.Tensor]:
        """Contiguous, and exact to the bit. It waits for the work that this thread has queued on a GPU."""
        names, dtypes, shapes = self.key
        copies = [empty(shape, dtype, CPU) for dtype, shape in zip(dtypes, shapes, strict=True)]
        if self.addresses is None:
            Ready(self.tensors.values()).wait()
            Copies(zip(copies, self.tensors.values(), strict=True)).run()
        else:
            for copy, address in zip(copies, self.addresses, strict=True):
                move(copy.data_ptr(), address, copy.nbytes)
        return dict(zip(names, copies, strict=True))


class Form:
    """The names, dtypes and shapes of one message, and the sizes that follow from them."""

    def __init__(self, key: Key, encoded: bytes) -> None:
        self.key, self.encoded = key, encoded
        self.names, self.dtypes, self.shapes = key
        self.sizes = [math.prod(s) * d.itemsize for d, s in zip(self.dtypes, self.shapes, strict=True)]
        self.nbytes = sum(self.sizes)
        self.weight = sum(map(len, self.names)) + 256 * len(self.names)
        self.slot = 0

    @classmethod
    def of(cls, bundle: Bundle) -> Self:
        names, dtypes, shapes = bundle.key
        if len(names) > protocol.MAX_TENSORS:
            raise ValueError(
                f"{len(names)} tensors are past the limit of {protocol.MAX_TENSORS} in one message"
            )
        for name, dtype, shape, value in zip(names, dtypes, shapes, bundle.tensors.values(), strict=True):
            if type(name) is not str or dtype not in DTYPE_NAMES:
                as_tensor(name, value)
            if len(shape) > protocol.MAX_DIMS:
                raise ValueError(f"{name!r} has {len(shape)} dimensions; the limit is {protocol.MAX_DIMS}")
        specs = list(zip(names, map(DTYPE_NAMES.get, dtypes), map(tuple, shapes), strict=True))
        return cls(bundle.key, msgspec.msgpack.encode(specs))

    @classmethod
    def decode(cls, encoded: bytes) -> Self:
        """A peer's, checked before anything is allocated for it."""
        specs = msgpack.from_peer(protocol.specs, encoded)
        names, dtypes, shapes = zip(*specs, strict=True) if specs else ((), (), ())
        if len(set(names)) != len(names):
            raise ProtocolError("it sent two tensors of one name")
        try:
            return cls((names, tuple([DTYPES[dtype] for dtype in dtypes]), shapes), b"")
        except KeyError as error:
            raise ProtocolError(f"it sent the dtype {error}, which this version of torch lacks") from None

    def check_frame(self, meta: bytes) -> None:
        if (size := len(self.encoded) + len(meta) + 32) > wire.MAX_FRAME:
            raise ValueError(
                f"names, shapes and metadata take {size} bytes, past the limit of {wire.MAX_FRAME}"
            )

    def cost(self, meta: bytes) -> int:
        return max(protocol.LEAST_COST, self.nbytes + self.weight + len(meta))

    def mismatch(self, into: Mapping[str, torch.Tensor]) -> str | None:
        """Why these tensors cannot take their part of the message, if so."""
        found = 0
        for name, dtype, shape in zip(*self.key, strict=True):
            if (target := into.get(name)) is not None:
                found += 1
                if target.shape != shape or target.dtype != dtype:
                    return (
                        f"into[{name!r}] has dtype {_name(target.dtype)} and shape {tuple(target.shape)}, "
                        f"but the message has dtype {_name(dtype)} and shape {shape}"
                    )
        if found < len(into):
            stray = min(into.keys() - self.names, key=str)
            return f"into names {stray!r}, but the message has {list(self.names[:10])}"
        return None


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


class Forms:
    """The forms that both ends remember, in slots that the sender chooses."""

    def __init__(self) -> None:
        self._slots: dict[int, Form] = {}
        self._by_key: dict[Key, Form] = {}
        self._turn = 0

    def find(self, bundle: Bundle) -> Form:
        return self._by_key.get(bundle.key) or Form.of(bundle)

    def announce(self, form: Form) -> tuple[int, bytes]:
        """The slot and the specs for a `Begin` that is sure to be sent."""
        if self._slots.get(form.slot) is form:
            return form.slot, b""
        self._turn = self._turn % (protocol.SLOTS - 1) + 1
        form.slot = 0 if form.weight > _LARGE else self._turn
        if old := self._slots.get(form.slot):
            self._by_key.pop(old.key, None)
        self._slots[form.slot] = self._by_key[form.key] = form
        return form.slot, form.encoded

    def learn(self, begin: protocol.Begin) -> Form:
        if begin.specs:
            form = Form.decode(begin.specs)
            if begin.slot and form.weight > _LARGE:
                raise ProtocolError("it sent more names and shapes than that slot holds")
            self._slots[begin.slot] = form
        elif begin.slot not in self._slots:
            raise ProtocolError("it referred to names and shapes that it had not sent")
        return self._slots[begin.slot]
