"""An inbox's record in the job's store, and how a connection to it starts. Items count from 0 in each outbox."""

from typing import Annotated

import msgspec

from resilience._membership import MemberRecord, Roster, records

KEY = "inbox/"
STATUS = "traffic"
_Count = Annotated[int, msgspec.Meta(ge=0)]
_Name = Annotated[str, msgspec.Meta(max_length=200)]


class InboxRecord(MemberRecord, frozen=True):
    """It has a member's fields, so that it is dialled and asked like one. `team` is its name."""

    @property
    def label(self) -> str:
        return f"inbox {self.team!r}"


class OutboxHello(msgspec.Struct):
    """An outbox's first message, with how many of its items are settled."""

    inbox: _Name  # its id, since another one may have its port by now
    outbox: _Name
    group: _Name
    settled: _Count  # the items before this one have been taken, from this inbox or an earlier one


class Welcome(msgspec.Struct):
    """An inbox's answer, with the item from which to go on."""

    received: _Count  # the item to go on with
    settled: _Count
    max_bytes: _Count


hellos, welcomes = msgspec.msgpack.Decoder(OutboxHello), msgspec.msgpack.Decoder(Welcome)


def find(roster: Roster, name: str) -> InboxRecord | None:
    record = roster.records.get(KEY + name)
    return records.decode(KEY + name, record.value, InboxRecord) if record else None


def inboxes(roster: Roster) -> list[InboxRecord]:
    names = sorted(key.removeprefix(KEY) for key in roster.records if key.startswith(KEY))
    return [inbox for name in names if (inbox := find(roster, name))]
