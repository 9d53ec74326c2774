"""Who may join a team, and which view follows from who is alive. Every member comes to the same answer."""

from collections.abc import Sequence

from msgspec.structs import replace

from .departures import Cause
from .records import MEETING, TRAINER, MemberRecord, View, is_group
from .roster import Roster


def restored_key(view: View) -> str:
    """Marks a view that was put back after the store had lost it, and so perhaps its successors too."""
    return f"{MEETING}{view.id}"


def conflicts(roster: Roster, team: str) -> dict[str, tuple[MemberRecord, str]]:
    """For each member that cannot join: the earlier member that it clashes with, and how."""
    view = roster.views.get(team)
    found: dict[str, tuple[MemberRecord, str]] = {}
    ranks: dict[tuple[int, int], MemberRecord] = {}
    first: MemberRecord | None = None
    for member in roster.in_order(team):
        if member.leaving:
            continue
        seated = view is not None and member.id in view.seats
        clash = None
        if not (seated or member.reconfigured):
            if first and (how := _disagreement(member, first)):
                clash = first, how
            elif member.rank is not None and (twin := ranks.get((member.world_size, member.rank))):
                taken = f"a live process at {twin.address} has that rank"
                clash = twin, f"{member.label} is a duplicate: {taken}. {remedy(team)}"
        if clash:
            found[member.id] = clash
        elif member.rank is not None:
            ranks.setdefault((member.world_size, member.rank), member)
            # What is left of a broken run does not bind the next one, and nor does a trainer that resizes.
            leftover = team == TRAINER and view is not None and seated and not view.active
            if first is None and not leftover and not member.reconfigured:
                first = member
    return found


def remedy(team: str) -> str:
    """For a duplicate."""
    return "Start each rank once" + (", and give each replica its own group=" if is_group(team) else "")


def seat_free(roster: Roster, me: MemberRecord, held: View | None) -> bool:
    """Whether nobody has taken the place of a member that was dropped. `held` is the last view that seated it."""
    stored, others = roster.views.get(me.team), roster.teams.get(me.team, {}).values()
    twin = any((m.rank, m.world_size) == (me.rank, me.world_size) and not m.leaving for m in others)
    if me.leaving or (twin and me.rank is not None):
        return False
    if held is None:
        return me.team != TRAINER or stored is None or not stored.active or me.id in stored.seats
    if me.team != TRAINER:
        heir = dict(enumerate(stored.seats if stored else ())).get(held.seats.index(me.id))
        return heir not in roster.members
    # Once another run has begun or is forming, this rank's weights must never be published again.
    same_run = stored is not None and (stored.origin, stored.run) == (held.origin, held.run)
    newcomers = any(m.id not in held.seats and m.rank is not None and not m.returns for m in others)
    return same_run and not newcomers and not _overtaken(roster, held)


def lacks_only_silent(roster: Roster, view: View) -> bool:
    """Whether the trainer's run could still go on, if the ranks that it has lost came back."""
    if any(roster.members[m].reconfigured != count for m, count in view.whole if m in roster.members):
        return False  # that rank has left its seat by choice
    absent = [roster.departed.get(member) for member, _ in view.whole if member not in view.seats]
    return bool(absent) and all(member is None or member.cause == Cause.SILENT for member in absent)


def _disagreement(member: MemberRecord, other: MemberRecord) -> str | None:
    if member.rank is not None and member.world_size != other.world_size:
        return (
            f"{member.label} has world_size={member.world_size}, but {other.label} has "
            f"world_size={other.world_size}; all must pass the same world size"
        )
    if (member.min_world_size is None) != (other.min_world_size is None):
        return f"{member.label} and {other.label} must both have fixed weights, or both a weights function"
    return None


def next_view(roster: Roster, team: str, new_id: str, now: float, *, may_grow: bool = True) -> View | None:
    """The team's next view, or None if the present one stands. `now` is the wall clock, in seconds."""
    view = roster.views.get(team)
    if view and any(roster.awaited(member) for member in view.members):
        return None
    present = roster.teams.get(team, {}).values()
    if view is None and all(member.world_size > len(present) for member in present):
        return None  # every rank of a large team asks after each arrival
    refused = conflicts(roster, team)
    live = {m.id: m for m in roster.in_order(team) if m.id not in refused and not m.leaving}
    if view is None:
        seats = _full_set(list(live.values()))
        if seats is None:
            return None
        fresh = View(
            new_id, f"{_clock(now):014d}-{new_id}", 0, seats, True, f"all {len(seats)} ranks have joined"
        )
        return _with_run(roster, None, fresh, now) if team == TRAINER else fresh

    kept = tuple(seat if seat in live else None for seat in view.seats)
    if team == TRAINER:
        seats = _full_set(list(live.values())) or tuple(
            seat if seat and live[seat].reconfigured == count else None
            for seat, count in zip(kept, view.reconfigured, strict=True)
        )
    elif not (any(kept) or view.active):
        seats = _full_set(list(live.values())) or kept  # a new generation starts whole
    elif may_grow or kept != view.seats or not view.active:
        seats = _filled(kept, live)
    else:
        seats = kept
    seated = [live[seat] for seat in seats if seat]
    if seats == view.seats and not (team == TRAINER and _outdated(roster, view)):
        return None
    floor = max((m.min_world_size or len(seats) for m in seated), default=1)
    after = replace(
        view,
        id=new_id,
        # A lost successor has had the next number, so the clock supplies one that none has had.
        epoch=max(view.epoch + 1, _clock(now) if restored_key(view) in roster.records else 0),
        seats=seats,
        active=len(seated) >= floor,
        reason=_reason(roster, view, seats, floor),
    )
    return _with_run(roster, view, after, now) if team == TRAINER else after


def _clock(now: float) -> int:
    return int(now * 1000)


def _outdated(roster: Roster, view: View) -> bool:
    """Whether a trainer needs a new view although its seats are the same."""
    return _counts(roster, view.seats) != view.reconfigured or (view.active and _overtaken(roster, view))


def _overtaken(roster: Roster, view: View) -> bool:
    """A later run came and went while this one was cut off, and then the store lost that run's view."""
    return roster.head is not None and roster.head.stamp.run > view.run


def _full_set(members: list[MemberRecord]) -> tuple[str | None, ...] | None:
    by_size: dict[int, dict[int, str]] = {}
    for member in members:
        if member.rank is not None:
            by_size.setdefault(member.world_size, {}).setdefault(member.rank, member.id)
    for size, ranks in by_size.items():
        if len(ranks) == size:
            return tuple(ranks[rank] for rank in range(size))
    return None


def _filled(seats: tuple[str | None, ...], live: dict[str, MemberRecord]) -> tuple[str | None, ...]:
    """Vacant seats go to the members that name them, and then to spares, nearest domain first."""
    filled = list(seats)
    domains = {live[seat].domain for seat in seats if seat}
    waiting = sorted((m for m in live.values() if m.id not in seats), key=lambda m: m.domain not in domains)
    if not any(seats):
        waiting = [member for member in waiting if member.rank is None]
    for member in list(waiting):
        if member.rank is not None and member.world_size == len(seats) and filled[member.rank] is None:
            filled[member.rank] = member.id
            waiting.remove(member)
    # A replacement whose seat a spare has taken is a spare itself.
    spares = iter([member.id for member in waiting if 0 < (member.min_world_size or 0) <= len(seats)])
    return tuple(seat or next(spares, None) for seat in filled)


def _reason(roster: Roster, view: View, seats: tuple[str | None, ...], floor: int) -> str:
    events = []
    for old in view.members:
        if old not in seats:
            member = roster.members.get(old)
            doing = "is leaving" if member and member.leaving else "was reconfigured"
            events.append(f"{member.label} {doing}" if member else roster.fate(old))
    events += [f"{roster.label(new)} has joined" for new in seats if new and new not in view.seats]
    count = sum(seat is not None for seat in seats)
    if 0 < count < floor < len(seats):
        events.append(f"{count} ranks are below min_world_size={floor}")
    return "; ".join(events) or "the ranks were reconfigured"


def _counts(roster: Roster, seats: tuple[str | None, ...]) -> tuple[int, ...]:
    return tuple(roster.members[seat].reconfigured if seat else 0 for seat in seats)


def _seated(view: View) -> tuple[tuple[str, int], ...]:
    return tuple((seat, count) for seat, count in zip(view.seats, view.reconfigured, strict=True) if seat)


def _with_run(roster: Roster, before: View | None, view: View, now: float) -> View:
    """Decide whether the trainer's new view goes on with the run, and with the term, of the one before."""
    view = replace(view, reconfigured=_counts(roster, view.seats))
    head_run = roster.head.stamp.run if roster.head else 0
    veterans: tuple[str, ...] = ()
    if before:
        lost = set(before.members) - set(view.seats)
        # A store that came back empty may have lost the only record that the run had a version.
        doubtful = restored_key(before) in roster.records
        # Once the run has a version, a rank from the one before is as much part of it as any other.
        dispensable = () if head_run == before.run else before.veterans
        view = replace(view, spoiled=before.spoiled or doubtful or not lost <= set(dispensable))
        whole = () if doubtful else _seated(before) if before.active else before.whole
        if not view.active:
            return replace(view, whole=whole)
        view = replace(view, whole=())
        if _seated(view) == whole and not _overtaken(roster, before):
            return replace(view, spoiled=False)  # the very same processes, so the run and the term go on
    if before and not _overtaken(roster, before):
        counts = dict(zip(before.seats, before.reconfigured, strict=True))
        if any(
            count != counts.get(seat, 0) for seat, count in zip(view.seats, view.reconfigured, strict=True)
        ):
            return replace(view, term=before.term + 1, veterans=(), spoiled=False)
        veterans = tuple(member for member in view.members if member in before.seats)
        if not view.spoiled and head_run != before.run:
            # Ranks that restart one by one make one new run, and what the first of them published counts in it.
            return replace(view, veterans=tuple(member for member in veterans if member in before.veterans))
    # The clock keeps runs in order even when the store has lost its records.
    run = max(_clock(now), head_run + 1, before.run + 1 if before else 0)
    return replace(view, run=run, term=view.term + 1, veterans=veterans, spoiled=False)


def ranked(seats: Sequence[str | None]) -> tuple[str, ...]:
    """The last ranks fill the vacancies, so that all the others keep what they hold."""
    count = sum(seat is not None for seat in seats)
    movers = (seat for seat in seats[count:] if seat)
    return tuple(seat or next(movers) for seat in seats[:count])
