"""The trainer's side."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import torch

from resilience._membership import TRAINER, MemberRecord, new_id
from transport._link import LEASE, Settings
from transport._runtime import within

from .._member import AsyncObject, Front, Joining, Statistics, check_label, seat, seconds, whole_number
from .._weights import Weights
from .publishing import Publishing
from .snapshotter import Snapshotter
from .tracking import Ticket


@dataclass(frozen=True)
class Report:
    """What became of one version."""

    version: int
    delivered: list[str]
    """The groups that have applied it, or a later one."""
    dropped: dict[str, str]
    """The groups that will not, and why."""
    bytes_sent: int
    """By this rank, for this version."""


class Update:
    """A published version."""

    def __init__(self, front: Front[Publishing], ticket: Ticket) -> None:
        self._front, self._core, self._ticket = front, front.core, ticket

    @property
    def version(self) -> int:
        return self._ticket.delivery.version

    async def wait(
        self, timeout: float | None = None, *, min_groups: int = 1, apply_timeout: float | None = None
    ) -> Report:
        """Wait until `min_groups` groups, and all that were members at `publish`, have applied it or are dropped."""
        timeout, apply_timeout = seconds("timeout", timeout), seconds("apply_timeout", apply_timeout)
        min_groups = whole_number("min_groups", min_groups)
        tracking, ticket, delivery = self._core.tracking, self._ticket, self._ticket.delivery

        def late() -> str:
            event.names = tuple(sorted(delivery.late)[:64])
            return tracking.why_late(ticket, min_groups, comparing=self._core.comparing)

        async def wait() -> Report:
            await tracking.wait(ticket, min_groups, apply_timeout)
            return Report(
                self.version, sorted(delivery.delivered), dict(delivery.dropped), ticket.sent.nbytes
            )

        recorder = self._core.membership.recorder
        with recorder.operation("wait", run=delivery.run, version=self.version) as event:
            return await self._front.attend(lambda: within(timeout, wait, late))


class Publisher(AsyncObject[Publishing]):
    """One trainer rank. docs/api.md describes the arguments."""

    def __init__(
        self,
        url: str,
        *,
        rank: int = 0,
        world_size: int = 1,
        backend: str | Sequence[str] = "auto",
        token: str | bytes | None = None,
        domain: str | None = None,
        lease: float = LEASE,
        dtype: torch.dtype | Callable[[str], torch.dtype | None] | None = None,
        rename: Mapping[str, str | None] | Callable[[str], str | None] | None = None,
        lora: Literal["merged", "adapter"] = "merged",
        fp8: bool | Callable[[str], bool] = False,
        delta: bool | Literal["auto"] = "auto",
        snapshot: bool = True,
        max_snapshots: int = 3,
        snapshot_device: torch.device | str | None = None,
        apply_timeout: float | None = None,
        min_rate: float | None = None,
        linger: float = 30.0,
        address: str | None = None,
        join_timeout: float | None = 60.0,
    ) -> None:
        self._rank: int | None
        self._rank, self._world_size = seat(rank, world_size)
        settings = Settings.checked(backend, token, lease, snapshot_device)
        joining = Joining(url, settings, join_timeout, address, linger)
        check_label("domain", domain)
        apply_timeout = seconds("apply_timeout", apply_timeout)
        max_snapshots = whole_number("max_snapshots", max_snapshots, 2)  # the complete version, and the next
        if min_rate is not None and not (isinstance(min_rate, int | float) and min_rate > 0):
            raise ValueError(f"min_rate must be a positive number of bytes a second, not {min_rate!r}")
        if not (isinstance(delta, bool) or delta == "auto"):
            raise ValueError(f'delta must be True, False or "auto", not {delta!r}')
        if delta is True and not snapshot:
            raise ValueError("delta=True needs snapshots to compare; leave out snapshot=False")
        if fp8 is not False and not snapshot:
            raise ValueError("fp8= quantises into a snapshot; leave out snapshot=False")
        device = None if snapshot_device is None else settings.device
        self._snapshotter = Snapshotter(rename, lora, fp8, dtype, device, snapshot=snapshot)

        def make() -> Publishing:
            me = MemberRecord(new_id(), TRAINER, self._rank, self._world_size, domain=domain)
            return Publishing(joining, me, max_snapshots, apply_timeout, min_rate, delta)

        self._front = Front("publisher", make)
        self._front.attendance = settings.attendance

    @property
    def rank(self) -> int | None:
        return self._rank

    @property
    def world_size(self) -> int:
        return self._world_size

    async def __aexit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        self._snapshotter.close()
        await self._front.exit(error)

    async def publish(self, weights: Weights, version: int, *, timeout: float | None = None) -> Update:
        """Take a snapshot of this rank's shards. The weights may change as soon as this returns."""
        core = self._front.core
        version, timeout = whole_number("version", version), seconds("timeout", timeout)
        if self._rank is None:
            raise RuntimeError("this publisher has no rank: call reconfigure with one before it publishes")
        with core.membership.recorder.operation("publish", version=version) as event:
            draft = self._snapshotter.prepare(weights)
            event.tensors = len(draft.layout.entries)
            ticket = await self._front.call(lambda: core.publish(draft, version, timeout, event))
            event.run = ticket.delivery.run
            return Update(self._front, ticket)

    async def wait_for(
        self, groups: int = 1, *, max_lag: int | None = None, timeout: float | None = None
    ) -> list[str]:
        """Wait until there are `groups` groups, none more than `max_lag` version numbers behind. Returns them."""
        core, groups, timeout = self._front.core, whole_number("groups", groups), seconds("timeout", timeout)
        max_lag = None if max_lag is None else whole_number("max_lag", max_lag)

        async def wait() -> list[str]:
            while True:
                core.membership.check()
                near, far = core.tracking.keeping_up(max_lag)
                if len(near) >= groups and not far:
                    return near
                await core.changed.wait()

        def late() -> str:
            near, far = core.tracking.keeping_up(max_lag)
            event.names = tuple(far[:64])
            behind = f"; more than {max_lag} versions behind: {', '.join(map(repr, far))}" if far else ""
            return f"{len(near)} of {groups} groups are ready{behind}"

        with core.membership.recorder.operation("wait_for") as event:
            return await self._front.attend(lambda: within(timeout, wait, late))

    async def reconfigure(self, *, rank: int | None, world_size: int) -> None:
        """Take another rank in the same run, or none. Versions are complete once every new rank has called this."""
        core = self._front.core
        position, self._world_size = seat(0 if rank is None else rank, world_size)
        self._rank = None if rank is None else position
        await self._front.call(lambda: core.reconfigure(self._rank, self._world_size))

    async def finish(self) -> None:
        """Declare the last published version the last of the run."""
        await self._front.call(self._front.core.finish)

    def statistics(self) -> Statistics:
        return (self._front.last or self._front.core).statistics()
