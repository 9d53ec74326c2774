"""How the groups' progress reaches everyone in a number of messages that is linear in the size of the job.

A group that has only moved on to a later version writes a step, which nobody watches but the job's first member. That
one writes a summary of them all, which everybody watches.
"""

import math
from collections import Counter

from .records import SUMMARY, Stamp, Summary, encode
from .roster import Roster
from .store import Put, Txn

_DELAY_PER_MEMBER, _LONGEST_DELAY = 0.001, 1.0


class Summariser:
    """Decides when the first member writes the summary. It is asked after every change, and at `wake`."""

    def __init__(self) -> None:
        self.wake = math.inf
        self._since = math.inf

    def decide(self, roster: Roster, now: float) -> Txn | None:
        applied = {team: progress.applied for team, progress in roster.progress.items() if progress.applied}
        told = {team: roster.summarised(team) or stamp for team, stamp in applied.items()}
        self.wake = math.inf
        if applied == told:
            self._since = math.inf
            return None
        # Waits end when the slowest group moves, which it does once for a version. Other news can be gathered.
        running = [team for team, stamp in applied.items() if _running(roster, team, stamp)]
        urgent = running and min(applied[team] for team in running) > min(told[team] for team in running)
        self._since = min(self._since, now)
        due = self._since + min(len(roster.members) * _DELAY_PER_MEMBER, _LONGEST_DELAY)
        if now < due and not urgent:
            self.wake = due
            return None
        self._since = math.inf
        usual = Counter(applied.values()).most_common(1)[0][0]
        others = {team: stamp for team, stamp in applied.items() if stamp != usual}
        return Txn(
            {SUMMARY: Put(encode(Summary(roster.revision, usual, others)))}, roster.revisions([SUMMARY])
        )


def _running(roster: Roster, team: str, applied: Stamp) -> bool:
    view, setback = roster.views.get(team), roster.progress[team].setback
    return bool(view and view.active and team in roster.teams and not (setback and setback.stamp > applied))
