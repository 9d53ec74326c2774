"""Dumps from before events had a `cause`. Their texts are fixed for good, so the fields can be read from them."""

import re

from resilience._membership import Cause, MemberDump
from transport._runtime.recorder import FAILED

_OF_RANK = re.compile(r"(?:version \d+: )?rank (\d{1,9})(?::| failed to apply it:)")
_QUOTED = re.compile(rf"""{Cause.ERROR}: \w+\(["']?{_OF_RANK.pattern}""")
_KINDS = {
    "the trainer ranks": "dispute",
    "destination has shape": "shape",
    "is published (with|as)|is narrowed|no trainer rank publishes|the destination": "layout",
    "failed to apply it": "apply",
    "silent": "silent",
}


def fill_in(dump: MemberDump) -> None:
    for event in dump.events:
        if event.cause is None and (event.error or (event.kind, event.state) == ("progress", FAILED)):
            event.cause = next(
                (kind for words, kind in _KINDS.items() if re.search(words, event.detail)), None
            )
            if event.kind == "progress":
                event.rank = int(said[1]) if (said := _OF_RANK.match(event.detail)) else 0
        elif event.kind in ("member", "close") and (said := _QUOTED.match(event.detail)):
            rank = event.rank if event.kind == "member" else dump.header.owner.rank
            cause = Cause.ERROR if int(said[1]) == rank else Cause.OTHERS_ERROR
            event.detail = f"{cause}{event.detail.removeprefix(Cause.ERROR.value)}"
