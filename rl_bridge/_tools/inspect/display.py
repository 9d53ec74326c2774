"""The output of `status` and `verify` for people. Every cell passes through `plain`, and none is markup."""

from collections.abc import Iterator, Sequence

from rich.cells import cell_len
from rich.filesize import decimal

from ..._job import plain
from .comparison import Result
from .status import InboxStatus, Status


def status_lines(status: Status) -> list[str]:
    lines = ["no complete version yet" if status.version is None else f"version {status.version}"]
    if not status.members:
        lines += ["", "the job has no members"]
    lines += _table(
        ("GROUP", "ROLE", "STATE", "DEGREE", "EPOCH", "VERSION", "LAG", ""),
        [
            (
                g.group or "(trainer)",
                g.role,
                g.state,
                g.world_size,
                g.epoch,
                g.version,
                g.lag,
                g.trouble or "",
            )
            for g in status.groups
        ],
    )
    lines += _table(
        ("GROUP", "RANK", "STATE", "ADDRESS", "VERSION", "BACKENDS", "SEND", "FETCH", ""),
        [
            (
                *(m.group or "(trainer)", m.rank, "NO ANSWER" if m.error else m.state, m.address, m.version),
                *(",".join(m.backends) or None, _rate(m.send_rate), _rate(m.fetch_rate), m.error or ""),
            )
            for m in status.members
        ],
    )
    lines += _table(
        ("INBOX", "GROUP", "OUTBOXES", "VERSION", "WAITING", "TAKEN", "REFUSED", "RECEIVED", ""),
        [row for inbox in status.inboxes for row in _inbox_rows(inbox)],
    )
    return lines + _table(
        ("DROPPED", "RANK", "WHEN", "REASON"),
        [(d.group or "(trainer)", d.rank, _ago(d.seconds_ago), d.reason) for d in status.drops],
    )


def _inbox_rows(inbox: InboxStatus) -> list[Sequence[object]]:
    return [
        (inbox.name, group, t.outboxes, t.version, t.waiting, t.taken, t.refused, decimal(t.bytes), "")
        for group, t in inbox.groups.items()
    ] or [
        (inbox.name, *[None] * 7, f"NO ANSWER: {inbox.error}" if inbox.error else "no outbox has connected")
    ]


def verify_lines(result: Result) -> Iterator[str]:
    for rank in result.ranks:
        who = "a spare" if rank.rank is None else f"rank {rank.rank}"
        who, version = f"{who} of group {rank.group!r}", f"version {' or '.join(map(str, rank.versions))}"
        if rank.verdict == "ok":
            yield f"ok          {who} holds {version if rank.versions else 'no elements'}"
        for name in rank.differs:
            why = " on every trainer rank: their copies differ" * (name in rank.copies_differ)
            yield f"DIFFERS     {who}: {name!r} is not {version}{why}"
        if rank.reason:
            yield plain(f"UNVERIFIED  {who}: {rank.reason}")
    for reason in result.reasons:
        yield plain(f"UNVERIFIED  {reason}")
    good = sum(rank.verdict == "ok" for rank in result.ranks)
    yield f"{result.verdict}: {good} of {len(result.ranks)} generator ranks match what was published"


def _table(heading: Sequence[str], rows: Sequence[Sequence[object]]) -> list[str]:
    """Never cut or wrapped, so that a row can be found with grep."""
    if not rows:
        return []
    cells = [["-" if value is None else plain(str(value)) for value in row] for row in (heading, *rows)]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    padded = (
        [c + " " * (width - cell_len(c)) for c, width in zip(row, widths, strict=True)] for row in cells
    )
    return ["", *("  ".join(row).rstrip() for row in padded)]


def _rate(rate: float | None) -> str | None:
    return None if rate is None else f"{decimal(round(rate))}/s"


def _ago(seconds: float | None) -> str | None:
    if seconds is None:
        return None
    size, unit = (3600, "h") if seconds >= 7200 else (60, "min") if seconds >= 120 else (1, "s")
    return f"{seconds / size:.0f} {unit} ago"
