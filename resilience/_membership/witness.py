"""Puts on a member's record what it hears of the job, since the dead cannot tell of their own end."""

from collections.abc import Iterable
from typing import Any

from transport._runtime.recorder import DONE, FAILED

from .departures import Cause, Reason
from .events import MemberOwner, MemberRecorder
from .records import HEAD, MEMBER, TRAINER, VIEW, MemberRecord, Setback, Stamp
from .roster import Roster


def owner(me: MemberRecord) -> MemberOwner:
    elastic = me.min_world_size is not None
    return MemberOwner(me.id, me.label, me.team, me.rank, me.world_size, elastic, me.lease, causes=True)


class Witness:
    """Turns changes of the roster into events of one member's flight recorder."""

    def __init__(self, recorder: MemberRecorder, me: MemberRecord) -> None:
        self._recorder, self._id, self._team = recorder, me.id, me.team
        self._known: dict[str, MemberRecord] = {}
        self._absent: set[str] = set()  # since the store came back, which may be why
        self._view: str | None = None
        self._head: Stamp | None = None
        self._progress: dict[str, tuple[Stamp | None, Setback | None]] = {}

    def connected(self, roster: Roster) -> None:
        """What is there already is `found`, and says nothing of when it happened."""
        first = not self._known
        for member in roster.members.values():
            self._arrival(member, "joined" if first and member.id == self._id else "found")
        self._absent = self._known.keys() - roster.members.keys()
        self._note_head(roster, "found")
        self.heard(roster, [VIEW + self._team])

    def heard(self, roster: Roster, keys: Iterable[str]) -> None:
        """Looks at the changed keys only, since in a large job every member hears of every other."""
        for key in keys:
            if key.startswith(MEMBER):
                member_id = key.removeprefix(MEMBER)
                self._absent.discard(member_id)
                if member := roster.members.get(member_id):
                    self._arrival(member, "joined")
                else:
                    self.note_loss(member_id, roster.why_gone(member_id))
            elif key == HEAD:
                self._note_head(roster, DONE)
            elif key == VIEW + self._team:
                self._note_view(roster)
        while self._absent and not roster.settling:
            self.note_loss(member_id := self._absent.pop(), roster.why_gone(member_id))
        if self._team == TRAINER:
            self._note_progress(roster)

    def _note_progress(self, roster: Roster) -> None:
        before, self._progress = self._progress, {}
        for team, progress in roster.progress.items():
            applied, setback = self._progress[team] = progress.applied, progress.setback
            had, had_failed = before.get(team, (None, None))
            if applied and applied != had:
                self._note_version("progress", DONE, applied, team=team)
            if setback and setback != had_failed:
                why = {"detail": setback.reason, "rank": setback.rank, "cause": setback.kind}
                self._note_version("progress", FAILED, setback.stamp, team=team, **why)

    def _arrival(self, member: MemberRecord, state: str) -> None:
        known, self._known[member.id] = self._known.get(member.id), member
        if known is None or (known.rank, known.world_size) != (member.rank, member.world_size):
            self._note(member, "found" if member.settling else state)
            if member.id == self._id:
                self._recorder.owner = owner(member)

    def note_loss(self, member_id: str, why: Reason) -> None:
        """Once, whether or not the store has told of it. If the member turns up again, that is noted too."""
        if member := self._known.pop(member_id, None):
            self.note_departure(member, why)

    def note_departure(self, member: MemberRecord, why: Reason) -> None:
        state = "left" if why.cause == Cause.LEFT else "dropped"
        self._note(member, state, detail=why.text, cause=why.cause, left_on=why.left_on)
        if state == "dropped":
            self._recorder.alarm()

    def _note(self, member: MemberRecord, state: str, **fields: Any) -> None:
        self._recorder.note(
            "member",
            state,
            peer=member.id,
            team=member.team,
            rank=member.rank,
            world_size=member.world_size,
            **fields,
        )

    def _note_head(self, roster: Roster, state: str) -> None:
        if roster.head and roster.head.stamp != self._head:
            self._head = roster.head.stamp
            self._note_version("complete", state, self._head)

    def _note_version(self, kind: str, state: str, stamp: Stamp, **fields: Any) -> None:
        self._recorder.note(kind, state, run=stamp.run, version=stamp.version, **fields)

    def _note_view(self, roster: Roster) -> None:
        view = roster.views.get(self._team)
        if view and view.id != self._view:
            self._view = view.id
            state = "active" if view.active else "inactive"
            self._recorder.note(
                "view", state, view.reason, epoch=view.epoch, run=view.run or None, names=view.members
            )
