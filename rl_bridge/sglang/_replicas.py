"""The trainer's calls to SGLang's servers. It does not import SGLang."""

import os
from collections.abc import Sequence
from typing import Any

from .._engines import LOOK, EngineRefusal, EngineServer, Fleet, HttpServer, Pause, PushFailed, WorkerStatus
from ._plugin import ACTION

__all__ = ["PushFailed", "Replicas"]


class Replicas(Fleet):
    """The SGLang servers that follow a publisher. `api_key` is their admin key, or else SGLANG_ADMIN_API_KEY."""

    def _server(self, server: Any, api_key: str | None, pause: Pause) -> EngineServer:
        if pause == "wait":
            raise ValueError('SGLang has no pause that waits for requests: use pause="keep" or "abort"')
        return _Served(server, api_key or os.environ.get("SGLANG_ADMIN_API_KEY"))


class _Served(HttpServer):
    _paused = False

    async def ping(self) -> None:
        await self.call("/model_info")

    async def ask(self, command: str) -> list[str]:
        try:
            state, *answers = (await self.call("/weights_checker", {"action": ACTION + command}))[
                "message"
            ].split(" | ")
        except EngineRefusal as error:
            remedy = (
                "start it with --admin-api-key, and give that as api_key= or in SGLANG_ADMIN_API_KEY"
                if error.status in (401, 403)
                else "is rl-bridge installed in its environment?"
            )
            raise EngineRefusal(f"{error}; {remedy}", error.status) from None
        self._paused = state == "paused"
        return list(answers)

    async def count_workers(self, answered: Sequence[WorkerStatus]) -> int:
        if answered[0].details["stages"] > 1:
            raise EngineRefusal("with pp_size above 1 only one stage answers, so a push cannot be confirmed")
        return int(answered[0].details["workers"])

    async def is_paused(self) -> bool:
        await self.ask(LOOK)
        return self._paused

    async def pause(self, mode: Pause) -> None:
        await self.call("/pause_generation", {"mode": "abort" if mode == "abort" else "retract"})

    async def label(self, version: int) -> None:
        await self.call("/update_weight_version", {"new_version": str(version), "abort_all_requests": False})

    async def resume(self, workers: Sequence[WorkerStatus]) -> None:
        await self.call("/continue_generation", {"torch_empty_cache": False})
