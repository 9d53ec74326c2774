"""What vLLM loads by entry point in each of its processes. The rest is imported at a trainer's first call."""

import asyncio
import contextlib
import functools
import logging
from typing import Any

BACKEND = "rl_bridge"
METHOD = "rl_bridge"  # of every worker, for `collective_rpc`


class VllmAttachment:
    """What one of vLLM's workers gains. It follows sleep from the start, since vLLM's worker keeps no record."""

    def __init__(self, host: Any) -> None:
        self.host = host
        self.asleep: frozenset[str] = frozenset()
        self.discarded = False
        self._worker: Any = None
        setattr(host, METHOD, self._answer)
        if hasattr(host, "sleep"):
            host.sleep = functools.partial(self._sleep, host.sleep)
            host.wake_up = functools.partial(self._wake_up, host.wake_up)

    def _answer(self, command: str) -> Any:
        if self._worker is None:
            from .._engines import Worker
            from ._worker import VllmEngine

            self._worker = Worker(VllmEngine(self))
        return self._worker.answer(command)

    def _sleep(self, sleep: Any, level: int = 1, *args: Any, **kwargs: Any) -> Any:
        self.discarded |= level > 1
        if self._worker and level > 1:
            self._worker.discard()
        with self._worker.mapped if self._worker else contextlib.nullcontext():
            self.asleep = frozenset({"weights", "kv_cache"})
            return sleep(level, *args, **kwargs)

    def _wake_up(self, wake_up: Any, tags: list[str] | None = None, *args: Any, **kwargs: Any) -> Any:
        result = wake_up(tags, *args, **kwargs)
        self.asleep -= self.asleep if tags is None else set(tags)
        return result


def register() -> None:
    try:
        from vllm.distributed import weight_transfer
        from vllm.v1.engine.core_client import DPLBAsyncMPClient
        from vllm.v1.worker.worker_base import WorkerBase
    except ImportError as error:  # raising would stop a server that has no use for this plug-in
        logging.getLogger("rl_bridge").warning("rl-bridge cannot update this version of vLLM: %s", error)
        return
    if hasattr(WorkerBase, METHOD):
        return
    setattr(WorkerBase, METHOD, None)
    WorkerBase.__init__ = _attaching(WorkerBase.__init__)
    DPLBAsyncMPClient.collective_rpc_async = _from_all_engines(DPLBAsyncMPClient.collective_rpc_async)
    for factory, module, name in (
        ("WeightTransferEngineFactory", "_backend", "IdleTransferEngine"),
        ("WeightTransferTrainerFactory", "_trainer", "BridgeTrainerEngine"),
    ):
        with contextlib.suppress(AttributeError):  # older versions have no trainer side
            getattr(weight_transfer, factory).register_engine(BACKEND, f"{__package__}.{module}", name)


def _attaching(init: Any) -> Any:
    @functools.wraps(init)
    def attaching(self: Any, *args: Any, **kwargs: Any) -> None:
        init(self, *args, **kwargs)
        VllmAttachment(self)

    return attaching


def _from_all_engines(rpc: Any) -> Any:
    """vLLM calls every data-parallel engine, but passes on only the first one's answers."""

    @functools.wraps(rpc)
    async def gathering(
        self: Any, method: Any, timeout: Any = None, args: Any = (), kwargs: Any = None
    ) -> Any:
        if method != METHOD:
            return await rpc(self, method, timeout, args, kwargs)
        call = functools.partial(self._call_utility_async, "collective_rpc", method, timeout, args, kwargs)
        engines = await asyncio.gather(*(call(engine=engine) for engine in self.core_engines))
        return [answer for answers in engines for answer in answers]

    return gathering
