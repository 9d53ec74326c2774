"""Collecting dumps, from a directory or from a running job."""

import contextlib
import time
from dataclasses import dataclass, field
from pathlib import Path

from resilience._membership import (
    Cause,
    MemberDump,
    MemberEvent,
    MemberOwner,
    MemberRecord,
    MemberRecorder,
    Reason,
    Roster,
    Witness,
    fill_in_causes,
    read_dump,
)
from transport._runtime.recorder import MAX_BYTES, SUFFIX

from ..._job import observing, rollouts

NO_ANSWER = Reason(Cause.NO_ANSWER, "does not answer (frozen, cut off, or its host is down)")
_SLACK = 0.5  # seconds by which a dump may be late


@dataclass
class Evidence:
    dumps: list[MemberDump] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    running: set[str] = field(default_factory=set)
    """The owners that were seen to be alive."""
    listed: list[MemberEvent] | None = None
    """What the store says at this moment, if it was asked."""

    def add(self, name: str, data: bytes) -> None:
        try:
            dump = read_dump(data)
        except ValueError as error:
            return self.problems.append(f"{name} was left out: {error}")
        fill_in_causes(dump)
        if not dump.whole:
            self.problems.append(f"{name} is cut off; its newest {len(dump.events)} events were used")
        return self.dumps.append(dump)


def from_directory(path: str, timeout: float) -> Evidence:
    """Dumps lag, each by its own amount. So while some are still being written, wait for one more of each."""
    directory = Path(path)
    if not directory.is_dir():
        raise ValueError(f"{directory} is neither a directory nor a tcp:// or etcd:// URL")
    first = _read(directory)
    before = {dump.header.owner.id: dump.header.now for dump in first.dumps}
    evidence, started = first, time.monotonic()
    due = {d.header.owner.id: d.header.interval + _SLACK for d in first.dumps if not d.header.closed}
    with contextlib.suppress(OSError):  # a file has gone meanwhile
        if time.time() - max((path.stat().st_mtime for path in _files(directory)), default=0) > 600:
            due = {}  # by more than any file server's clock is off
    while any(time.monotonic() - started < min(wait, timeout) for wait in due.values()):
        time.sleep(0.25)
        evidence = _read(directory)
        renewed = [d.header for d in evidence.dumps if d.header.now != before.get(d.header.owner.id)]
        evidence.running = {header.owner.id for header in renewed if not header.closed}
        for header in renewed:
            due.pop(header.owner.id, None)
    if not evidence.dumps:
        why = next(iter(evidence.problems), "set RL_BRIDGE_TRACE_DIR in every process of the job")
        raise LookupError(f"{directory} has no dump that can be read: {why}")
    return evidence


def _files(directory: Path) -> list[Path]:
    return sorted(path for path in directory.rglob(f"*{SUFFIX}") if path.is_file())


def _read(directory: Path) -> Evidence:
    evidence = Evidence()
    for path in _files(directory):
        name = str(path.relative_to(directory))
        try:
            with path.open("rb") as file:
                evidence.add(name, file.read(MAX_BYTES + 1))
        except OSError as error:
            evidence.problems.append(f"{name} was left out: {error.strerror}")
    return evidence


def from_job(url: str, timeout: float) -> Evidence:
    with observing(url, timeout) as (io, observer):

        async def ask() -> tuple[dict[str, MemberRecord], dict[str, bytes], dict[str, str]]:
            await observer.refresh()
            asked = observer.roster.members | {inbox.id: inbox for inbox in rollouts.inboxes(observer.roster)}
            return asked, *await observer.each(asked.values(), lambda member: observer.ask(member, "trace"))

        asked, answers, errors = io.call_blocking(ask)
    roster, evidence = observer.roster, Evidence()
    for member_id, answer in answers.items():
        evidence.add(f"the answer of {asked[member_id].label}", answer)
    evidence.running = {dump.header.owner.id for dump in evidence.dumps}
    silent = []
    for member_id, error in errors.items():
        member = roster.members.get(member_id)
        # One that keeps its lease all the while is alive, and it is this tool that cannot get through.
        if member and member_id in observer.silent and member.lease >= timeout:
            silent.append(member)
        elif member or member_id not in roster.departed:
            evidence.problems.append(f"{(member or asked[member_id]).label} gave no dump: {error}")
    evidence.listed = _listed(roster, silent)
    if not (asked or roster.departed):
        evidence.problems.append(
            "the job has no members; for one that has ended, give its RL_BRIDGE_TRACE_DIR"
        )
    return evidence


def _listed(roster: Roster, silent: list[MemberRecord]) -> list[MemberEvent]:
    """The roster as a member would have recorded it. It speaks for those whom no live member has known."""
    recorder = MemberRecorder(MemberOwner("", ""))
    witness = Witness(recorder, MemberRecord("", "", None, 1))
    witness.connected(roster)
    for member in roster.departed.values():
        witness.note_departure(member, member.reason)
    for member in silent:
        witness.note_departure(member, NO_ANSWER)
    return recorder.events()[::-1]
