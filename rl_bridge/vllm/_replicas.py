"""The trainer's side: taking vLLM servers through an update. It does not import vLLM."""

import contextlib
import fnmatch
import logging
import threading
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, Any, Literal

import msgspec

from resilience._membership import Stamp
from transport import PeerLost
from transport._link import check_seconds
from transport._runtime import IoThread, within

from .. import blocking
from .._publisher import Publishing, Report, Update
from ._catalog import Catalog
from ._messages import OPTIONS, STATUS_METHOD, Published, Setup, Status, Wanted
from ._server import Server

log = logging.getLogger("rl_bridge")
Pause = Literal["keep", "wait", "abort"]


class Replicas:
    """The `vllm serve` instances that follow a publisher. docs/vllm.md describes the arguments."""

    def __init__(
        self,
        servers: str | Sequence[str],
        *,
        pause: Pause = "keep",
        skip: str | Sequence[str] = (),
        coordinator: str | None = None,
        subscriber: Mapping[str, Any] | None = None,
    ) -> None:
        self._servers = [Server(url) for url in dict.fromkeys(_listed(servers))]
        self._pause, self._skip = pause, _listed(skip)
        self._coordinator, self._options = coordinator, dict(subscriber or {})
        if not self._servers:
            raise ValueError("servers is empty: give the URL of at least one vLLM server")
        if pause not in ("keep", "wait", "abort"):
            raise ValueError(f'pause must be "keep", "wait" or "abort", not {pause!r}')
        if unknown := sorted(self._options.keys() - set(OPTIONS)):
            raise ValueError(
                f"subscriber= takes {', '.join(OPTIONS)}, not {unknown[0]!r}; "
                "a token goes in RL_BRIDGE_TOKEN, in the server's environment"
            )
        try:
            msgspec.json.encode(self._options)
        except TypeError as error:
            raise TypeError(f"subscriber= travels as JSON, so give strings and numbers: {error}") from None
        self._catalog = Catalog()
        self._tensors: list[Published] | None = None
        self._setups: dict[str, Setup] = {}
        self._paused: dict[str, bool] = {}  # in mid-update, and whether resuming it is up to us
        self._lock = threading.Lock()

    def push(self, update: Update | blocking.Update, *, timeout: float = 300.0) -> Report:
        """Bring every server to this version. Call it on one trainer rank. A server that fails is reported."""
        inner = update._inner if isinstance(update, blocking.Update) else update
        if not isinstance(inner, Update):
            raise TypeError(f"push takes what publish() has returned, not {type(update).__name__}")
        with self._lock, contextlib.ExitStack() as stack:
            deadline = time.monotonic() + check_seconds("timeout", timeout)
            core, engine = inner._front.core, IoThread.acquire()
            stack.callback(engine.release)
            stamp = self._prepare(engine, inner, timeout)
            stop = threading.Event()
            with ThreadPoolExecutor(len(self._servers), "rl-bridge-vllm") as pool:
                try:
                    visits = [_Visit(server, engine, core, stamp, deadline, stop) for server in self._servers]
                    failures = list(zip(self._setups, pool.map(self._attempt, visits), strict=True))
                finally:
                    stop.set()
        delivered = sorted(url for url, failure in failures if failure is None)
        dropped = {url: failure for url, failure in failures if failure is not None}
        return Report(inner.version, delivered, dropped, inner._ticket.sent.nbytes)

    def _prepare(self, engine: IoThread, update: Update, timeout: float) -> Stamp:
        core = update._core
        stamp, tensors = engine.call_blocking(
            lambda: within(
                timeout,
                lambda: self._catalog.of(core, update._ticket),
                lambda: f"not every trainer rank has published version {update.version}",
            )
        )
        url = self._coordinator or core.joining.url
        if tensors is not self._tensors or any(setup.url != url for setup in self._setups.values()):
            kept = tuple(t for t in tensors if not any(fnmatch.fnmatchcase(t.name, p) for p in self._skip))
            self._setups = {s.url: Setup(url, s.url, kept, self._options) for s in self._servers}
            self._tensors = tensors
        return stamp

    def _attempt(self, visit: "_Visit") -> str | None:
        try:
            self._update(visit)
        except Exception as error:  # raising would end the other visits, and leave those servers paused
            cause = error if isinstance(error, PeerLost | RuntimeError | TimeoutError) else repr(error)
            reason = f"{cause}{'; it may be left paused' if visit.url in self._paused else ''}"
            log.warning("%s has not taken version %d: %s", visit.url, visit.stamp.version, reason)
            return reason
        return None

    def _update(self, visit: "_Visit") -> None:
        url, setup = visit.url, self._setups[visit.url]
        workers = visit.statuses(first=True)
        if workers[0].updating:  # an earlier push has failed, perhaps that of a trainer that is gone
            self._paused.setdefault(url, True)
        if url in self._paused or any(worker.setup != setup.digest for worker in workers):
            visit.rejoining()
            visit.call("/init_weight_transfer_engine", {"init_info": setup})
        elif all(worker.applied and worker.applied >= visit.stamp for worker in workers):
            return
        else:
            delay = 0.005
            while not all(worker.staged or not worker.joined for worker in _sound(workers)):
                time.sleep(delay := min(delay * 1.5, 0.1))  # each question takes a turn between decode steps
                workers = visit.statuses()

        running = not visit.call("/is_paused")["is_paused"]
        self._paused[url] = running or self._paused.get(url, False)
        visit.call(f"/pause?mode={self._pause}&clear_cache=true", {})
        if not workers[0].updating:
            visit.call("/start_weight_update", {})
        # Shorter, so that a worker that cannot fetch still has time to say why.
        visit.call("/update_weights", {"update_info": Wanted(visit.stamp, visit.left() * 0.9)})
        applied = _sound(visit.statuses())[0].applied or visit.stamp
        visit.call("/finish_weight_update", {"weight_version": str(applied.version)})
        if self._paused[url]:
            visit.call("/resume", {})
        del self._paused[url]


class _Statuses(msgspec.Struct):
    results: Annotated[list[Status], msgspec.Meta(min_length=1)]


class _Visit:
    """The calls of one push to one server. They end when the job loses that server's group."""

    def __init__(
        self,
        server: Server,
        engine: IoThread,
        core: Publishing,
        stamp: Stamp,
        deadline: float,
        stop: threading.Event,
    ) -> None:
        self.url, self.stamp = server.url, stamp
        self._server, self._deadline, self._stop = server, deadline, stop
        self._engine, self._groups, self._lease = engine, core.tracking.groups, core.settings.lease
        self._left: str | None = None  # the view that its workers were told to leave
        self._seen = False

    def left(self) -> float:
        if (left := self._deadline - time.monotonic()) <= 0:
            raise TimeoutError("the push's timeout has passed")
        return left

    def rejoining(self) -> None:
        self._left, self._seen = self._view(), False

    def call(self, route: str, body: object = None) -> Any:
        self._check()
        return self._server.call(route, body, self._deadline, self._check)

    def statuses(self, *, first: bool = False) -> list[Status]:
        body = {"method": STATUS_METHOD, "args": [str(self.stamp.run), str(self.stamp.version)]}
        if first and self._view() is None:  # no heartbeat vouches for it, so it gets one lease
            deadline = min(self._deadline, time.monotonic() + self._lease)
            answer = self._server.call("/collective_rpc", body, deadline, self._check)
        else:
            answer = self.call("/collective_rpc", body)
        try:
            return msgspec.convert(answer, _Statuses).results
        except msgspec.ValidationError as error:
            raise RuntimeError(f"it does not answer as a vLLM with this rl-bridge does: {error}") from None

    def _view(self) -> str | None:
        """The id of its group's view. Read on the engine, which rebuilds the table whenever a group changes."""

        async def look() -> str | None:
            return view.id if (view := self._groups.live.get(self.url)) else None

        return self._engine.call_blocking(look)

    def _check(self) -> None:
        self.left()
        if self._stop.is_set():
            raise RuntimeError("the push was interrupted")
        view = self._view()
        if self._seen and view is None:
            raise PeerLost(self._groups.lost.get(self.url, "its workers have left the job"))
        self._seen = view not in (None, self._left)


def _sound(workers: list[Status]) -> list[Status]:
    for rank, worker in enumerate(workers):
        if worker.error:
            raise RuntimeError(f"worker {rank}: {worker.error}")
    return workers


def _listed(value: str | Sequence[str]) -> list[str]:
    return [value] if isinstance(value, str) else list(value)
