"""When a generator rank that is leaving must stay as a source for the rest of its group."""

from .._membership import Holding, MemberRecord, Roster, View


def must_hand_over(roster: Roster, me: MemberRecord, view: View | None, holding: Holding | None) -> bool:
    current = holding is not None and (roster.head is None or roster.head.stamp.run == holding.stamp.run)
    return me.min_world_size is not None and current and view is not None and len(view.members) > 1


def handed_over(roster: Roster, me: MemberRecord) -> bool:
    view, progress = roster.views.get(me.team), roster.progress.get(me.team)
    if view is None or me.id in view.seats:
        return view is None
    return not view.active or bool(
        progress and progress.view == view.id and (progress.staged or progress.applied or progress.setback)
    )
