"""The plug-in's part in each of an engine's workers."""

import contextlib
import logging
import threading
from collections.abc import Iterator

import msgspec
import torch

from resilience import LayoutError, RunFinished
from resilience._layout import Shard
from resilience._membership import Stamp, new_id

from .._member import Unreadable
from ..blocking import Staged, Subscriber
from .destinations import Destinations
from .engine import Engine
from .messages import Apply, Command, Fetch, Hold, Join, WorkerStatus
from .planning import plan

log = logging.getLogger("rl_bridge")
_JOIN_SECONDS = 10.0  # decoding waits meanwhile


class Worker:
    """Carries out the trainer's commands with a subscriber. All the workers of a server are one group.

    A failure goes into the answer and is never raised: an engine expects all its workers to answer alike.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine, self._id = engine, new_id()
        self.mapped = threading.Lock()
        """Hold it while the engine unmaps the weights."""
        self._joined: Join | None = None
        self._destinations: Destinations | None = None
        self._planned: object = None  # what the destinations were made for
        self._subscriber: Subscriber | None = None
        self._staged: Staged | None = None
        self._applied: Stamp | None = None
        self._error: str | None = None
        self._held, self._writes = False, 0

    def answer(self, text: str) -> str:
        try:
            with torch.no_grad():
                match msgspec.json.decode(text, type=Command):
                    case Join() | Fetch() | Apply() if "weights" in self._engine.asleep():
                        raise RuntimeError("its weights are asleep")  # even a poll reads a sample of them
                    case Join() as join:
                        self._join(join)
                    case Fetch(stamp):
                        self._fetch(stamp)
                    case Hold(held):
                        self._held = held
                    case Apply():
                        self._apply()
        except Exception as error:
            log.exception("the weight sync has failed")
            self._error = f"{type(error).__name__}: {error}"
        return msgspec.json.encode(self._status()).decode()

    def discard(self) -> None:
        """The weights are lost. It leaves the job, which tells the trainer, and frees its staging."""
        self._applied = None
        self._leave()

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        """For `verify`, on another thread. It never waits, since `discard` waits for it."""
        if not self.mapped.acquire(blocking=False):
            raise Unreadable("its weights are busy")
        try:
            if "weights" in self._engine.asleep():
                raise Unreadable("its weights are asleep")
            if self._applied is None:
                raise Unreadable("it is in the middle of a push, or its last one failed")
            yield
        finally:
            self.mapped.release()

    def shards(self) -> dict[str, list[Shard]]:
        with self.reading():
            return self._destinations.readable() if self._destinations else {}

    def _status(self) -> WorkerStatus:
        subscriber = self._subscriber
        return WorkerStatus(
            id=self._id,
            joined=self._joined.digest if self._joined else None,
            member=subscriber._inner._front.core.membership.me.id if subscriber else None,
            staged=_stamp(self._staged) if self._staged else None,
            applied=self._applied,
            writes=self._writes,
            held=self._held,
            asleep=self._engine.asleep(),
            error=self._error,
            bytes_fetched=subscriber.statistics().bytes_fetched if subscriber else 0,
            details=self._engine.details(),
        )

    def _join(self, join: Join) -> None:
        self._leave()
        self._applied = self._error = None
        if self._destinations is None or self._planned != (join.tensors, join.keep):
            self._destinations, self._planned = None, (join.tensors, join.keep)
            self._destinations = Destinations(plan(self._engine.models(), join.tensors, join.keep))
        destinations = self._destinations
        subscriber = Subscriber(
            join.url,
            destinations.shards,
            group=join.group,
            rank=join.workers.index(self._id),
            world_size=len(join.workers),
            on_apply=lambda _: destinations.finish(),  # so the job hears of a version once it can be run
            serve=False,  # the engine repacks the weights after loading, and unmaps them when it sleeps
            linger=0,
            join_timeout=_JOIN_SECONDS,
            **join.options,
        )
        self._subscriber = subscriber.__enter__()
        subscriber._inner._front.core.keeper = self
        self._joined = join

    def _leave(self) -> None:
        subscriber = self._subscriber
        if self._staged:
            self._staged.discard()
        self._joined = self._subscriber = self._staged = None
        if subscriber:
            subscriber.__exit__(None, None, None)

    def _fetch(self, stamp: Stamp) -> None:
        """It does not wait, so decoding goes on. The nth poll has the same answer on every worker."""
        if self._subscriber is None or self._destinations is None:
            raise RuntimeError("it has left the job")
        for made in self._destinations.plans:
            if lost := next(filter(self._engine.lost, (made.prefix + name for name in made.kept)), None):
                raise LayoutError(
                    f"keep= leaves out {lost!r}, but the server has no value for it; publish it"
                )
        if self._staged and _stamp(self._staged) < stamp:
            self._staged.discard()
            self._staged = None
        with contextlib.suppress(RunFinished):  # news of an earlier run
            self._staged = self._staged or self._subscriber.poll()

    def _apply(self) -> None:
        staged, self._staged = self._staged, None
        if staged is None or self._destinations is None:
            raise RuntimeError("it has no version staged")
        self._applied = None
        self._writes += 1
        with self._engine.updating():
            self._destinations.begin()
            staged.apply()
        self._applied = _stamp(staged)


def _stamp(staged: Staged) -> Stamp:
    """Version numbers compare only within a run."""
    return staged._inner._offer.stamp or Stamp(0, 0)
