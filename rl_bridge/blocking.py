"""The same classes for code without an event loop: `with` in place of `async with`, and plain calls."""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Concatenate, ParamSpec

from resilience import RunFinished
from transport._runtime import run_blocking

from . import _job, _publisher, _subscriber
from ._job import Change, InboxStatistics, Item, Member, OutboxStatistics
from ._member import BlockingObject, Statistics, drive
from ._publisher import Report
from ._weights import Weights

__all__ = ["Coordinator", "Inbox", "Job", "Outbox", "Publisher", "Staged", "Subscriber", "Update"]

_P = ParamSpec("_P")


def _same_arguments(original: Callable[Concatenate[Any, _P], None]) -> Callable[Concatenate[Any, _P], None]:
    @functools.wraps(original, assigned=("__annotations__",))
    def init(self: Any, /, *args: _P.args, **kwargs: _P.kwargs) -> None:
        BlockingObject.__init__(self, self._wraps(*args, **kwargs))

    return init


class Coordinator(BlockingObject[_job.Coordinator]):
    """See `rl_bridge.Coordinator`."""

    _wraps = _job.Coordinator
    _init = _same_arguments(_job.Coordinator.__init__)
    __init__ = _init

    @property
    def url(self) -> str:
        return self._inner.url


class Update:
    """See `rl_bridge.Update`."""

    def __init__(self, inner: _publisher.Update) -> None:
        self._inner = inner

    @property
    def version(self) -> int:
        return self._inner.version

    def wait(
        self, timeout: float | None = None, *, min_groups: int = 1, apply_timeout: float | None = None
    ) -> Report:
        return drive(self._inner.wait(timeout, min_groups=min_groups, apply_timeout=apply_timeout))


class Publisher(BlockingObject[_publisher.Publisher]):
    """See `rl_bridge.Publisher`."""

    _wraps = _publisher.Publisher
    _init = _same_arguments(_publisher.Publisher.__init__)
    __init__ = _init

    @property
    def rank(self) -> int | None:
        return self._inner.rank

    @property
    def world_size(self) -> int:
        return self._inner.world_size

    def publish(self, weights: Weights, version: int, *, timeout: float | None = None) -> Update:
        return Update(drive(self._inner.publish(weights, version, timeout=timeout)))

    def wait_for(
        self, groups: int = 1, *, max_lag: int | None = None, timeout: float | None = None
    ) -> list[str]:
        return drive(self._inner.wait_for(groups, max_lag=max_lag, timeout=timeout))

    def reconfigure(self, *, rank: int | None, world_size: int) -> None:
        drive(self._inner.reconfigure(rank=rank, world_size=world_size))

    def finish(self) -> None:
        drive(self._inner.finish())

    def statistics(self) -> Statistics:
        return self._inner.statistics()


class Staged:
    """See `rl_bridge.Staged`."""

    def __init__(self, inner: _subscriber.Staged) -> None:
        self._inner = inner

    @property
    def version(self) -> int:
        return self._inner.version

    def apply(self) -> int:
        return drive(self._inner.apply())

    def discard(self) -> None:
        self._inner.discard()


class Subscriber(BlockingObject[_subscriber.Subscriber]):
    """See `rl_bridge.Subscriber`."""

    _wraps = _subscriber.Subscriber
    _init = _same_arguments(_subscriber.Subscriber.__init__)
    __init__ = _init

    @property
    def group(self) -> str:
        return self._inner.group

    @property
    def rank(self) -> int | None:
        return self._inner.rank

    @property
    def world_size(self) -> int:
        return self._inner.world_size

    @property
    def weights(self) -> Any:
        return self._inner.weights

    @property
    def version(self) -> int | None:
        return self._inner.version

    @property
    def usable(self) -> bool:
        return self._inner.usable

    def fetch(self, min_version: int | None = None, *, timeout: float | None = None) -> Staged:
        return Staged(drive(self._inner.fetch(min_version, timeout=timeout)))

    def sync(self, min_version: int | None = None, *, timeout: float | None = None) -> int:
        return drive(self._inner.sync(min_version, timeout=timeout))

    def poll(self) -> Staged | None:
        return drive(self._inner._poll(Staged))

    def invalidate(self) -> None:
        self._inner.invalidate()

    def __iter__(self) -> Iterator[int]:
        while True:
            try:
                version = self.sync()
            except RunFinished:
                return
            yield version

    def statistics(self) -> Statistics:
        return self._inner.statistics()


class Job(BlockingObject[_job.Job]):
    """See `rl_bridge.Job`."""

    _wraps = _job.Job
    _init = _same_arguments(_job.Job.__init__)
    __init__ = _init

    def members(self) -> list[Member]:
        return drive(self._inner.members())

    def exclude(self, group: str | None, rank: int | None = None, *, reason: str = "") -> list[Member]:
        return drive(self._inner.exclude(group, rank, reason=reason))

    def watch(self) -> Iterator[Change]:
        changes = self._inner.watch()
        return iter(lambda: drive(changes.__anext__()), None)


class Inbox(BlockingObject[_job.Inbox]):
    """See `rl_bridge.Inbox`."""

    _wraps = _job.Inbox
    _init = _same_arguments(_job.Inbox.__init__)
    __init__ = _init

    def get(self, min_version: int | None = None, *, timeout: float | None = None) -> Item:
        return run_blocking(self._inner.get(min_version, timeout=timeout))

    def statistics(self) -> InboxStatistics:
        return self._inner.statistics()


class Outbox(BlockingObject[_job.Outbox]):
    """See `rl_bridge.Outbox`."""

    _wraps = _job.Outbox
    _init = _same_arguments(_job.Outbox.__init__)
    __init__ = _init

    def put(
        self,
        tensors: Mapping[str, Any],
        *,
        version: int | None,
        meta: Any = None,
        timeout: float | None = None,
    ) -> None:
        run_blocking(self._inner.put(tensors, version=version, meta=meta, timeout=timeout))

    def flush(self, *, timeout: float | None = None) -> None:
        run_blocking(self._inner.flush(timeout=timeout))

    def statistics(self) -> OutboxStatistics:
        return self._inner.statistics()
