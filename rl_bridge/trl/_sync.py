"""One trainer rank's publisher and, on the first rank, the push to the server."""

import contextlib
import logging
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from accelerate import Accelerator
from accelerate.utils import broadcast_object_list

from .._job import launched
from ..blocking import Publisher
from ..vllm import PushFailed, Replicas

T = TypeVar("T")
log = logging.getLogger("rl_bridge")


class ServerSync:
    """`client` is TRL's `VLLMClient`, which only the first rank has. The job opens at the first sync."""

    def __init__(
        self, accelerator: Accelerator, client: Any, url: str | None, timeout: float, options: dict[str, Any]
    ) -> None:
        (server,) = broadcast_object_list([client and client.get_server_info()])
        dtype = getattr(torch, server["model_config"]["dtype"].removeprefix("torch."))
        self._options = {"dtype": dtype} | options
        self._seat = {"rank": accelerator.process_index, "world_size": accelerator.num_processes}
        self._client, self._url, self._timeout = client, url, timeout
        self._publisher: Publisher | None = None
        self._replicas: Replicas | None = None
        self._version = -1
        self._open = contextlib.ExitStack()
        weakref.finalize(self, self._open.close)  # `evaluate` opens it outside `train`

    def sync(self, model: torch.nn.Module, step: int) -> None:
        if self._publisher is None:
            place = self._open.enter_context(launched(self._url, host=True))
            self._publisher = self._open.enter_context(Publisher(**{**place, **self._seat, **self._options}))
            if self._client:
                self._replicas = self._open.enter_context(Replicas([self._client.base_url]))
        self._version = max(step, self._version + 1)
        update = self._publisher.publish(model, self._version, timeout=self._timeout)
        if self._replicas is None:
            return
        try:
            self._replicas.push(update, timeout=self._timeout)
        except PushFailed as failure:
            if failure.paused:  # it is up, so waiting would not help
                raise
            log.warning("waiting up to %g s for the vLLM server to come back", self._timeout)
            self._replicas.confirm(timeout=self._timeout)

    def on_current_weights(self, generate: Callable[..., T], *args: Any, **kwargs: Any) -> T:
        """TRL retries a request across a restart of the server, which would answer from its start-up weights."""
        if self._replicas is None:
            return generate(*args, **kwargs)
        before = self._replicas.confirm(timeout=self._timeout)
        while True:
            failure = None
            try:
                result = generate(*args, **kwargs)
            except Exception as error:  # TRL raises a bare Exception for a failed request
                failure = error
            after = self._replicas.confirm(timeout=self._timeout)
            if after == before and failure:
                raise failure
            if after == before:
                return result
            log.warning("the vLLM server restarted while it was generating, so these rollouts are made again")
            before = after

    def close(self) -> None:
        self._publisher = self._replicas = None
        self._open.close()
