"""When being behind becomes a stall. In a healthy job, someone is behind at almost any moment."""

import statistics
from collections.abc import Iterable

from resilience._membership import MemberEvent
from transport._runtime.recorder import CANCELLED, OPEN, TIMEOUT

from .actor import Actor, ending

PATIENCE = 2.0  # seconds, while somebody waits
LONG_PATIENCE = 30.0  # while nobody does
_MARGIN = 3  # times the lag that the same member has shown before


def overdue(seconds: float, lags: list[float], *, deadline: bool, awaited: bool) -> bool:
    if deadline and seconds > _MARGIN * statistics.median_low(lags or [0.0]):
        return True
    return seconds > max(PATIENCE if awaited or deadline else LONG_PATIENCE, _MARGIN * max(lags, default=0.0))


def expired(event: MemberEvent) -> bool:
    """Whether a caller's deadline has passed, its own cancellation included. Polling in short turns has none."""
    gave_up = event.state == CANCELLED and ending(event) - event.start > PATIENCE / 4
    return (event.state == TIMEOUT or gave_up) and not event.repeats


def unanswered(
    actors: Iterable[Actor], kinds: tuple[str, ...], since: float, until: float
) -> list[MemberEvent]:
    """Calls in that span which have not given their callers what they wanted."""
    return [
        event
        for actor in actors
        for event in actor.events(*kinds, until=until)
        if event.state in (OPEN, TIMEOUT, CANCELLED) and min(ending(event), actor.last_sign) > since
    ]


def provably(laggards: list[Actor], until: float) -> tuple[list[Actor], list[Actor]]:
    """Those whose own dumps show where they stood, and those of whom only others can tell."""
    known = [actor for actor in laggards if actor.speaks_for(min(until, actor.gone))]
    return known, [actor for actor in laggards if actor not in known]


def absence(actor: Actor, until: float) -> str:
    """For a member that is blamed on the word of others."""
    if actor.dump and actor.dump.whole:
        return f"; it has written no dump for {until - actor.last_sign:.1f} s, so it may be frozen"
    return "; its own dump is missing or cut off"
