"""verl's stream of whole tensors, sent bucket by bucket as the versions of a job that lasts one update.

The calls block on purpose: Ray then starts no other call on a worker until an update has ended there.
"""

import collections
import contextlib
import logging
import secrets
from collections.abc import AsyncIterator, Iterable
from typing import Any

import ray
import torch
from verl.checkpoint_engine import CheckpointEngine, CheckpointEngineRegistry

from transport import PeerLost
from transport._link import sockets

from .._job import require_hooks
from ..blocking import Coordinator, Publisher, Subscriber, Update
from ._buckets import Bucket

log = logging.getLogger("rl_bridge")
_BASE = "verl.checkpoint_engine.base"
_HOOKS = {
    f"{_BASE}:CheckpointEngine.build_topology": ("actor_wg_world_size", "rollout_world_size", "metadata"),
    f"{_BASE}:CheckpointEngine.send_weights": ("weights",),
    f"{_BASE}:CheckpointEngine.receive_weights": (),
    f"{_BASE}:CheckpointEngine.init_process_group": (),
    f"{_BASE}:CheckpointEngine.prepare": (),
    f"{_BASE}:CheckpointEngine.finalize": (),
}


class BridgeCheckpointEngine(CheckpointEngine):  # type: ignore[misc]
    """One in each trainer rank and each rollout worker. The keywords come from `engine_kwargs.rl_bridge`."""

    def __init__(
        self,
        bucket_size: int,
        is_master: bool = False,
        *,
        backend: str = "auto",
        lease: float = 5.0,
        timeout: float = 600.0,
    ) -> None:
        require_hooks("verl", _HOOKS)
        self._nbytes, self._is_master = (
            bucket_size // 2,
            is_master,
        )  # half, since there are snapshots and staging
        self._options: dict[str, Any] = {"backend": backend, "lease": lease, "linger": 0}
        self._timeout = timeout
        self._open = contextlib.ExitStack()
        self._job: dict[str, Any] = {}
        self._workers = 0
        self._receiver: tuple[Subscriber, Bucket] | None = None

    def prepare(self) -> dict[str, Any]:
        self.finalize()  # verl does not call it after an update that failed
        if self._is_master:
            token, address = secrets.token_hex(32), sockets.join(ray.util.get_node_ip_address(), 0)
            self._job = {
                "url": self._open.enter_context(Coordinator(address, token=token)).url,
                "token": token,
            }
        return self._job

    @classmethod
    def build_topology(
        cls, actor_wg_world_size: int, rollout_world_size: int, metadata: list[dict[str, Any]]
    ) -> tuple[dict[str, list[Any]], dict[str, list[Any]]]:
        groups = [f"rollout-{worker}" for worker in range(rollout_world_size)]
        rollout: dict[str, list[Any]] = {"job": [metadata[0]] * rollout_world_size, "group": groups}
        return {"workers": [rollout_world_size] * actor_wg_world_size}, rollout

    def init_process_group(
        self, workers: int = 0, job: dict[str, Any] | None = None, group: str = ""
    ) -> None:
        self._workers = workers
        if job:
            bucket = self._bucket()
            subscriber = Subscriber(weights=bucket.tensors, group=group, **job, **self._options)
            self._receiver = self._open.enter_context(subscriber), bucket

    def finalize(self) -> None:
        self._receiver = None
        self._open.close()

    async def send_weights(
        self, weights: Iterable[tuple[str, torch.Tensor]], global_steps: int | None = None
    ) -> None:
        stream = iter(weights)
        try:
            if self._is_master:
                self._send(stream)
        finally:
            collections.deque(stream, maxlen=0)  # the stream gathers, so every rank must run it to its end

    async def receive_weights(
        self, global_steps: int | None = None
    ) -> AsyncIterator[tuple[str, torch.Tensor]]:
        assert self._receiver is not None
        (subscriber, bucket), number = self._receiver, 0
        try:
            while not bucket.last:
                if subscriber.sync(number, timeout=self._timeout) != number:
                    raise PeerLost(f"{subscriber.group} fell behind, and the trainer went on without it")
                for named in bucket.unpack():
                    yield named
                number += 1
        except Exception:
            self.finalize()  # or the trainer would wait for this worker
            raise

    def _send(self, stream: Iterable[tuple[str, torch.Tensor]]) -> None:
        bucket, sent = self._bucket(), None
        with Publisher(**self._job, **self._options, delta=False, apply_timeout=self._timeout) as publisher:
            with contextlib.suppress(TimeoutError):  # all have joined, so one that is missing has died
                publisher.wait_for(self._workers, timeout=self._options["lease"])
            for number, _ in enumerate(bucket.pack(stream)):
                _await_delivery(sent)  # a subscriber takes the newest version, and none may be skipped
                sent = publisher.publish(bucket.tensors, number)
            _await_delivery(sent)

    def _bucket(self) -> Bucket:
        return Bucket(self._nbytes, torch.device("cuda" if torch.cuda.is_available() else "cpu"))


def _await_delivery(update: Update | None) -> None:
    for group, reason in (update.wait(min_groups=0).dropped if update else {}).items():
        log.warning("%s did not get the weights: %s", group, reason)


CheckpointEngineRegistry.register("rl_bridge")(BridgeCheckpointEngine)
