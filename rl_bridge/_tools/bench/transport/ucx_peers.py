"""Peers that run on UCX. Both ends poll without sleeping, which is each one's fastest way."""

import contextlib
import dataclasses
import importlib
import inspect
import os
from collections.abc import AsyncIterator
from typing import Any

import numpy as np

from transport import BackendUnavailable
from transport.backends._nixl import library as nixl_library
from transport.backends._ucx import library
from transport.backends._ucx.listener import UcxListener

from .end import End, Move, Prepare, Tensors


def _load(module: str, remedy: str) -> Any:
    try:
        return importlib.import_module(module)
    except (ImportError, OSError) as error:
        raise BackendUnavailable(f"{error}: {remedy}") from None


@contextlib.asynccontextmanager
async def ucxx(end: End) -> AsyncIterator[Prepare]:
    """Tagged messages on ucxx's low-level API, with the settings and error handling of the `ucx` backend."""
    ucx = library.load()
    array = importlib.import_module("ucxx._lib.arr").Array
    options = library.options(library.user_settings(), {}, "127.0.0.1")
    worker = ucx.UCXWorker(ucx.UCXContext(options, (ucx.Feature.TAG, ucx.Feature.STREAM, ucx.Feature.WAKEUP)))
    tag = ucx.UCXXTag(1)

    def finish(*requests: Any) -> None:
        for request in requests:
            while not request.completed:
                worker.progress()
            request.check_error()

    secret = os.urandom(16)
    if end.sending:
        port, _, secret = end.swap().partition(b" ")
        endpoint = worker.create_endpoint_from_hostname("127.0.0.1", int(port), True)
        finish(endpoint.stream_send(array(secret)))
    else:
        # ucxx's own listener has no address.
        with contextlib.closing(UcxListener(worker, "127.0.0.1", secret)) as listener:
            end.swap(b"%d %b" % (listener.port, secret))
            while not (endpoint := listener.admitted()):
                worker.progress()
    post = endpoint.tag_send if end.sending else worker.tag_recv

    def prepare(tensors: Tensors) -> Move:
        arrays = [array(tensor if tensor.is_cuda else tensor.numpy()) for tensor in tensors]

        async def move() -> None:
            finish(*[post(memory, tag) for memory in arrays])

        return move

    yield prepare


def _tune_nixl() -> None:
    """Shared memory where it can be had, and large segments where not. The user's settings win."""
    settings = {"UCX_MM_ERROR_HANDLING": "y", "UCX_TCP_TX_SEG_SIZE": "1M", "UCX_TCP_RX_SEG_SIZE": "1M"}
    for name, value in (settings | {"UCX_NET_DEVICES": "lo", "NIXL_LOG_LEVEL": "ERROR"}).items():
        os.environ.setdefault(name, value)


_NIXL_OPTIONS = {"ucx_error_handling_mode": "none"}  # Faster, and blind to a dead peer.
_NIXL_REMEDY = "pip install --no-deps nixl nixl-cu13  # or nixl-cu12, as your torch is"


@contextlib.asynccontextmanager
async def nixl(end: End) -> AsyncIterator[Prepare]:
    """A one-sided READ of registered memory, with its descriptors and its request made once."""
    _tune_nixl()
    api = _load(nixl_library.package().name, _NIXL_REMEDY)
    config = api.nixl_agent_config(enable_prog_thread=False, backends=[])
    agent = api.nixl_agent("sender" if end.sending else "receiver", config)
    agent.create_backend("UCX", dict(_NIXL_OPTIONS))
    agent.register_memory(end.memory)
    peer = agent.add_remote_agent(end.swap(agent.get_agent_metadata()))
    base, index = map(int, end.swap(b"%d %d" % (end.memory.data_ptr(), end.device.index or 0)).split())
    kind = "VRAM" if end.memory.is_cuda else "DRAM"
    end.leads = not end.sending
    unclaimed = 0

    async def serve() -> None:
        nonlocal unclaimed
        while not unclaimed:
            unclaimed = sum(map(len, agent.get_new_notifs().values()))
        unclaimed -= 1

    def prepare(tensors: Tensors) -> Move:
        if end.sending:
            return serve
        remote = np.array([(base + t.storage_offset(), len(t), index) for t in tensors], np.uint64)
        handle = agent.initialize_xfer(
            "READ", agent.get_xfer_descs(tensors), agent.get_xfer_descs(remote, kind), peer, b"read"
        )

        async def move() -> None:
            state = agent.transfer(handle, b"read")
            while state == "PROC":
                state = agent.check_xfer_state(handle)
            if state != "DONE":
                raise RuntimeError(f"a NIXL transfer ended in the state {state}")

        return move

    yield prepare


@contextlib.asynccontextmanager
async def torch_transport(end: End) -> AsyncIterator[Prepare]:
    """One-sided reads over NIXL. They are polled here, since its own wait sleeps for a millisecond."""
    _tune_nixl()
    api = _load("torch.distributed._transport.nixl", "it comes with torch 2.15")
    _load("nixl", _NIXL_REMEDY)
    # The reader polls, so it needs no progress thread. From torch 2.16 it has one all the same.
    optional = "enable_prog_thread" in inspect.signature(api.NIXLTransport).parameters
    thread = {"enable_prog_thread": end.sending} if optional else {}
    link = api.NIXLTransport(end.device, backend_options=_NIXL_OPTIONS, **thread)
    memory = link.register_memory(end.memory)
    link.connect(end.swap(link.bind()))
    ours = memory.to_remote_buffer()
    theirs = type(ours).deserialize(end.swap(ours.serialize()))
    end.leads = not end.sending

    def prepare(tensors: Tensors) -> Move:
        pairs = [
            (
                memory.to_mutable_view(t.storage_offset(), len(t)),
                dataclasses.replace(theirs, address=theirs.address + t.storage_offset(), length=len(t)),
            )
            for t in ([] if end.sending else tensors)  # NIXL's progress thread serves the sender's part.
        ]

        async def move() -> None:
            for local, remote in pairs:
                work = link.read(local, remote, async_op=True)
                while not work.is_completed():
                    pass
                work.wait()

        return move

    yield prepare
