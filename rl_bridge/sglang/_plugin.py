"""What SGLang loads by entry point in each of its processes. The rest is imported at a trainer's first call.

Commands travel as an action of `/weights_checker`. It is the one route that reaches every scheduler while it
decodes and brings back text: `/plugin_weight_update` waits for requests in flight, and refuses data parallelism.
"""

import contextlib
import functools
from typing import Any

ACTION = "rl_bridge "
_UPDATER = "sglang.srt.managers.scheduler_components.weight_updater.SchedulerWeightUpdaterManager"
_FRONT = "sglang.srt.managers.tokenizer_control_mixin.TokenizerControlMixin"


class SglangAttachment:
    """What a scheduler process gains."""

    def __init__(self) -> None:
        self.discarded = False
        self._worker: Any = None

    def check_weights(self, original: Any, updater: Any, request: Any) -> Any:
        if not request.action.startswith(ACTION):
            return original(updater, request)
        from .._engines import Worker
        from ._worker import SglangEngine, reply

        self._worker = self._worker or Worker(SglangEngine(self, updater))
        return reply(self._worker.answer(request.action.removeprefix(ACTION)))

    def release(self, original: Any, updater: Any, request: Any) -> Any:
        if request.tags and "weights" not in request.tags:
            return original(updater, request)
        with self._worker.mapped if self._worker else contextlib.nullcontext():
            result = original(updater, request)
        if "weights" in updater.offload_tags and not _backed_up():  # it refuses while requests run
            self.discarded = True
            if self._worker:
                self._worker.discard()
        return result


def _backed_up() -> bool:
    from sglang.srt.runtime_context import get_exec

    return bool(get_exec().features.enable_weights_cpu_backup)


async def _with_pause_state(original: Any, front: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
    """No route says whether a server is paused, and in one mode only its front end knows."""
    success, message, *rest = await original(front, request, *args, **kwargs)
    if success and request.action.startswith(ACTION):
        message = f"{'paused' if front.is_pause else 'running'} | {message}"
    return success, message, *rest


@functools.cache
def register() -> None:
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    attachment = SglangAttachment()
    HookRegistry.register(f"{_UPDATER}.check_weights", attachment.check_weights, HookType.AROUND)
    HookRegistry.register(f"{_UPDATER}.release_memory_occupation", attachment.release, HookType.AROUND)
    HookRegistry.register(f"{_FRONT}.check_weights", _with_pause_state, HookType.AROUND)
