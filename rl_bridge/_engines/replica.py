"""Takes one server to a version, or else stops it from serving an older one."""

import contextlib
import logging
from dataclasses import dataclass
from typing import Any, NoReturn

import anyio
import msgspec

from resilience._membership import Stamp
from transport import PeerLost
from transport._runtime import NobodyListens, fault_point, unless

from .._publisher import Publishing
from .messages import Apply, Command, Fetch, Hold, Join, Listed, Look, WorkerStatus
from .server import EngineRefusal, EngineServer, Pause

log = logging.getLogger("rl_bridge")


@dataclass(frozen=True)
class Goal:
    """A pushed version, and all that a worker needs to get it."""

    trainer: Publishing
    stamp: Stamp
    url: str
    tensors: tuple[Listed, ...]
    keep: tuple[str, ...]
    options: dict[str, Any]


@dataclass(frozen=True)
class Miss:
    """Why a server lacks the version."""

    reason: str
    serving: bool  # whether it may still be answering requests
    paused: bool = False  # with neither, it is dead or frozen


class Replica:
    """The trainer's record of one server, and the steps of a push to it. Runs on the I/O thread."""

    def __init__(self, server: EngineServer, pause: Pause) -> None:
        self.server, self._mode = server, pause
        self.workers: list[WorkerStatus] = []  # their latest answers
        self._join: Join | None = None
        self._held = False  # paused by us, so ours to resume
        self._delivered = False  # whether it has ever had a version from us
        self._members: frozenset[str | None] = frozenset()  # its workers, when they were last in the job
        self._lost = False  # whether they have dropped out of it during the present attempt

    async def bring(self, goal: Goal, timeout: float) -> Miss | None:
        self._lost = False
        async with self.server.connected():
            try:
                with anyio.move_on_after(timeout):
                    await unless(lambda: self._until_silent(goal), lambda: self._update(goal))
                    return None
                raise TimeoutError(f"it has not taken the version within timeout={timeout:g} s")
            except Exception as error:  # raising would end the other servers' pushes
                reason = (
                    str(error) if isinstance(error, PeerLost | EngineRefusal | TimeoutError) else repr(error)
                )
            return await self._fence(goal, reason)

    async def needs(self, goal: Goal, *, retry: bool) -> bool:
        """Whether it serves without the version or, with `retry`, waits in our pause. False if it is silent."""
        if self._present(goal) and self._holds(goal) and not self._held:
            return False  # its workers leave the job when they die or discard their weights
        with contextlib.suppress(Exception), anyio.move_on_after(2 * goal.trainer.settings.lease):
            async with self.server.connected():
                workers = await self._ask(Look())
                ours = self._join.digest if self._join else None
                if any(w.joined not in (None, ours) and w.applied for w in workers) and self._delivered:
                    return False  # another trainer has taken it over
                if any("weights" in worker.asleep for worker in workers):
                    return False
                return (retry and self._held) or not (self._holds(goal) or await self.server.is_paused())
        return False

    async def _update(self, goal: Goal) -> None:
        with anyio.move_on_after(2 * goal.trainer.settings.lease if self._gone(goal) else None) as patience:
            workers = await self._ask(Look())
        if patience.cancelled_caught:
            raise PeerLost("its workers have left the job, and do not answer")
        self._held |= any(worker.held for worker in workers)
        join = await self._joining(goal)
        if not self._holds(goal):
            if any("weights" in worker.asleep for worker in workers):
                raise EngineRefusal("its weights are asleep: wake them, and push again")
            # Restarted or discarded weights make wrong rollouts, so those do not go on during the fetch.
            spoilt = self._delivered and not all(worker.applied for worker in workers)
            if spoilt:
                await self._pause()
            await self._stage(goal, join)
            if not spoilt:
                await self._pause()
            fault_point("replica.paused", self.server.name)
            _sound(await self._ask(Apply()))
        elif not self._held:
            return
        self._delivered = True
        await self.server.label(min(w.applied.version for w in self.workers if w.applied))
        if self._held:
            await self.server.resume(self.workers)
            fault_point("replica.resumed", self.server.name)
            await self._ask(Hold(False))
            self._held = False

    async def _joining(self, goal: Goal) -> Join:
        ids = tuple(worker.id for worker in self.workers)
        if self._join and set(ids) == set(self._join.workers):  # data-parallel engines answer in any order
            ids = self._join.workers
        trainer = goal.trainer.membership.me.id
        join = Join(goal.url, self.server.name, trainer, ids, goal.tensors, goal.keep, goal.options)
        if self._join is None or join != self._join:
            if (count := await self.server.count_workers(self.workers)) != len(ids):
                raise EngineRefusal(
                    f"only {len(ids)} of its {count} workers can be reached through its front end"
                )
            self._join = join
        return self._join

    async def _stage(self, goal: Goal, join: Join) -> None:
        if all(worker.joined == join.digest and not worker.error for worker in self.workers):
            with contextlib.suppress(EngineRefusal):  # as when they were dropped, which joining again mends
                return await self._fetch(goal.stamp)
        self._members = frozenset()
        _sound(await self._ask(join))
        return await self._fetch(goal.stamp)

    async def _fetch(self, stamp: Stamp) -> None:
        delay = 0.002
        while not all(w.staged and w.staged >= stamp for w in _sound(await self._ask(Fetch(stamp)))):
            # Each question takes a turn between decode steps, so ask less and less often.
            await anyio.sleep(delay := min(delay * 1.5, 0.1))

    async def _pause(self) -> None:
        paused = await self.server.is_paused()
        if not paused:
            self._held = True
            await self._ask(Hold(True))
        fault_point("replica.pausing", self.server.name)
        await self.server.pause("keep" if paused else self._mode)  # either way, for its caches

    async def _fence(self, goal: Goal, reason: str) -> Miss:
        """After a failure: pause it, or find that it is dead or frozen."""
        server, lease = self.server, goal.trainer.settings.lease
        if not server.pausable:
            return Miss(reason, serving=await self._answers(lease))
        paused = refused = False
        for _ in range(5):  # a server that is dying fails in other ways before it refuses connections
            try:
                paused = await self._stop(lease)
                break
            except NobodyListens:
                self._held = False
                return Miss(reason, serving=False)
            except Exception as error:
                refused = isinstance(error, EngineRefusal)
                await anyio.sleep(0.1)
        if paused:
            return Miss(f"{reason}; it is paused", serving=False, paused=True)
        silent = self._lost or (self._gone(goal) and not refused)
        serving = self._present(goal) or (not silent and await self._answers(lease))
        return Miss(f"{reason}; it could not be paused" if serving else reason, serving)

    async def _stop(self, seconds: float) -> bool:
        """Whether it has said in time that it is paused. A frozen server finds the request when it thaws."""
        with anyio.move_on_after(seconds):
            if await self.server.is_paused():
                return True
        self._held = True
        with anyio.move_on_after(seconds) as patience:
            await self.server.pause("abort" if self._mode == "abort" else "keep")
        if not patience.cancelled_caught:
            with anyio.move_on_after(seconds), contextlib.suppress(Exception):  # its workers may be at fault
                await self._ask(Hold(True))
        return not patience.cancelled_caught

    async def _until_silent(self, goal: Goal) -> NoReturn:
        """A call to a busy server can take long, so it ends only when the server shows no sign of life."""
        trainer, lease, seen = goal.trainer, goal.trainer.settings.lease, None
        while True:
            trainer.membership.check()
            if self._present(goal):
                seen = self._members
                await trainer.changed.wait(lease)
            elif seen is self._members:
                self._lost = True
                raise PeerLost(
                    trainer.tracking.groups.lost.get(self.server.name, "its workers have left the job")
                )
            else:  # no heartbeat vouches for it
                await anyio.sleep(0.1)
                if not self._present(goal) and not await self._answers(lease):
                    self._lost = not self._present(goal)
                    raise PeerLost(f"it has timed out: no answer for {lease:g} s")

    async def _answers(self, seconds: float) -> bool:
        with anyio.move_on_after(seconds), contextlib.suppress(PeerLost):
            with contextlib.suppress(EngineRefusal):
                await self.server.ping()
            return True
        return False

    async def _ask(self, command: Command) -> list[WorkerStatus]:
        answers = await self.server.ask(msgspec.json.encode(command).decode())
        try:
            workers = [msgspec.json.decode(answer, type=WorkerStatus) for answer in answers]
        except (msgspec.DecodeError, TypeError) as error:
            raise EngineRefusal(
                f"its workers do not answer as this version of rl-bridge does: {error}"
            ) from None
        if not workers:
            raise EngineRefusal("none of its workers has answered")
        self.workers, members = workers, frozenset(worker.member for worker in workers)
        if members != self._members:
            self._members = frozenset() if None in members else members
        return workers

    def _holds(self, goal: Goal) -> bool:
        ours = self._join.digest if self._join else ""
        return all(w.joined == ours and w.applied and w.applied >= goal.stamp for w in self.workers)

    def _present(self, goal: Goal) -> bool:
        view = goal.trainer.tracking.groups.live.get(self.server.name)
        return view is not None and self._members == set(view.members)

    def _gone(self, goal: Goal) -> bool:
        return bool(self._members) and not self._present(goal)


def _sound(workers: list[WorkerStatus]) -> list[WorkerStatus]:
    for rank, worker in enumerate(workers):
        if worker.error:
            raise EngineRefusal(f"worker {rank}: {worker.error}")
    return workers
