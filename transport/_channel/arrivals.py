"""A call to `recv`, and a message on its way into memory."""

import contextlib
import time
from collections.abc import Mapping
from typing import Any

import torch

from .._runtime import Copies, Ready, as_tensor, empty, move, repeats_elements
from .._runtime.recorder import Event
from . import lane, protocol
from .forms import Bundle, Form

Tensors = dict[str, torch.Tensor]


class RecvRequest:
    """Made on the caller's thread."""

    __slots__ = ("addresses", "dense", "event", "into", "key", "on_host", "ready", "used")

    def __init__(self, into: Mapping[str, Any] | None) -> None:
        self.into: Tensors = {}
        self.key = self.addresses = None
        self.event: Event | None = None
        self.dense = self.on_host = True
        self.ready: Ready | None = None  # until the caller's queued kernels are done with the tensors
        self.used = False  # a message has gone straight into them
        if into:
            bundle = Bundle(into, _writable)
            self.into, self.key = bundle.tensors, bundle.key
            self.addresses, self.dense = bundle.addresses, bundle.addresses is not None
            self.on_host = self.dense or all(tensor.is_cpu for tensor in self.into.values())
            self.ready = None if self.on_host else Ready(self.into.values())

    def mismatch(self, form: Form) -> str | None:
        return None if self.key == form.key else form.mismatch(self.into)

    def takes(self, form: Form, *, inline: bool) -> bool:
        """Whether a message can go straight into these tensors."""
        return bool(self.into) and not self.ready and (self.dense or not inline) and not self.mismatch(form)


def _writable(name: str, value: Any) -> torch.Tensor:
    if not getattr(getattr(value, "flags", None), "writeable", True):
        raise ValueError(f"into[{name!r}] is read-only")
    tensor = as_tensor(name, value)
    if repeats_elements(tensor):
        raise ValueError(f"into[{name!r}] has elements that share memory (is it expanded?); pass a copy")
    return tensor


class Arrival:
    """A message, from its header until `recv` returns it."""

    def __init__(self, begin: protocol.Begin, form: Form) -> None:
        self.form, self.cost, self.started = form, form.cost(begin.meta), time.monotonic()
        self.inline, self.checksum = begin.inline, begin.checksum
        self.meta: Any = None
        self.request: RecvRequest | None = None  # whose memory the tensors are in
        self.tensors: Tensors = {}
        self.views: list[memoryview] = []  # of those, if the payload comes on the lane
        self.missing: list[memoryview] = []  # the part of those that is still to come

    def allocate(self, device: torch.device) -> None:
        form, request = self.form, self.request
        if request and request.key == form.key:
            self.tensors = request.into
            return
        into = request.into if request else {}
        # Which thread makes them must not show in the tensors.
        with torch.inference_mode(False) if torch.is_inference_mode_enabled() else contextlib.nullcontext():
            self.tensors = {
                name: into[name] if name in into else empty(shape, dtype, device)
                for name, dtype, shape in zip(*form.key, strict=True)
            }

    def expect_on_lane(self) -> None:
        known = self.request.addresses if self.request and self.tensors is self.request.into else None
        addresses = known or list(map(torch.Tensor.data_ptr, self.tensors.values()))
        self.views = lane.views_of(addresses, self.form.sizes)
        self.missing = self.views.copy()

    def copy_to(self, into: Tensors, dense: bool = False) -> Tensors:
        """The message's tensors, with those of `into` in place of its own."""
        pairs = [(target, self.tensors[name]) for name, target in into.items()]
        if dense and all(source.is_cpu for _, source in pairs):
            for target, source in pairs:
                move(target.data_ptr(), source.data_ptr(), source.nbytes)
        else:
            Copies(pairs).run()
        return self.tensors | into

    def detach(self, device: torch.device) -> None:
        """Move what has arrived out of a cancelled call's tensors."""
        if self.request:
            own = {name: empty(t.shape, t.dtype, device) for name, t in self.request.into.items()}
            self.tensors, self.request = self.copy_to(own), None
            if self.missing:
                filled = self.form.nbytes - sum(map(len, self.missing))
                self.expect_on_lane()
                lane.skip(self.missing, filled)
