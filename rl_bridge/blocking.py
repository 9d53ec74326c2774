"""The same classes for code without an event loop: `with` in place of `async with`, and plain calls."""

import contextlib
import functools
from collections.abc import Callable, Coroutine, Iterator
from typing import TYPE_CHECKING, Any, Concatenate, Final, ParamSpec, TypeVar, assert_type

from resilience import RunFinished
from transport._runtime import run_blocking

from . import _job, _publisher, _subscriber
from ._member import BlockingObject, drive
from ._weights import Weights

__all__ = ["Coordinator", "Inbox", "Job", "Outbox", "Publisher", "Staged", "Subscriber", "Update"]

_P = ParamSpec("_P")
_T = TypeVar("_T")
_Method = Callable[Concatenate[Any, _P], _T]
_as_in = functools.partial(functools.wraps, assigned=("__name__", "__doc__", "__annotations__"))


def _arguments_of(original: Callable[_P, object]) -> Callable[[Callable[..., None]], _Method[_P, None]]:
    """Gives an `__init__` the signature of a class, for type checkers and for `help`."""
    return functools.wraps(vars(original)["__init__"], assigned=("__annotations__",))


def _property(original: Any) -> Any:
    return property(lambda self: original.fget(self._inner), doc=original.__doc__)


def _plain(original: _Method[_P, _T]) -> _Method[_P, _T]:
    @_as_in(original)
    def method(self: Any, /, *args: _P.args, **kwargs: _P.kwargs) -> _T:
        return original(self._inner, *args, **kwargs)

    return method


def _blocking(
    original: _Method[_P, Coroutine[Any, Any, _T]], run: Callable[[Coroutine[Any, Any, Any]], Any] = drive
) -> _Method[_P, _T]:
    """`run_blocking` is for calls that move messages on the caller's thread, where Ctrl-C must be held off."""

    @_as_in(original)
    def method(self: Any, /, *args: _P.args, **kwargs: _P.kwargs) -> Any:
        return run(original(self._inner, *args, **kwargs))

    return method


class Coordinator(BlockingObject[_job.Coordinator]):
    """See `rl_bridge.Coordinator`."""

    @_arguments_of(_job.Coordinator)
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(_job.Coordinator(*args, **kwargs))

    url: Final[str] = _property(_job.Coordinator.url)


class Update:
    """See `rl_bridge.Update`."""

    def __init__(self, inner: _publisher.Update) -> None:
        self._inner = inner

    version: Final[int] = _property(_publisher.Update.version)
    wait = _blocking(_publisher.Update.wait)


class Publisher(BlockingObject[_publisher.Publisher]):
    """See `rl_bridge.Publisher`."""

    @_arguments_of(_publisher.Publisher)
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(_publisher.Publisher(*args, **kwargs))

    rank: Final[int | None] = _property(_publisher.Publisher.rank)
    world_size: Final[int] = _property(_publisher.Publisher.world_size)
    wait_for = _blocking(_publisher.Publisher.wait_for)
    reconfigure = _blocking(_publisher.Publisher.reconfigure)
    finish = _blocking(_publisher.Publisher.finish)
    statistics = _plain(_publisher.Publisher.statistics)

    def publish(self, weights: Weights, version: int, *, timeout: float | None = None) -> Update:
        return Update(drive(self._inner.publish(weights, version, timeout=timeout)))


class Staged:
    """See `rl_bridge.Staged`."""

    def __init__(self, inner: _subscriber.Staged) -> None:
        self._inner = inner

    version: Final[int] = _property(_subscriber.Staged.version)
    apply = _blocking(_subscriber.Staged.apply)

    def discard(self) -> None:
        self._inner.discard()


class Subscriber(BlockingObject[_subscriber.Subscriber]):
    """See `rl_bridge.Subscriber`."""

    @_arguments_of(_subscriber.Subscriber)
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(_subscriber.Subscriber(*args, **kwargs))

    group: Final[str] = _property(_subscriber.Subscriber.group)
    rank: Final[int | None] = _property(_subscriber.Subscriber.rank)
    world_size: Final[int] = _property(_subscriber.Subscriber.world_size)
    weights: Final[Any] = _property(_subscriber.Subscriber.weights)
    version: Final[int | None] = _property(_subscriber.Subscriber.version)
    usable: Final[bool] = _property(_subscriber.Subscriber.usable)
    sync = _blocking(_subscriber.Subscriber.sync)
    invalidate = _plain(_subscriber.Subscriber.invalidate)
    statistics = _plain(_subscriber.Subscriber.statistics)

    def fetch(self, min_version: int | None = None, *, timeout: float | None = None) -> Staged:
        return Staged(drive(self._inner.fetch(min_version, timeout=timeout)))

    def poll(self) -> Staged | None:
        return drive(self._inner._poll(Staged))

    def __iter__(self) -> Iterator[int]:
        with contextlib.suppress(RunFinished):
            while True:
                yield self.sync()


class Job(BlockingObject[_job.Job]):
    """See `rl_bridge.Job`."""

    @_arguments_of(_job.Job)
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(_job.Job(*args, **kwargs))

    members = _blocking(_job.Job.members)
    exclude = _blocking(_job.Job.exclude)

    def watch(self) -> Iterator[_job.Change]:
        changes = self._inner.watch()
        return iter(lambda: drive(changes._next()), None)


class Inbox(BlockingObject[_job.Inbox]):
    """See `rl_bridge.Inbox`."""

    @_arguments_of(_job.Inbox)
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(_job.Inbox(*args, **kwargs))

    get = _blocking(_job.Inbox.get, run_blocking)
    statistics = _plain(_job.Inbox.statistics)


class Outbox(BlockingObject[_job.Outbox]):
    """See `rl_bridge.Outbox`."""

    @_arguments_of(_job.Outbox)
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(_job.Outbox(*args, **kwargs))

    put = _blocking(_job.Outbox.put, run_blocking)
    flush = _blocking(_job.Outbox.flush, run_blocking)
    statistics = _plain(_job.Outbox.statistics)


if TYPE_CHECKING:  # mypy silently takes a constructor that it cannot read for Any, and then checks no call
    assert_type(Job("").members(), list[_job.Member])
