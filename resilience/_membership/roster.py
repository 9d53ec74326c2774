"""A process's copy of the job's records, without I/O."""

import bisect
from collections import defaultdict
from collections.abc import Iterable, Mapping

from msgspec.structs import replace

from . import migration, records
from .departures import SILENT, Reason
from .records import (
    HEAD,
    HOLDERS,
    MEMBER,
    PROGRESS,
    STEP,
    SUMMARY,
    TRAINER,
    VIEW,
    Head,
    Holders,
    Holding,
    MemberRecord,
    Progress,
    ProgressStep,
    Stamp,
    Summary,
    View,
)
from .store import QUIET, Record, StoreChanges

_REMEMBERED = 4096


class Roster:
    """The store's records, decoded: the members, their teams' views, and the newest version."""

    def __init__(self) -> None:
        self.revision = 0
        self.updates = 0  # rises with all news, even that which brings no revision
        self.records: dict[str, Record] = {}  # but for the quiet ones
        self.members: dict[str, MemberRecord] = {}  # the live ones
        self.ring: list[str] = []  # their ids, sorted
        self.teams: dict[str, dict[str, MemberRecord]] = defaultdict(dict)
        self.views: dict[str, View] = {}
        self.progress: dict[str, Progress] = {}  # with the summary and the known steps worked in
        self.stored_progress: dict[str, Progress] = {}
        self.head: Head | None = None
        self.departed: dict[str, MemberRecord] = {}  # the latest ones, each with `gone` set
        self.structure = 0  # the revision at which members or views last changed
        self._settling: set[str] = set()
        self._team_structure: dict[str, int] = {}
        self._steps: dict[str, ProgressStep] = {}
        self._summary: Summary | None = None
        self._holders = Holders(())
        self._first: str | None = None

    @property
    def settling(self) -> bool:
        """Whether a member that is absent may only be late in coming back from an outage of the store."""
        return bool(self._settling)

    @property
    def first(self) -> str | None:
        """The member that keeps the job's books: the trainer's eldest, or without a trainer the eldest of all."""
        if self._first is None:
            self._first = min(self.members, key=self._seniority, default=None)
        return self._first

    def apply(self, changes: StoreChanges) -> None:
        changed = dict.fromkeys(self.records) | changes.records if changes.reset else changes.records
        self.revision = changes.revision
        self.updates += 1
        quiet = {}
        for key, record in changed.items():
            if key.startswith(QUIET):
                quiet[key] = record
                continue
            if record == self.records.get(key):
                continue
            if record:
                self.records[key] = record
            else:
                del self.records[key]
            self._decode(key, record.value if record else None)
        if HEAD in changed or HOLDERS in changed:
            self.head = self._head()
        for team in self.stored_progress if SUMMARY in changed else ():
            self._advance(team)
        self.learn(quiet)

    def learn(self, quiet: Mapping[str, Record | None]) -> None:
        """Take in quiet records, which may come in any order and ahead of the others."""
        for key, record in quiet.items():
            team = key.removeprefix(STEP)
            if record is None:
                self._steps.pop(team, None)
            elif key.startswith(STEP):
                step = records.decode(key, record.value, ProgressStep)
                self._steps[team] = max(step, self._steps.get(team, step))
                self.updates += 1
                if team in self.stored_progress:
                    self._advance(team)

    def summarised(self, team: str) -> Stamp | None:
        """What a group has applied, to those who know no steps."""
        applied, summary = self.stored_progress[team].applied, self._summary
        if applied and summary and self.revision_of(PROGRESS + team) <= summary.revision:
            return summary.others.get(team, summary.usual)
        return applied

    def revision_of(self, key: str) -> int:
        return self.records[key].revision if key in self.records else 0

    def revisions(self, keys: Iterable[str]) -> dict[str, int]:
        """What a transaction expects, if it relies on these keys as they are here."""
        return {key: self.revision_of(key) for key in keys}

    def structure_of(self, team: str) -> tuple[bool, int]:
        """Changes whenever the team's members or view do, or who of it is awaited."""
        return self.settling, self.structure if self.settling else self._team_structure.get(team, 0)

    def in_order(self, team: str) -> list[MemberRecord]:
        """A team's live members, the seated ones first and then by their arrival."""
        seated = set(self.views[team].seats) if team in self.views else set()
        members = self.teams.get(team, {}).values()
        return sorted(members, key=lambda m: (m.id not in seated, self.records[MEMBER + m.id].created))

    def awaited(self, member_id: str) -> bool:
        """Whether a member is absent for no known reason while the job is settling."""
        return self.settling and MEMBER + member_id not in self.records

    def label(self, member_id: str) -> str:
        member = self.members.get(member_id) or self.departed.get(member_id)
        return member.label if member else f"member {member_id}"

    def why_gone(self, member_id: str) -> Reason:
        return self.departed[member_id].reason if member_id in self.departed else SILENT

    def fate(self, member_id: str) -> str:
        """Why a member is gone, as a sentence."""
        return f"{self.label(member_id)} {self.why_gone(member_id).text}"

    def _decode(self, key: str, value: bytes | None) -> None:
        kind, _, name = key.partition("/")
        kind += "/"
        if kind == MEMBER:
            member = records.decode(key, value, MemberRecord) if value else None
            if member and member.gone and not member.cause:
                member = member.departed(migration.reason_from_text(member.gone))
            self._seat(name, member)
        elif key == HOLDERS:
            self._holders = records.decode(key, value, Holders) if value else Holders(())
        elif key == SUMMARY:
            self._summary = records.decode(key, value, Summary) if value else None
        elif kind == VIEW and value:
            self.views[name] = records.decode(key, value, View)
            self._restructured(name)
        elif kind == VIEW:
            del self.views[name]
            self._restructured(name)
        elif kind == PROGRESS and value:
            self.stored_progress[name] = records.decode(key, value, Progress)
            self._advance(name)
        elif kind == PROGRESS:
            del self.progress[name], self.stored_progress[name]
            self._steps.pop(name, None)

    def _restructured(self, team: str) -> None:
        self.structure = self._team_structure[team] = self.revision
        if team not in self.teams and team not in self.views:
            del self._team_structure[team]

    def _head(self) -> Head | None:
        if HEAD not in self.records:
            return None
        head = records.decode(HEAD, self.records[HEAD].value, Head)
        ranks, manifest = self._holders.ranks, self._holders.manifest
        holdings = [Holding(member, head.stamp, digest, manifest) for member, digest in ranks]
        return replace(head, holdings=tuple(holdings))

    def _advance(self, team: str) -> None:
        applied, step = self.summarised(team), self._steps.get(team)
        if applied and step and step.base == self.revision_of(PROGRESS + team):
            applied = max(applied, step.applied)
        self.progress[team] = self.stored_progress[team].at(applied)

    def _seniority(self, member_id: str) -> tuple[bool, int]:
        return self.members[member_id].team != TRAINER, self.records[MEMBER + member_id].created

    def _seat(self, member_id: str, member: MemberRecord | None) -> None:
        self._settling.discard(member_id)
        if member_id == self._first:
            self._first = None
        if old := self.members.pop(member_id, None):
            del self.teams[old.team][member_id], self.ring[bisect.bisect_left(self.ring, member_id)]
            if not self.teams[old.team]:
                del self.teams[old.team]
        if member and not member.gone:
            self.members[member_id] = self.teams[member.team][member_id] = member
            bisect.insort(self.ring, member_id)
            self.departed.pop(member_id, None)
            if self._first:
                self._first = min(self._first, member_id, key=self._seniority)
            if member.settling:
                self._settling.add(member_id)
        elif last := member or (old and old.departed(SILENT)):
            self.departed[member_id] = last
            if len(self.departed) > _REMEMBERED:
                del self.departed[next(iter(self.departed))]
        self.structure = self.revision
        if known := member or old:
            self._restructured(known.team)
