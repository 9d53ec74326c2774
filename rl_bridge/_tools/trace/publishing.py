"""Trainer ranks that have not published."""

import itertools
import math
from collections.abc import Iterator

from resilience._membership import TRAINER, MemberEvent
from transport._runtime.recorder import DONE, FAILED

from .actor import Actor, Finding, ending
from .story import Story
from .timeouts import absence, expired, overdue, provably, unanswered


def unpublished(story: Story) -> Iterator[Finding]:
    until, (cohort, vacant) = story.excused_from(TRAINER), story.cohort(TRAINER)
    run = 0 if vacant else story.run or max((stamp.run for stamp in story.completed), default=0)
    calls = {actor: _publishes(story, actor, run, until) for actor in cohort}
    heard = {a: [s.version for _, s in a.reached if s.run == run] for a in cohort}
    # A rank that trades with others stays inside `publish` until they call it too.
    for counted in calls, {a: [e for e in calls[a] if e.state == DONE] for a in cohort}:
        levels = {a: max([e.version or 0 for e in counted[a]] + heard[a], default=-1) for a in cohort}
        laggards = [a for a in cohort if levels[a] == min(levels.values()) < max(levels.values())]
        if laggards or vacant:
            yield from _behind(story, laggards if not vacant else [], vacant, calls, levels, until)
            return
    yield from _idle(story, cohort, calls, max(levels.values(), default=-1), until)


def _publishes(story: Story, actor: Actor, run: int, until: float) -> list[MemberEvent]:
    """Those of the present run. A call that has not ended, or came before the run, does not know its number."""
    views, began = [v for v in story.views[TRAINER] if actor.id in v.names], -math.inf
    if views and views[0].run != run:
        began = next((v.start for v in views if v.run == run), until)
    calls = [e for e in actor.events("publish", until=until) if e.state != FAILED]
    return [e for e in calls if e.run == run or (e.run is None and ending(e) >= began)]


def _behind(
    story: Story,
    laggards: list[Actor],
    vacant: list[int],
    calls: dict[Actor, list[MemberEvent]],
    levels: dict[Actor, int],
    until: float,
) -> Iterator[Finding]:
    level = levels[laggards[0]] if laggards else -1
    ahead = [e for a in calls if a not in laggards for e in calls[a] if (e.version or 0) > level]
    since = min((e.start for e in ahead), default=max(a.joined for a in calls))
    version = min((e.version or 0 for e in ahead), default=max(levels.values()))
    others = [a for a in story.actors.values() if a not in laggards]
    waiting = unanswered(others, ("wait", "publish", "ask"), since, until)
    waiting = [e for e in waiting if e.kind != "wait" or (e.version or 0) > level]
    over = all(a.gone <= until for a in calls if a not in laggards) and bool(ahead)
    walked_out = [a for a in laggards if a.gone <= until and a.loss is None]
    deadline = over or bool(walked_out) or any(map(expired, waiting))
    first = {e.version: e.start for e in sorted((e for a in calls for e in calls[a]), key=lambda e: -e.start)}
    lags = [ending(e) - first[e.version] for a in laggards for e in calls[a] if e.state == DONE]
    if not overdue(until - since, [] if over else lags, deadline=deadline, awaited=bool(ahead or waiting)):
        return
    what = f"version {version}" if version >= 0 else "a version"
    for rank in vacant:
        absent = Actor("", TRAINER, rank, 0, since)
        yield Finding(absent, since, f"{absent.label} never joined, and so never published {what}")
    known, unknown = provably(laggards, until)
    # The first rank hears from every other. Without its dump, all that is known is that one of these is behind.
    if not known and len(unknown) > 1 and not next(iter(calls)).speaks_for(until):
        reason = f"one of trainer ranks {[a.rank for a in unknown]} never published {what}; their dumps are missing"
        yield Finding(Actor("", TRAINER, None, 0, since), since, reason)
        return
    for actor in known or unknown:
        reason = (
            f"{actor.label} never published {what}, which the other ranks had {until - since:.1f} s before"
        )
        call = actor.waits(until)
        if actor in walked_out:
            reason += "; it left the job instead"
        elif call:
            reason += f"; it is held up in {call.kind}()"
        elif actor in unknown:
            reason += absence(actor, until)
        yield Finding(actor, since, reason, weak=bool(call and call.kind != "publish"))


def _idle(
    story: Story, cohort: list[Actor], calls: dict[Actor, list[MemberEvent]], level: int, until: float
) -> Iterator[Finding]:
    """All ranks are level, and generators want more. That is how a healthy job looks during a step."""
    if any(a.last("finish") or ((call := a.waits(until)) and call.kind != "publish") for a in cohort):
        return
    if level >= 0:
        until = min([until, *(a.gone for a in cohort)])
    times = sorted(ending(e) for a in cohort[:1] for e in calls[a] if e.state == DONE)
    since = max(times + [a.joined for a in cohort] + list(story.completed.values()), default=-math.inf)
    generators = [a for a in story.actors.values() if a.generates]
    asks = {a: e for a in generators if (e := a.waits(until)) and e.kind == "ask" and ending(e) > since}
    head = story.head(until)
    asks = {a: e for a, e in asks.items() if not head or (a.level == head or (e.version or 0) > head.version)}
    if not asks:
        return
    since = max(since, min(e.start for e in asks.values()))
    # Running into a timeout is also how many loops end, so it counts only if it named a version or was fatal.
    deadline = any(
        expired(e) and (level < 0 or e.version is not None or a.why.left_on == "TimeoutError")
        for a, e in asks.items()
    )
    gaps = [b - a for a, b in itertools.pairwise(times)]
    if overdue(until - since, gaps, deadline=deadline, awaited=level < 0):
        what = "any version" if level < 0 else f"a version after {level}"
        known = provably(cohort, until)[0]  # the first rank's dump speaks for all
        for actor in known if known and cohort[0] not in known else cohort:
            reason = f"{actor.label} never published {what}, and generators have waited {until - since:.1f} s"
            yield Finding(actor, since, reason, weak=True)
        if not cohort and not story.completed:
            reason = f"no trainer rank has joined, and generators have waited {until - since:.1f} s"
            yield Finding(Actor("", TRAINER, None, 0, since), since, reason, weak=True)
