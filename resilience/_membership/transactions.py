"""What a member should write to the store, given its roster. Each write names the state that it relies on."""

from collections.abc import Iterable

from msgspec.structs import replace

from .departures import SILENT, Cause, Reason
from .formation import next_view, restored_key
from .records import (
    BARRED,
    HEAD,
    HOLDERS,
    MEETING,
    MEMBER,
    PROGRESS,
    STEP,
    TRAINER,
    VIEW,
    Head,
    Holders,
    MemberRecord,
    Progress,
    ProgressStep,
    View,
    encode,
)
from .roster import Roster
from .store import Put, Txn

BATCH = 64  # writes in one transaction


def _given(roster: Roster, writes: dict[str, Put | None], *also: str) -> Txn:
    return Txn(writes, roster.revisions([*writes, *also]))


def register(roster: Roster, me: MemberRecord, lease: int) -> Txn:
    return _given(roster, {MEMBER + me.id: Put(encode(me), lease)})


def expel(roster: Roster, members: Iterable[str], reason: Reason, barred_under: int = 0) -> Txn | None:
    """The records stay, with the reason in them, until their leases end."""
    writes: dict[str, Put | None] = {
        MEMBER + i: Put(encode(roster.members[i].departed(reason)), roster.records[MEMBER + i].lease)
        for i in members
        if i in roster.members
    }
    if barred_under:
        writes |= {
            BARRED + key.removeprefix(MEMBER): Put(reason.text.encode(), barred_under) for key in writes
        }
    return _given(roster, writes) if writes else None


def reform(roster: Roster, me: MemberRecord, new_id: str, now: float, *, may_grow: bool) -> Txn | None:
    view = next_view(roster, me.team, new_id, now, may_grow=may_grow)
    if view is None:
        return None
    also = [HEAD] if me.team == TRAINER else []
    return _given(roster, {VIEW + me.team: Put(encode(view))}, MEMBER + me.id, *also)


def announce(roster: Roster, team: str, view: View, record: Head | Progress) -> Txn | None:
    """A leader's record. It lands only while the view that it leads stands."""
    if roster.views.get(team) != view:
        return None
    if isinstance(record, Head):
        # Another member may restore a later head at any time. Progress has no second writer.
        writes, expected = _head(roster, record), [VIEW + team, HEAD]
    else:
        writes, expected = _progress(roster, team, record), [VIEW + team]
    return Txn(writes, roster.revisions(expected)) if writes else None


def _head(roster: Roster, head: Head) -> dict[str, Put | None]:
    if roster.head and (head == roster.head or head.stamp < roster.head.stamp):
        return {}  # the head never goes back, or a superseded run would be applied
    writes: dict[str, Put | None] = {HEAD: Put(encode(replace(head, holdings=())))}
    holders = encode(Holders(tuple((h.member, h.digest) for h in head.holdings), head.holdings[0].manifest))
    if HOLDERS not in roster.records or roster.records[HOLDERS].value != holders:
        writes[HOLDERS] = Put(holders)
    return writes


def _progress(roster: Roster, team: str, progress: Progress) -> dict[str, Put | None]:
    known, applied = roster.progress.get(team), progress.applied
    if progress == known:
        return {}
    later = known and known.applied and applied and applied > known.applied
    if applied and later and roster.stored_progress[team].at(applied) == progress:
        return {STEP + team: Put(encode(ProgressStep(roster.revision_of(PROGRESS + team), applied)))}
    return {PROGRESS + team: Put(encode(progress))}


def tidy(roster: Roster, me: MemberRecord) -> Txn | None:
    """Delete what groups and views that are gone have left. One member does it for all."""
    if roster.settling or me.id != roster.first:
        return None
    leased = {m.team for m in roster.departed.values() if MEMBER + m.id in roster.records}
    present, view_ids = {TRAINER, *roster.teams, *leased}, {view.id for view in roster.views.values()}
    litter = [
        key
        for key in roster.records
        if (key.startswith((VIEW, PROGRESS)) and key.partition("/")[2] not in present)
        or (key.startswith(MEETING) and key.split("/")[1] not in view_ids)
    ]
    return _delete(roster, litter)


def sweep(roster: Roster, view_id: str, scope: str) -> Txn | None:
    """Delete what a view's meeting stores have written outside `scope`, for a view that outlasts many scopes."""
    prefix = f"{MEETING}{view_id}/"
    kept = f"{prefix}key/{scope}", f"{prefix}receipt/{scope}"
    return _delete(
        roster, [key for key in roster.records if key.startswith(prefix) and not key.startswith(kept)]
    )


def _delete(roster: Roster, litter: list[str]) -> Txn | None:
    keys = litter[: BATCH // 2]
    steps = [STEP + key.removeprefix(PROGRESS) for key in keys if key.startswith(PROGRESS)]
    return Txn(dict.fromkeys(keys + steps), roster.revisions(keys)) if keys else None


def verdict(before: Roster, now: Roster, me: MemberRecord, *, stalled: bool) -> Reason | None:
    """For a member whose record is not live: why it was dropped, or None if the store is to blame."""
    if barred := now.records.get(BARRED + me.id):
        return Reason(Cause.EXCLUDED, barred.value.decode())
    if me.id in now.departed and now.departed[me.id].cause != Cause.SILENT:
        return now.departed[me.id].reason
    # Another record that has lasted shows that the store was there for those who could reach it.
    others_stayed = any(
        key in now.records and now.records[key].created == record.created
        for key, record in before.records.items()
        if key.startswith(MEMBER)
    )
    mine, stored = before.views.get(me.team), now.views.get(me.team)
    unseated = (
        mine and stored and me.id in mine.seats and me.id not in stored.seats and not _behind(stored, mine)
    )
    return SILENT if stalled or others_stayed or unseated else None


def come_back(roster: Roster, me: MemberRecord, lease: int) -> Txn:
    """After a drop for silence. It lands only while the view in which the seat was free stands."""
    return _given(roster, {MEMBER + me.id: Put(encode(me), lease)}, VIEW + me.team)


def restore(before: Roster, now: Roster, me: MemberRecord, lease: int) -> Txn:
    """Come back after an outage, together with whatever the store has lost or has an older copy of."""
    lost = []
    if (mine := before.views.get(me.team)) and has_lost(now, me.team, mine):
        lost.append(VIEW + me.team)
    if before.head and (now.head is None or now.head.stamp < before.head.stamp):
        lost += [HEAD, HOLDERS]
    if mine:
        lost += [
            key for key in before.records if key.startswith(f"{MEETING}{mine.id}/") and key not in now.records
        ]
    writes: dict[str, Put | None] = {key: Put(before.records[key].value) for key in lost[:BATCH]}
    if mine and VIEW + me.team in writes:
        writes[restored_key(mine)] = Put(b"restored")
    return _given(now, writes | {MEMBER + me.id: Put(encode(me), lease)})


def has_lost(roster: Roster, team: str, view: View) -> bool:
    """Whether the store has neither this view nor a later one. Any of its members may yet put it back."""
    stored = roster.views.get(team)
    return stored is None or _behind(stored, view)


def _behind(view: View, other: View) -> bool:
    return (view.origin, view.epoch) < (other.origin, other.epoch)
