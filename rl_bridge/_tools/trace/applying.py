"""Generator ranks that have not applied the newest complete version."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from resilience._membership import TRAINER, Cause, MemberEvent, Stamp
from transport._runtime.recorder import DONE, FAILED

from .actor import Actor, Finding, ending, stamp_of
from .story import Story
from .timeouts import PATIENCE, absence, expired, overdue, provably, unanswered

_NONE = Stamp(-1, -1)


@dataclass(frozen=True)
class _Lag:
    """A group's hindmost ranks, and the first version that they lack."""

    cohort: list[Actor]
    laggards: list[Actor]
    stamp: Stamp
    head: Stamp
    since: float
    until: float
    deadline: bool
    awaited: bool


def unapplied(story: Story) -> Iterator[Finding]:
    excused = story.excused_from(TRAINER)
    for team in story.groups:
        cohort, vacant = story.cohort(team)
        until = min(excused, story.excused_from(team), max((a.gone for a in cohort), default=math.inf))
        if vacant:
            yield from _vacancies(cohort, vacant, until)
        elif cohort and (lag := _lag(story, cohort, until)):
            yield from _stalled(story, lag)


def _vacancies(cohort: list[Actor], vacant: list[int], until: float) -> Iterator[Finding]:
    since = max((actor.joined for actor in cohort), default=until)
    asks = unanswered(cohort, ("ask",), since, until)
    if cohort and overdue(until - since, [], deadline=any(map(expired, asks)), awaited=bool(asks)):
        for rank in vacant:
            absent = Actor("", cohort[0].team, rank, 0, since)
            yield Finding(absent, since, f"{absent.label} never joined, so its group cannot form")


def _lag(story: Story, cohort: list[Actor], until: float) -> _Lag | None:
    head, level = story.head(until), min(actor.level or _NONE for actor in cohort)
    if head is None or level >= head:
        return None
    stamp = min(stamp for stamp in story.completed if stamp > level)
    since = max(story.completed[stamp], *(actor.joined for actor in cohort))
    laggards = [actor for actor in cohort if (actor.level or _NONE) == level]
    calls = [
        e
        for e in unanswered(story.trainers, ("wait", "wait_for", "linger"), since, until)
        if (cohort[0].team in e.names or (e.kind != "wait_for" and not e.names))
        and (e.version is None or (level < Stamp(e.run or head.run, e.version) <= head))
    ]
    # The others in its group count too, unless they ask for a version that does not exist.
    calls += [e for e in unanswered(cohort, ("ask",), since, until) if (e.version or 0) <= head.version]
    deadline = any(map(expired, calls)) or any(actor.cause == Cause.OVERDUE for actor in cohort)
    return _Lag(cohort, laggards, stamp, head, since, until, deadline, bool(calls))


def _stalled(story: Story, lag: _Lag) -> Iterator[Finding]:
    since, until = lag.since, lag.until
    known, unknown = provably(lag.laggards, until)
    fetches = {a: e for a in known if (e := a.last("fetch", until=until)) and ending(e) > since}
    if stuck := {a: e for a, e in fetches.items() if ending(e) > until or e.state == FAILED}:
        yield from _unfetched(story, lag, stuck)
        return
    fetching = max((ending(e) - max(e.start, since) for e in fetches.values()), default=0.0)
    idle = [a for a in known if not _asks(a, lag)]
    if left := [a for a in lag.cohort if a.gone < until]:
        idle = [min(left, key=lambda a: a.gone)] if lag.awaited and not _ahead(left, lag) else idle
    suspects = idle or unknown
    virgin = all(actor.level is None for actor in suspects)
    ended = all(actor.gone <= story.end for actor in lag.cohort)
    if ended and not (lag.deadline or virgin):
        return  # a group may leave without the last version
    # One that was there for a version, and has left without ever asking for any, had all the time there was.
    missed = (
        ended and virgin and since == story.completed[lag.stamp] and not any(a.last("ask") for a in known)
    )
    lags = [at - story.completed[s] for a in suspects for s, at in _first_times(a) if s in story.completed]
    deadline, awaited = lag.deadline or missed, lag.awaited or virgin
    if not overdue(until - since - fetching, lags, deadline=deadline, awaited=awaited):
        return
    if not idle and not provably([*story.trainers, *lag.cohort], until)[0]:
        return  # nobody would have noted it if they had applied
    never = f"never applied version {lag.stamp.version}"
    if not idle and len(unknown) > 1 and not lag.cohort[0].speaks_for(until):
        group = Actor("", unknown[0].team, None, 0, since)
        yield Finding(group, since, f"group {group.team!r} {never}; its dumps do not say which rank")
        return
    for actor in suspects:
        why = _doing(actor, lag) if idle else absence(actor, until)
        yield Finding(actor, since, f"{actor.label} {never} in {until - since:.1f} s{why}")


def _ahead(left: list[Actor], lag: _Lag) -> bool:
    """Whether those who left had done their part, and so have only given up on the laggards."""
    return all(actor not in lag.laggards or _asks(actor, lag) for actor in left)


def _first_times(actor: Actor) -> list[tuple[Stamp, float]]:
    """But for a version that was older than the member, whose wait was not its own."""
    times = {stamp: at for at, stamp in sorted(actor.reached, reverse=True)}
    return sorted(times.items())[1:]


def _asks(actor: Actor, lag: _Lag) -> bool:
    """Whether it has done its part, and waits for its group."""
    call = actor.waits(lag.until)
    if call is None or call.kind != "ask" or ending(call) < lag.since:
        return False
    # One that holds out for a later version is at fault only when the trainer waits for it first.
    return (call.version or 0) <= lag.head.version or not lag.awaited


def _doing(actor: Actor, lag: _Lag) -> str:
    call, fetch = actor.last("ask", "apply", "discard", until=lag.until), actor.last("fetch", until=lag.until)
    if actor.gone < lag.until:
        return ": it left the job while its group went on"
    if call and ending(call) > lag.since:
        if call.kind == "apply" and ending(call) > lag.until:
            return ": it is stuck in apply(), or in its on_apply hook"
        if call.kind == "discard":
            return ": it discards what it has fetched"
        if call.kind == "ask" and call.state != DONE:
            return f": it waits for min_version={call.version}, and the trainer waits for it"
    if fetch and fetch.state == DONE and stamp_of(fetch) >= lag.stamp:
        return f": version {fetch.version} is staged, and it has not called apply() or sync()"
    return ": it has not called sync(), fetch() or poll()"


def _unfetched(story: Story, lag: _Lag, stuck: dict[Actor, MemberEvent]) -> Iterator[Finding]:
    """The bytes do not arrive. That is the rank's fault only if nothing is wrong with its sources."""
    trainers = story.cohort(TRAINER)[0]
    for actor, fetch in stuck.items():
        waited = lag.until - max(fetch.start, lag.since)
        if any(a.gone < min(ending(fetch), lag.until) for a in trainers):
            continue
        stopped = [a for a in trainers if a.stopped_by(lag.until)]
        for trainer in stopped if waited > PATIENCE else ():
            reason = f"{trainer.label} does not serve version {fetch.version}{absence(trainer, lag.until)}"
            yield Finding(trainer, fetch.start, reason)
        if not stopped and (lag.deadline or (fetch.state == FAILED and waited > PATIENCE)):
            how = fetch.detail if fetch.state == FAILED else f"it was still at it after {waited:.1f} s"
            reason = f"{actor.label} could not fetch version {fetch.version}: {how}"
            yield Finding(actor, fetch.start, reason, weak=True)
