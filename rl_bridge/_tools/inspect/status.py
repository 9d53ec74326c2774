"""What `rl-bridge status` shows: the roster, together with each member's own report."""

from collections.abc import Iterable, Mapping
from typing import Literal

import msgspec

from resilience._membership import TRAINING, Cause, Roster, records, team_name
from transport import ProtocolError

from ..._job import GroupTraffic, InboxStatistics, Observer, RoleName, decoded, describe, rollouts
from ..._member import RECENT, STATUS, Departure, MemberReport, lag


class GroupStatus(msgspec.Struct):
    group: str | None  # None for the trainer
    role: RoleName
    state: Literal["active", "waiting"]
    world_size: int
    epoch: int | None
    version: int | None
    lag: int | None
    trouble: str | None


class MemberStatus(msgspec.Struct):
    group: str | None
    rank: int | None
    state: str
    address: str
    error: str | None  # why it did not answer; the rest is then unknown
    version: int | None = None
    backends: list[str] = []
    send_rate: float | None = None
    fetch_rate: float | None = None
    bytes_sent: int | None = None
    bytes_fetched: int | None = None


class Drop(msgspec.Struct):
    group: str | None
    rank: int | None
    reason: str
    seconds_ago: float | None


class InboxStatus(msgspec.Struct):
    name: str
    address: str
    error: str | None  # why it did not answer
    groups: dict[str, GroupTraffic]


class Status(msgspec.Struct):
    version: int | None  # the newest complete one
    groups: list[GroupStatus]
    members: list[MemberStatus]
    drops: list[Drop]  # the latest first
    inboxes: list[InboxStatus] = []


async def status(observer: Observer) -> Status:
    async def ask(member: records.MemberRecord) -> MemberReport | None:
        try:
            return decoded(await observer.ask(member, STATUS), MemberReport)
        except ProtocolError:
            if member.team.startswith(TRAINING):  # it keeps no report, and its refusal shows that it is alive
                return None
            raise

    async def ask_inbox(inbox: records.MemberRecord) -> dict[str, GroupTraffic]:
        return decoded(await observer.ask(inbox, rollouts.STATUS), InboxStatistics).groups

    await observer.refresh()
    reports, errors = await observer.each(list(observer.roster.members.values()), ask)
    found = summarise(observer.roster, {i: report for i, report in reports.items() if report}, errors)
    traffic, errors = await observer.each(inboxes := rollouts.inboxes(observer.roster), ask_inbox)
    found.inboxes = [InboxStatus(i.team, i.address, errors.get(i.id), traffic.get(i.id, {})) for i in inboxes]
    return found


def summarise(roster: Roster, reports: Mapping[str, MemberReport], errors: Mapping[str, str]) -> Status:
    teams = sorted(roster.teams)
    members = [
        row
        for team in teams
        for row in sorted(
            (_member(roster, m, reports.get(m.id), errors.get(m.id)) for m in roster.teams[team].values()),
            key=lambda row: (row.rank is None, row.rank or 0),
        )
    ]
    stored = [Departure(member, None) for member in reversed(roster.departed.values())]
    departures = [*stored, *(d for report in reports.values() for d in report.departures)]
    return Status(
        roster.head.stamp.version if roster.head else None,
        [_group(roster, team, reports) for team in teams],
        members,
        _drops(d for d in departures if d.member.id not in roster.members),
    )


def _group(roster: Roster, team: str, reports: Mapping[str, MemberReport]) -> GroupStatus:
    present, view, progress = roster.teams[team], roster.views.get(team), roster.progress.get(team)
    seen = [describe(roster, member) for member in present.values()]
    first = next((member for member in seen if member.state == "active"), seen[0])
    trouble = next((reports[i].trouble for i in present if i in reports and reports[i].trouble), None)
    if first.state != "active":
        lacking = sorted(set(range(first.world_size)) - {member.rank for member in present.values()})
        trouble = view.reason if view else f"it lacks rank {lacking}" if lacking else "it is forming"
    elif (
        progress
        and (setback := progress.setback)
        and not (progress.applied and progress.applied >= setback.stamp)
    ):
        trouble = f"version {setback.stamp.version} failed: {setback.reason}"
    elif view and not trouble and first.world_size < len(view.seats):
        trouble = f"down from {len(view.seats)} ranks: {view.reason}"
    return GroupStatus(
        first.group,
        first.role,
        "active" if first.state == "active" else "waiting",
        first.world_size,
        first.epoch,
        first.version,
        lag(roster.head, progress.applied if progress else None),
        trouble,
    )


def _member(
    roster: Roster, record: records.MemberRecord, report: MemberReport | None, error: str | None
) -> MemberStatus:
    seen = describe(roster, record)
    row = MemberStatus(seen.group, seen.rank, seen.state, seen.address, error)
    if report:
        counters, peers = report.statistics, report.statistics.peers
        row.version, row.backends = counters.version, sorted({peer.backend for peer in peers})
        row.bytes_sent, row.bytes_fetched = counters.bytes_sent, counters.bytes_fetched
        # The slowest link is the one that a sync waits for.
        row.send_rate = min((p.rate for p in peers if p.sending and p.rate), default=None)
        row.fetch_rate = min((p.rate for p in peers if not p.sending and p.rate), default=None)
    return row


def _drops(departures: Iterable[Departure]) -> list[Drop]:
    """Who saw a member go first knows when, and silence is only what is assumed by those who saw no reason."""
    members: dict[str, records.MemberRecord] = {}
    ages: dict[str, float] = {}
    for departure in departures:
        member, age = departure.member, departure.seconds_ago
        if members.setdefault(member.id, member).cause == Cause.SILENT:
            members[member.id] = member
        if age is not None:
            ages[member.id] = max(round(age, 1), ages.get(member.id, 0.0))
    dropped = [member for member in members.values() if member.cause != Cause.LEFT]
    found = [Drop(team_name(m.team), m.rank, m.reason.text, ages.get(m.id)) for m in dropped]
    return sorted(found, key=lambda drop: drop.seconds_ago or 0.0)[:RECENT]
