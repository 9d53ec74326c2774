"""Where the sync is hooked into a TRL trainer, which has no public hook for it."""

import functools
import pkgutil
from typing import Any, TypeVar
from unittest import mock

from .._job import require_hooks
from ._sync import ServerSync

T = TypeVar("T", bound=type)
_CLIENT = "trl.generation.vllm_client:VLLMClient"
_HOOKS = {
    "trl.generation.vllm_generation:VLLMGeneration.sync_weights": (),
    f"{_CLIENT}.init_communicator": (),
    f"{_CLIENT}.get_server_info": (),
    f"{_CLIENT}.generate": (),
}


def synced(trainer_class: T, *, url: str | None = None, timeout: float = 600.0, **publisher: Any) -> T:
    """A subclass of `GRPOTrainer`, `RLOOTrainer` or a subclass of yours, that syncs through rl-bridge.

    `url` is as for `launched`, and the other keywords go to each rank's `Publisher`.
    """
    require_hooks("trl", _HOOKS)

    class Synced(trainer_class):  # type: ignore[misc, valid-type]
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            # TRL would form its NCCL group with the server here.
            with mock.patch.object(pkgutil.resolve_name(_CLIENT), "init_communicator"):
                super().__init__(*args, **kwargs)
            generation = getattr(self, "vllm_generation", None)
            if generation is None or generation.mode != "server":
                raise ValueError(
                    'rl_bridge.trl needs a trainer that uses a vLLM server: set use_vllm=True and vllm_mode="server"'
                )
            client = generation.vllm_client if self.accelerator.is_main_process else None
            self._bridge = ServerSync(self.accelerator, client, url, timeout, publisher)
            generation.sync_weights = lambda: self._bridge.sync(self.model_wrapped, self.state.global_step)
            if client:
                client.generate = functools.partial(self._bridge.on_current_weights, client.generate)

        def train(self, *args: Any, **kwargs: Any) -> Any:
            # A resumed checkpoint may have the number of the step that was synced last.
            self._last_loaded_step = -1
            try:
                return super().train(*args, **kwargs)
            finally:
                self._bridge.close()
                self._last_loaded_step = -1

    Synced.__name__ = Synced.__qualname__ = trainer_class.__name__  # TRL writes it into the model card
    return Synced  # type: ignore[return-value]
