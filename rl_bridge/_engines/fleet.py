"""The trainer's side: pushing a version to all its servers, and keeping them at it. It imports no engine."""

import abc
import fnmatch
import logging
import threading
import time
from collections.abc import Awaitable, Callable, Hashable, Mapping, Sequence
from typing import Any, Self, TypeVar

import anyio
import msgspec

from transport import BackendUnavailable
from transport._link import check_seconds, registry
from transport._runtime import IoThread, Lock, within

from .. import blocking
from .._publisher import Report, Update
from .catalog import TensorCatalog
from .messages import OPTIONS, Listed
from .replica import Goal, Miss, Replica
from .server import EngineServer, Pause

T = TypeVar("T")
log = logging.getLogger("rl_bridge")
_LONGEST_WAIT = 30.0  # between tries to mend a paused server that keeps failing
# By server and not by fleet, or the watcher of an earlier fleet could resume a server in a later one's pause.
_watchers: dict[str, tuple["Fleet", anyio.CancelScope]] = {}


class PushFailed(RuntimeError):
    """No server has taken the version, or one that lacks it could not be paused."""

    def __init__(self, report: Report, serving: list[str], paused: list[str]) -> None:
        super().__init__(report, serving, paused)
        self.report = report
        self.serving = serving
        """The servers that may still be answering requests with older weights."""
        self.paused = paused
        """Those that are up, and paused for want of the version. Any other that was dropped is dead or frozen."""

    def __str__(self) -> str:
        version, dropped = self.report.version, self.report.dropped
        what = "a server may still be serving without" if self.serving else "no server has taken"
        return f"{what} version {version}: " + "; ".join(
            f"{s}: {dropped[s]}" for s in self.serving or dropped
        )


class Fleet(abc.ABC):
    """The servers that follow a publisher. Each engine's `Replicas` is one. docs/engines.md has the arguments."""

    def __init__(
        self,
        servers: Any,
        *,
        pause: Pause = "keep",
        skip: str | Sequence[str] = (),
        keep: str | Sequence[str] = (),
        watch: float | None = 1.0,
        api_key: str | None = None,
        coordinator: str | None = None,
        subscriber: Mapping[str, Any] | None = None,
    ) -> None:
        if pause not in ("keep", "wait", "abort"):
            raise ValueError(f'pause must be "keep", "wait" or "abort", not {pause!r}')
        given = dict.fromkeys(servers) if isinstance(servers, list | tuple | set) else [servers]
        self._replicas = [Replica(self._server(server, api_key, pause), pause) for server in given]
        if not self._replicas:
            raise ValueError("servers is empty: give the URL of at least one server")
        if watch is not None and not check_seconds("watch", watch):
            raise ValueError("watch must be more than 0 seconds, or None")
        self._skip, self._keep, self._watch = _patterns("skip", skip), _patterns("keep", keep), watch
        self._coordinator, self._options = coordinator, _options(subscriber or {})
        self._catalog = TensorCatalog()
        self._listed: tuple[Listed, ...] = ()
        self._sent: tuple[Listed, ...] = ()  # without those to skip
        self._last: tuple[Update, Goal, float] | None = None
        self._turns = {replica: Lock() for replica in self._replicas}
        self._lock = threading.Lock()

    @abc.abstractmethod
    def _server(self, server: Any, api_key: str | None, pause: Pause) -> EngineServer: ...

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        self.close()

    def push(self, update: Update | blocking.Update, *, timeout: float = 300.0) -> Report:
        """Bring every server to this version. Call it on one trainer rank. One that fails is paused and reported.

        Raises `PushFailed` if no server has the version, or if one without it may still be serving.
        """
        inner = update._inner if isinstance(update, blocking.Update) else update
        if not isinstance(inner, Update):
            raise TypeError(f"push takes what publish() has returned, not {type(update).__name__}")
        _check_background("the publisher's", inner._front.core.settings.backends)
        timeout = check_seconds("timeout", timeout)
        misses = self._run(lambda: self._push(inner, timeout))
        delivered = sorted(r.server.name for r in self._replicas if r.server.name not in misses)
        dropped = {name: miss.reason for name, miss in misses.items()}
        for name, reason in dropped.items():
            log.warning("%s has not taken version %d: %s", name, inner.version, reason)
        report = Report(inner.version, delivered, dropped, inner._ticket.sent.nbytes)
        if (serving := sorted(name for name, miss in misses.items() if miss.serving)) or not delivered:
            raise PushFailed(report, serving, [name for name, miss in misses.items() if miss.paused])
        return report

    def confirm(self, *, timeout: float = 300.0) -> Hashable:
        """Wait until every server is up and has the last pushed version, pushing it again where it has not.

        Two results are equal only if no server has restarted or had its weights written in between.
        """
        if self._last is None:
            raise RuntimeError("confirm() needs a version: call push() first")
        update, goal, _ = self._last
        update._front.core  # noqa: B018  # raises once the publisher has closed
        deadline = time.monotonic() + check_seconds("timeout", timeout)
        while misses := self._run(lambda: self._bring_all(goal, deadline)):
            if time.monotonic() + 0.5 >= deadline:
                reasons = "; ".join(f"{name}: {miss.reason}" for name, miss in misses.items())
                raise TimeoutError(
                    f"not every server has version {update.version}: {reasons} ({timeout=:g} s)"
                )
            time.sleep(0.25)
        return tuple((worker.id, worker.writes) for replica in self._replicas for worker in replica.workers)

    def close(self) -> None:
        """Stop watching the servers until the next push. Closing the publisher does so too."""

        async def close() -> None:
            for replica in self._replicas:
                if _watchers.get(replica.server.name, (None,))[0] is self:
                    await _unwatch(replica.server.name)

        self._run(close)

    def _run(self, work: Callable[[], Awaitable[T]]) -> T:
        with self._lock, IoThread.acquire() as io:
            return io.call_blocking(work)

    async def _push(self, update: Update, timeout: float) -> dict[str, Miss]:
        trainer, deadline = update._core, time.monotonic() + timeout
        stamp, listed = await within(
            timeout,
            lambda: self._catalog.of(trainer, update._ticket),
            lambda: f"not every trainer rank has published version {update.version}",
        )
        if listed is not self._listed:
            self._listed = listed
            self._sent = tuple(
                t for t in listed if not any(fnmatch.fnmatchcase(t.name, p) for p in self._skip)
            )
        url = self._coordinator or trainer.joining.url
        goal = Goal(trainer, stamp, url, self._sent, self._keep, self._options)
        self._last = update, goal, timeout
        return await self._bring_all(goal, deadline)

    async def _bring_all(self, goal: Goal, deadline: float) -> dict[str, Miss]:
        misses: dict[str, Miss] = {}

        async def bring(replica: Replica) -> None:
            name = replica.server.name
            await _unwatch(name)
            try:
                if miss := await replica.bring(goal, round(max(deadline - time.monotonic(), 0), 1)):
                    misses[name] = miss
            finally:  # after Ctrl-C too, which may have left it paused
                if self._watch and replica.server.pausable and not goal.trainer.membership.error:
                    scope = goal.trainer.membership.tasks.start(self._keep_watch, replica, goal, self._watch)
                    _watchers[name] = self, scope

        async with anyio.create_task_group() as group:
            for replica in self._replicas:
                group.start_soon(bring, replica)
        return dict(sorted(misses.items()))

    async def _keep_watch(self, replica: Replica, goal: Goal, interval: float) -> None:
        """Between pushes, bring back a server that has restarted, thawed or discarded its weights."""
        name, timeout = replica.server.name, self._last[2] if self._last else 0.0
        wait, retry_at = interval, 0.0
        try:
            async with self._turns[replica]:
                while not goal.trainer.membership.error:
                    await anyio.sleep(interval)
                    if not await replica.needs(goal, retry=time.monotonic() >= retry_at):
                        continue
                    if miss := await replica.bring(goal, timeout):
                        log.warning("%s still lacks version %d: %s", name, goal.stamp.version, miss.reason)
                        wait = min(2 * wait, _LONGEST_WAIT)
                        retry_at = time.monotonic() + wait
                    else:
                        wait = interval
                        log.warning("%s lacked version %d, and has it now", name, goal.stamp.version)
        finally:
            _watchers.pop(name, None)


async def _unwatch(name: str) -> None:
    if watcher := _watchers.pop(name, None):
        fleet, scope = watcher
        scope.cancel()
        async with next(turn for replica, turn in fleet._turns.items() if replica.server.name == name):
            pass


def _patterns(name: str, value: str | Sequence[str]) -> tuple[str, ...]:
    patterns = (value,) if isinstance(value, str) else tuple(value)
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise TypeError(f'{name}= takes patterns such as "v_head.*", not {value!r}')
    return patterns


def _options(given: Mapping[str, Any]) -> dict[str, Any]:
    if unknown := sorted(given.keys() - set(OPTIONS)):
        raise ValueError(
            f"subscriber= takes {', '.join(OPTIONS)}, not {unknown[0]!r}; "
            "a token goes in RL_BRIDGE_TOKEN, in the server's environment"
        )
    try:
        options: dict[str, Any] = msgspec.json.decode(msgspec.json.encode(dict(given)))
    except TypeError as error:
        raise TypeError(f"subscriber= travels as JSON, so give strings and numbers: {error}") from None
    _check_background("the workers'", registry.choice(options.get("backend", "auto")))
    return options


def _check_background(whose: str, backends: registry.Choice) -> None:
    if name := registry.foreground_only(backends):
        raise BackendUnavailable(
            f"{whose} backend {name!r} moves bytes only while both ends wait in a call, but an engine "
            'fetches while it decodes; use backend="auto"'
        )
