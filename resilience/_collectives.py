"""A process group that can be formed again and again, and aborted from another thread."""

import atexit
import contextlib
import functools
import logging
import os
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from datetime import timedelta
from typing import Any, Literal, TypeVar

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d
from torch._C._distributed_c10d import Store

from transport._runtime import descriptors, fault_point

from ._layout import check_rank

T = TypeVar("T")
log = logging.getLogger("resilience")
_TICK = timedelta(milliseconds=20)  # How soon a waiting rank notices `abort`.
_SMALL = 256 << 10  # Bytes that a rank would rather send at once than wait for the many hops of Gloo's ring.
# All ranks have called in by then. Gloo waits five times as long for one that dies, and cannot be stopped.
_GLOO_CONNECT = timedelta(seconds=20)
_RECONFIGURE: Any = getattr(c10d, "ReconfigureOptions", None)  # None before torch 2.14
_ERROR_HANDLING = "TORCH_NCCL_ASYNC_ERROR_HANDLING"


class CollectiveError(RuntimeError):
    """The group was aborted or lost a rank. It stays unusable: form a new one."""


class Pending:
    """A collective under way. On NCCL, waiting for it only holds up the current stream."""

    def __init__(
        self, group: "Collectives", work: Any, staged: Callable[[], torch.Tensor], result: torch.Tensor
    ) -> None:
        self._group, self._work, self._staged, self._result = group, work, staged, result

    def would_block(self) -> bool:
        return not self._group._nccl and self._work is not None and not self._work.is_completed()

    def wait(self) -> torch.Tensor:
        def finish(_: object) -> None:
            # Gloo's own abort does nothing, so wait in slices. A slice that runs out leaves the work running.
            while self.would_block():
                self._group.check()
                with contextlib.suppress(RuntimeError):
                    self._work.wait(_TICK)
            self._work.wait()

        try:
            if self._work is not None:
                self._group._use(finish)
        finally:
            self._work = None  # It keeps the group's sockets open.
        return self._result if (staged := self._staged()) is self._result else self._result.copy_(staged)


class Collectives:
    """One rank's end of a process group on `store`, apart from torch's default group.

    It connects in the background, and the first collective waits for that. It uses NCCL where every rank has
    a GPU of its own, and otherwise Gloo, bound to `host`. Each group needs a store, or a prefix, of its own.
    """

    def __init__(
        self,
        store: Store,
        rank: int,
        world_size: int,
        device: torch.device | str = "cpu",
        *,
        host: str = "127.0.0.1",
        timeout: float = 120,
    ) -> None:
        check_rank(rank, world_size)
        self.rank, self.world_size, self.device = rank, world_size, torch.device(device)
        if self.device.type == "cuda" and self.device.index is None:
            self.device = torch.device("cuda", torch.cuda.current_device())
        self._ended = threading.Event()
        self._reason = ""
        self._backend: Any = None
        self._nccl = False
        self._formed: Future[None] = Future()
        self._in_use = threading.RLock()
        self._timeout = timedelta(seconds=timeout)
        self._owner = threading.Thread(
            target=self._own, args=(store, host), name="rl-bridge-group", daemon=True
        )
        if world_size > 1:
            atexit.register(self.close)  # A thread that leaves torch during shutdown crashes the process.
            descriptors.parents_only(self)
            self._owner.start()

    def __enter__(self) -> "Collectives":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Abort, then wait up to a second for the sockets and threads to be freed."""
        self.abort()
        if self._owner.is_alive():
            self._owner.join(1)

    def abort(self, reason: str = "it was aborted") -> None:
        """End the group and free it, from any thread, at once. Collectives raise `CollectiveError`."""
        self._reason = self._reason or reason
        self._ended.set()

    def check(self) -> None:
        """Raise if the group has ended. On CUDA, call it after reading a result: NCCL ends silently."""
        if self._nccl:
            with self._in_use:
                if self._backend is not None and (error := self._backend.get_error().name) != "SUCCESS":
                    self.abort(f"NCCL reports {error}")
        if self._ended.is_set():
            raise self._error()

    def all_reduce(self, tensor: torch.Tensor, op: Literal["sum", "max"] = "sum") -> torch.Tensor:
        """The sum, or the maximum, over all ranks. `tensor` may be overwritten."""
        return self._start_all_reduce(tensor.contiguous(), op).wait()

    def _start_all_reduce(self, tensor: torch.Tensor, op: Literal["sum", "max"] = "sum") -> Pending:
        if op not in ("sum", "max"):
            raise ValueError(f'op must be "sum" or "max", not {op!r}')
        if self.world_size == 1:
            self.check()
            return Pending(self, None, lambda: tensor, tensor)

        def start(backend: Any) -> Pending:
            if not self._nccl and 0 < tensor.nbytes * self.world_size <= _SMALL:
                copies = torch.stack([tensor.cpu()] * self.world_size)
                parts, combine = torch.empty_like(copies), torch.add if op == "sum" else torch.maximum
                work = backend.alltoall_base(parts, copies, [], [], c10d.AllToAllOptions())
                # One by one, so that every rank gets the same bits.
                return Pending(self, work, lambda: functools.reduce(combine, parts.unbind()), tensor)
            options: Any = c10d.AllreduceOptions()
            options.reduceOp = dist.ReduceOp.SUM if op == "sum" else dist.ReduceOp.MAX
            staged = tensor if self._nccl else tensor.cpu()
            return Pending(self, backend.allreduce([staged], options), lambda: staged, tensor)

        return self._use(start)

    def _start_all_to_all(
        self, into: torch.Tensor, out_of: torch.Tensor, receives: Sequence[int], sends: Sequence[int]
    ) -> Pending:
        """The counts are of elements, for each rank in turn."""

        def start(backend: Any) -> Pending:
            staged, source = (into, out_of) if self._nccl else (into.cpu(), out_of.cpu())
            work = backend.alltoall_base(staged, source, list(receives), list(sends), c10d.AllToAllOptions())
            return Pending(self, work, lambda: staged, into)

        return self._use(start)

    def _use(self, call: Callable[[Any], T]) -> T:
        self.check()
        with self._in_use:
            try:
                while not self._formed.done():
                    self.check()
                    wait([self._formed], _TICK.total_seconds())
                self._formed.result()
                self.check()
                return call(self._backend)
            except Exception as error:
                # Closing our sockets frees the ranks that wait for us.
                self.abort(f"a collective failed ({error})")
        # Raised out here, so that no traceback keeps the backend and its sockets alive.
        raise self._error()

    def _error(self) -> CollectiveError:
        return CollectiveError(
            f"rank {self.rank} of {self.world_size} cannot use its process group: {self._reason}. "
            "Form a new one."
        )

    def _own(self, store: Store, host: str) -> None:
        """Forming and freeing can both block on a lost peer, so they have a thread to themselves."""
        try:
            self._backend = self._form(store, host)
        except Exception as error:
            self._formed.set_exception(RuntimeError(str(error)))  # without the frames that hold the backend
        else:
            self._formed.set_result(None)
            self._ended.wait()
            self._backend.abort()
            with self._in_use:  # Take the last reference, so that the caller's thread never frees it.
                backend, self._backend = self._backend, None
            del backend
        atexit.unregister(self.close)

    def _form(self, store: Store, host: str) -> Any:
        gpu = str(torch.cuda.get_device_properties(self.device).uuid) if self.device.type == "cuda" else ""
        gpus = self._gather(store, "gpu", f"gpu:{gpu}")
        fault_point("collectives.gathered", gpus)
        nccl = len(set(gpus) - {"gpu:"}) == self.world_size and dist.is_nccl_available()
        patience = self._timeout if nccl else min(self._timeout, _GLOO_CONNECT)
        backend = self._make_nccl(store) if nccl else self._make_gloo(store, host, patience)
        if _RECONFIGURE and backend.supports_reconfigure:
            # Each group has a backend of its own: a `reconfigure` that waits for a dead peer cannot be stopped.
            options = _RECONFIGURE()
            options.handles = self._gather(store, "handle", backend.get_reconfigure_handle())
            options.uuid, options.timeout = 1, patience
            backend.reconfigure(options).wait()
        if not nccl:
            backend.set_timeout(self._timeout)
        self._nccl = nccl
        return backend

    def _gather(self, store: Store, topic: str, value: str) -> list[str]:
        keys = [f"{topic}/{rank}" for rank in range(self.world_size)]
        store.set(keys[self.rank], value)
        # Polled, because a blocking read could outlast an abort and holds up other users of the store.
        deadline, pause = time.monotonic() + self._timeout.total_seconds(), 0.001
        while not store.check(keys):
            self._ended.wait(pause := min(2 * pause, _TICK.total_seconds()))
            self.check()
            if time.monotonic() > deadline:
                late = [rank for rank, key in enumerate(keys) if not store.check([key])]
                raise TimeoutError(f"ranks {late} did not join within {self._timeout.total_seconds():g} s")
        return [store.get(key).decode() for key in keys]

    def _make_gloo(self, store: Store, host: str, timeout: timedelta) -> Any:
        gloo: Any = dist.ProcessGroupGloo
        options = gloo._Options()
        options._devices = [gloo.create_device(hostname=host)]
        options._timeout, options._threads = timeout, 1
        if _RECONFIGURE:
            options.enable_reconfigure = True
        return gloo(store, self.rank, self.world_size, options)

    def _make_nccl(self, store: Store) -> Any:
        torch.cuda.set_device(self.device)
        if _RECONFIGURE and (rewritten := getattr(c10d, "ProcessGroupNCCL2", None)):
            options = rewritten.Options()
            # Its watchdog then revokes a failed communicator, and leaves the process alive.
            options._timeout, options.enable_reconfigure = self._timeout, True
            if (backend := rewritten(store, self.rank, self.world_size, options)).supports_reconfigure:
                return backend
        if os.environ.get(_ERROR_HANDLING) not in ("0", "2"):
            log.warning("set %s=2, or torch may end this process when a peer dies", _ERROR_HANDLING)
        options = dist.ProcessGroupNCCL.Options()
        options._timeout = self._timeout
        options.config.blocking = 0  # Or a stuck connect could not be aborted.
        return dist.ProcessGroupNCCL(store, self.rank, self.world_size, options)
