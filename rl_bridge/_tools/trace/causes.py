"""Sorting what went wrong into first causes, what followed from them, and what has been put right since."""

import math
import re
from dataclasses import dataclass, field

from resilience._membership import TRAINER, TRAINING, Cause
from transport._runtime.recorder import FAILED, TIMEOUT

from .actor import CALLS, Actor, Finding, ending
from .applying import unapplied
from .failures import failures, losses
from .publishing import unpublished
from .slowness import slowness
from .story import Story

_UNNAMED = re.compile(r"generator-[0-9a-f]{8}")
_SWEEP_STEP, _SWEEP = 0.4, 5.0  # a launcher that stops a job takes this long for one process, and for all
_AT_ONCE = 0.02
_ENDS = ("died", "frozen", "error", "cut off")


@dataclass
class Case:
    """One job, and what was found in it."""

    story: Story
    first: list[Finding] = field(default_factory=list)
    followed: list[Finding] = field(default_factory=list)
    healed: list[Finding] = field(default_factory=list)
    stopped: list[Finding] = field(default_factory=list)  # with the whole job


def judge(story: Story) -> Case:
    direct = [*failures(story), *slowness(story)]
    # A rank that cannot get or take a version holds up its whole group, which is no fault of the others.
    explained = {finding.actor.team for finding in direct}
    stalls = [f for f in (*unpublished(story), *unapplied(story)) if not explained & {f.actor.team, TRAINER}]
    found, result = [*direct, *stalls, *losses(story)], Case(story)
    duplicates = [f for f in found if f.actor.duplicate]  # they cause nothing, and nothing mends them
    for finding in sorted((f for f in found if not f.actor.duplicate), key=lambda f: (f.weak, f.time)):
        if any(_same(finding.actor, other.actor) and _repeats(finding, other) for other in result.first):
            continue
        if _healed(story, finding.actor):
            if finding.kind != "symptom" and not any(finding.actor is f.actor for f in result.healed):
                result.healed.append(finding)
        elif finding.kind == "symptom" or any(_follows(story, finding, cause) for cause in result.first):
            result.followed.append(finding)
        elif finding.kind == "died" and not result.first and _swept(result, finding):
            result.stopped.append(finding)
        else:
            result.first.append(finding)
    # Of two things that one member did, its end says more than its having been late.
    for index, cause in enumerate(result.first):
        end = next((f for f in result.followed if f.actor is cause.actor and f.kind == "frozen"), None)
        if end and cause.kind in ("stall", "slow"):
            result.first[index] = end
            result.followed.remove(end)
    result.first += duplicates
    return result


def _same(a: Actor, b: Actor) -> bool:
    return a is b or ((a.team, a.rank) == (b.team, b.rank) and (a.rank is not None or a.id == b.id))


def _repeats(finding: Finding, other: Finding) -> bool:
    return finding.kind == other.kind or finding.kind not in (*_ENDS, "symptom")


def _healed(story: Story, actor: Actor) -> bool:
    """Whether it is gone, and another has taken its place and done the work since."""
    peers = [a for a in story.teams[actor.team] if a is not actor]
    heirs = [a for a in peers if a.rank == actor.rank and a.rank is not None]
    views = story.views[actor.team]
    if had := [view for view in views if actor.id in view.names]:
        before = set(had[-1].names)
        later = [v for v in views if v.start > had[-1].start]
        whole = [v for v in later if len(v.names) >= len(before) or before.isdisjoint(v.names)]
        heirs += [a for a in peers if a.id not in before and any(a.id in view.names for view in whole)]
    if _UNNAMED.fullmatch(actor.team):
        heirs += [a for a in story.actors.values() if _UNNAMED.fullmatch(a.team) and a.joined > actor.gone]
    if actor.team.startswith(TRAINING):
        return any(heir.gone > actor.gone for heir in heirs)
    return any(at > actor.gone for heir in heirs for at, _ in heir.reached)


def _follows(story: Story, finding: Finding, cause: Finding) -> bool:
    actor, other, delay = finding.actor, cause.actor, finding.time - cause.time
    if finding.weak:
        return not (cause.weak and cause.actor.team == actor.team)
    if finding.kind not in _ENDS:
        return False
    if _same(actor, other):
        return True
    # Unless a team is elastic, its launcher or its collectives end all of its ranks together.
    bound = actor.team == other.team and not story.elastic(actor.team)
    if finding.kind == "error":
        return actor.team == other.team or actor.shares_process(other) or actor.last_work < cause.time
    if finding.kind == cause.kind == "frozen" and delay < actor.lease / 2:
        return False
    if finding.kind == cause.kind == "died":
        if delay < _SWEEP_STEP and actor.shares_process(other):
            return False
        if delay < (_AT_ONCE if bound else _SWEEP_STEP) and _outlived(story, finding.time):
            return False
    last = actor.last(*CALLS)
    crashed = finding.kind == "died" and last is not None and last.state in (FAILED, TIMEOUT)
    torn_down = not story.running and story.end - actor.gone < _SWEEP
    return bound or crashed or (torn_down and story.last_work < finding.time)


def _outlived(story: Story, time: float) -> bool:
    """Whether some member got through the deaths around that time."""
    deaths = sorted(
        a.gone for a in story.actors.values() if time <= a.gone < math.inf and a.cause == Cause.DIED
    )
    for death in deaths:
        time = death if death - time < _SWEEP_STEP else time
    closed = any(a.dump and a.dump.header.closed and a.gone > time for a in story.actors.values())
    return story.running or closed or story.end - time > _SWEEP_STEP


def _swept(case: Case, death: Finding) -> bool:
    """Whether it was only the first to go when the job was over, or was being stopped as a whole."""
    if case.stopped and death.time - case.stopped[-1].time < _SWEEP_STEP:
        return True
    story, trainers = case.story, case.story.trainers
    calls = (e for a in story.actors.values() for e in a.events("publish", "apply", "wait", "ask"))
    if any(death.time < ending(e) < math.inf and e.error != "RunFinished" for e in calls):
        return False
    over = bool(trainers) and all(a.gone < death.time and a.cause != Cause.DIED for a in trainers)
    done = death.actor.generates and over and death.actor.level == story.head(story.end)
    return done or not _outlived(story, death.time)
