"""The trainer's calls to vLLM: to `vllm serve` over HTTP, or to an `LLM`. It does not import vLLM."""

import sys
from collections.abc import Sequence
from typing import Any

import anyio.to_thread

from resilience._membership import new_id
from transport._runtime import NobodyListens

from .._engines import EngineRefusal, EngineServer, Fleet, HttpServer, Pause, PushFailed, WorkerStatus
from ._plugin import METHOD

__all__ = ["PushFailed", "Replicas"]


class Replicas(Fleet):
    """The vLLM instances that follow a publisher: URLs of servers, `LLM` objects, or Ray actors that are `LLM`s."""

    def _server(self, server: Any, api_key: str | None, pause: Pause) -> EngineServer:
        return _Offline(server) if hasattr(server, "collective_rpc") else _Served(server, api_key)


class _Served(HttpServer):
    async def ping(self) -> None:
        await self.call("/version")

    async def ask(self, command: str) -> list[str]:
        try:
            return list(
                (await self.call("/collective_rpc", {"method": METHOD, "args": [command]}))["results"]
            )
        except EngineRefusal as error:
            remedy = "start it with VLLM_SERVER_DEV_MODE=1, and with rl-bridge installed in its environment"
            raise EngineRefusal(f"{error}; {remedy}", error.status) from None

    async def count_workers(self, answered: Sequence[WorkerStatus]) -> int:
        if answered[0].details["partial"]:
            return len(answered)
        return int((await self.call("/get_world_size"))["world_size"])

    async def is_paused(self) -> bool:
        return bool((await self.call("/is_paused"))["is_paused"])

    async def pause(self, mode: Pause) -> None:
        await self.call(f"/pause?mode={mode}&clear_cache=true", {})

    async def label(self, version: int) -> None:
        try:
            await self.call("/update_weight_version", {"new_version": str(version)})
        except EngineRefusal as error:
            if error.status != 404:  # older versions keep no label
                raise

    async def resume(self, workers: Sequence[WorkerStatus]) -> None:
        # A sleeping server has no KV cache to run on, and waking resumes it.
        if not any(worker.asleep for worker in workers):
            await self.call("/resume", {})


class _Offline(EngineServer):
    """It decodes only inside `generate`, so it needs no pause."""

    pausable = False

    def __init__(self, llm: Any) -> None:
        self._llm, self.name = llm, f"vllm-{new_id()[:8]}"
        self._remote = hasattr(llm.collective_rpc, "remote")

    async def ping(self) -> None:
        if self._remote and self._dead:
            raise NobodyListens("its actor has died")

    async def ask(self, command: str) -> list[str]:
        return list(await self._call("collective_rpc", METHOD, args=(command,)))

    async def count_workers(self, answered: Sequence[WorkerStatus]) -> int:
        return len(answered)

    async def is_paused(self) -> bool:
        return True

    async def pause(self, mode: Pause) -> None:
        if await self._call("reset_prefix_cache", reset_running_requests=True) is False:
            raise EngineRefusal("its prefix cache could not be reset")

    async def label(self, version: int) -> None:
        pass

    async def resume(self, workers: Sequence[WorkerStatus]) -> None:
        pass

    _dead = False

    async def _call(self, method: str, *args: Any, **kwargs: Any) -> Any:
        function = getattr(self._llm, method)
        if not self._remote:  # Not abandoned on a timeout, since an `LLM` serves one thread at a time.
            return await anyio.to_thread.run_sync(lambda: function(*args, **kwargs))
        try:
            self._dead = False
            return await function.remote(*args, **kwargs)
        except sys.modules["ray"].exceptions.RayActorError as error:
            self._dead = True
            raise NobodyListens(f"its actor has died: {error}") from None
