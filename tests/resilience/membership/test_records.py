"""The stored records, and how steps and the summary add up to each group's progress."""

import math

import pytest
from msgspec.structs import replace

from resilience._membership import transactions
from resilience._membership.records import (
    TRAINER,
    Head,
    Holding,
    MemberRecord,
    Progress,
    Setback,
    Stamp,
    Standing,
    View,
    encode,
)
from resilience._membership.roster import Roster
from resilience._membership.store.base import Put, Record, StoreChanges, Txn
from resilience._membership.store.table import Table
from resilience._membership.summary import Summariser
from transport import ProtocolError

RUN = 1700000000000
# As format 1 wrote them. Never regenerate these: etcd may hold such records when a job is upgraded.
FORMAT_1 = {
    "member/a": (
        "0188a26964a161a47465616da0a472616e6b00aa776f726c645f73697a6501a56c65617365cb4014000000000000a761"
        "646472657373aa31302e302e302e313a31a4686f7374a168ac7265636f6e6669677572656402"
    ),
    "member/b": (
        "018ca26964a162a47465616da167a472616e6bc0aa776f726c645f73697a6502a56c65617365cb3ff8000000000000a7"
        "61646472657373aa31302e302e302e323a32a4686f7374a168a6646f6d61696ea47261636bae6d696e5f776f726c645f"
        "73697a6501a8736574746c696e67c3a76c656176696e67c3a868616e646f76657293a16292cf0000018bcfe5680003c4"
        "0101"
    ),
    "member/c": (
        "0185a26964a163a47465616da167a472616e6b01aa776f726c645f73697a6502a4676f6e65ac6c65667420746865206a6f62"
    ),
    "member/d": (
        "0185a26964a164a47465616da5006e747031a472616e6b02aa776f726c645f73697a6504a87374616e64696e6789a573"
        "65747570c40101a5726f756e6403a76d656574696e67c40102a773746172746564c3a76170706c696564920207a46c6f"
        "7373cb3fe0000000000000a468656c6492920402920302a770656e64696e67920208a5726561647907"
    ),
    "view/": (
        "018ba26964a176a66f726967696ea16fa565706f636804a5736561747392a161c0a6616374697665c3a6726561736f6e"
        "a3776879a372756ecf0000018bcfe56800a47465726d02ac7265636f6e66696775726564920200a87665746572616e73"
        "91a161a773706f696c6564c3"
    ),
    "head": "0183a57374616d7092cf0000018bcfe5680006a7636c6f73696e67c3a866696e6973686564c3",
    "holders": "0181a572616e6b739192a161c40102",
    "progress/g": (
        "0185a476696577a177a76170706c69656492cf0000018bcfe5680003a673746167656492cf0000018bcfe5680003a773"
        "65746261636b9292cf0000018bcfe5680003a26e6fa8686f6c64696e67739193a16292cf0000018bcfe5680003c40101"
    ),
    "progress/h": "0182a476696577a178a76170706c69656492cf0000018bcfe5680003",
    "progress/i": "0182a476696577a179a76170706c69656492cf0000018bcfe5680003",
    "summary": (
        "0183a87265766973696f6e07a5757375616c92cf0000018bcfe5680004a66f746865727381a16892cf0000018bcfe5680005"
    ),
    "+step/i": "0182a46261736507a76170706c69656492cf0000018bcfe5680006",
}


def opened(values):
    roster = Roster()
    roster.apply(StoreChanges(7, {key: Record(value, 7, 7, 0) for key, value in values.items()}))
    return roster


def test_records_of_format_1_still_open():
    roster = opened({key: bytes.fromhex(value) for key, value in FORMAT_1.items()})
    three, four, five, six = (Stamp(RUN, version) for version in range(3, 7))
    standing = Standing(b"\1", 3, b"\2", True, Stamp(2, 7), 0.5, ((4, 2), (3, 2)), Stamp(2, 8), 7)
    assert roster.members == {
        "a": MemberRecord("a", TRAINER, 0, 1, 5.0, "10.0.0.1:1", "h", reconfigured=2),
        "b": MemberRecord(
            "b", "g", None, 2, 1.5, "10.0.0.2:2", "h", "rack", 1, 0, True, True, Holding("b", three, b"\1")
        ),
        "d": MemberRecord("d", "\0ntp1", 2, 4, standing=standing),
    }
    assert roster.fate("c") == "rank 1 of group 'g' left the job"
    assert roster.departed["c"].cause == "left"
    assert roster.views == {
        TRAINER: View("v", "o", 4, ("a", None), True, "why", RUN, 2, (2, 0), ("a",), True)
    }
    assert roster.head == Head(six, (Holding("a", six, b"\2"),), closing=True, finished=True)
    assert roster.progress == {
        "g": Progress("w", four, three, Setback(three, "no"), (Holding("b", four, b"\1"),)),
        "h": Progress("x", five),
        "i": Progress("y", six),
    }


@pytest.mark.parametrize("key", FORMAT_1)
def test_another_format_or_a_damaged_record_is_refused(key):
    value = bytes.fromhex(FORMAT_1[key])
    with pytest.raises(ProtocolError, match="has format 2, and this process reads format 1"):
        opened({key: b"\2" + value[1:]})
    with pytest.raises(ProtocolError, match="is malformed"):
        opened({key: value[:-1]})


class Job:
    """Groups of one, named as their members."""

    def __init__(self, names):
        self.table, self.summariser = Table(1), Summariser()
        for name in names:
            member, view = MemberRecord(name, name, 0, 1), View(name, "", 0, (name,), True, "")
            self.table.commit(Txn({f"member/{name}": Put(encode(member)), f"view/{name}": Put(encode(view))}))

    def roster(self, *, steps):
        roster = Roster()
        roster.apply(self.table.contents())
        roster.learn(self.table.quiet() if steps else {})
        return roster

    def report(self, name, version, **fields):
        """The keys that it wrote."""
        stamp, roster = Stamp(RUN, version), self.roster(steps=True)
        progress = replace(Progress(name, stamp, holdings=(Holding(name, stamp, b""),)), **fields)
        written = self.table.commit(transactions.announce(roster, name, roster.views[name], progress)).records
        assert self.roster(steps=True).progress[name] == progress
        return list(written)

    def summarise(self, now):
        """The versions that a member who sees no steps then knows of."""
        if txn := self.summariser.decide(self.roster(steps=True), now):
            self.table.commit(txn)
        return {
            name: progress.applied.version for name, progress in self.roster(steps=False).progress.items()
        }


def test_steps_are_gathered_until_the_slowest_group_moves_or_their_time_is_up():
    job = Job("abc")
    assert [job.report(name, 1) for name in "abc"] == [["progress/a"], ["progress/b"], ["progress/c"]]
    assert job.report("a", 2) == ["+step/a"]
    assert job.summarise(0) == {"a": 1, "b": 1, "c": 1}
    assert job.summarise(job.summariser.wake) == {"a": 2, "b": 1, "c": 1}
    job.report("b", 3)
    assert job.summarise(5) == {"a": 2, "b": 1, "c": 1}
    job.report("c", 3)
    assert job.summarise(5) == {"a": 2, "b": 3, "c": 3}
    assert job.summariser.wake == math.inf


def test_neither_a_summary_nor_a_step_speaks_for_progress_that_was_stored_after_it():
    job = Job("ab")
    job.report("a", 1)
    job.report("a", 5)
    assert job.summarise(0) == {"a": 5}
    job.report("b", 2)
    assert job.report("a", 3, setback=Setback(Stamp(RUN, 6), "failed")) == ["progress/a"]
    assert job.summarise(0) == {"a": 3, "b": 2}
