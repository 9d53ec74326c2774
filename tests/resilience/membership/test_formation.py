"""The rules by which teams form, on a real table and with no sockets."""

import itertools

import pytest
from msgspec.structs import replace

from resilience._membership import DIED, SILENT, Holding, Reason, formation, transactions
from resilience._membership.records import TRAINER, Head, MemberRecord, Stamp
from resilience._membership.roster import Roster
from resilience._membership.store.table import Table

_numbers = itertools.count(1)


class Job:
    """A store. After each event, its members write views until the present one stands."""

    def __init__(self, team="g"):
        self.team, self.table = team, Table(next(_numbers) * 1000)

    @property
    def roster(self):
        roster = Roster()
        roster.apply(self.table.contents())
        return roster

    @property
    def view(self):
        return self.roster.views.get(self.team)

    def reform(self, may_grow=True):
        roster = self.roster
        for me in list(roster.members.values())[:1]:
            number = next(_numbers)
            if txn := transactions.reform(roster, me, f"view{number}", 1000.0 + number, may_grow=may_grow):
                assert self.table.commit(txn)
                self.reform(may_grow)
        return self.view

    def join(self, name, rank, size, *, may_grow=True, **fields):
        self.table.commit(
            transactions.register(self.roster, MemberRecord(name, self.team, rank, size, **fields), 0)
        )
        return self.reform(may_grow)

    def start(self, names, **fields):
        return [self.join(name, rank, len(names), **fields) for rank, name in enumerate(names)][-1]

    def kill(self, *names, may_grow=True):
        self.table.commit(transactions.expel(self.roster, names, Reason(DIED.cause, "was killed")))
        return self.reform(may_grow)

    def announce(self, version):
        stamp = Stamp(self.view.run, version)
        txn = transactions.announce(self.roster, TRAINER, self.view, Head(stamp, (Holding("a", stamp, b""),)))
        return bool(txn and self.table.commit(txn))

    def come_back(self, name, before):
        self.table.commit(transactions.restore(before, self.roster, before.members[name], 0))


def test_a_group_forms_once_every_rank_has_joined():
    job = Job()
    assert job.join("c", 2, 3) is None
    assert job.join("a", 0, 3) is None
    view = job.join("b", 1, 3)
    assert (view.members, view.epoch, view.active) == (("a", "b", "c"), 0, True)


def test_a_fixed_group_is_set_aside_until_its_rank_is_replaced():
    job = Job()
    job.start("abc")
    view = job.kill("b")
    assert (view.active, view.reason) == (False, "rank 1 of group 'g' was killed")
    view = job.join("B", 1, 3)
    assert (view.members, view.epoch, view.active) == (("a", "B", "c"), 2, True)


def test_an_elastic_group_shrinks_in_order_down_to_its_floor():
    job = Job()
    job.start("abcd", min_world_size=2)
    view = job.kill("a", "c")
    assert (view.members, view.active) == (("b", "d"), True)
    view = job.kill("d")
    assert not view.active
    assert "below min_world_size=2" in view.reason
    view = job.join("A", 0, 4, min_world_size=2)
    assert (view.members, view.active) == (("A", "b"), True)


@pytest.mark.parametrize(
    ("rank", "size", "floor", "words"),
    [(1, 2, None, "duplicate"), (2, 3, None, "same world size"), (None, 2, 1, "both have fixed weights")],
)
def test_the_later_of_two_that_clash_is_refused(rank, size, floor, words):
    job = Job()
    view = job.start("ab")
    assert job.join("x", rank, size, min_world_size=floor) == view
    refused = formation.conflicts(job.roster, "g")
    assert list(refused) == ["x"]
    assert words in refused["x"][1]


def test_vacancies_go_to_spares_of_the_same_domain_first():
    job = Job()
    job.start("abc", min_world_size=1, domain="near")
    job.join("far", None, 1, min_world_size=1, domain="far")
    job.join("near", None, 1, min_world_size=1, domain="near")
    assert job.kill("b").members == ("a", "near", "c")
    assert job.kill("a").members == ("far", "near", "c")


def test_a_spare_whose_floor_is_above_the_group_does_not_stop_it():
    job = Job()
    job.start("ab", min_world_size=1)
    job.join("spare", None, 1, min_world_size=3)
    view = job.kill("b")
    assert (view.members, view.active) == (("a",), True)


def test_a_loss_takes_effect_at_once_but_growth_waits_for_the_leader():
    job = Job()
    job.start("ab", min_world_size=1)
    assert job.kill("b", may_grow=False).members == ("a",)
    assert job.join("B", 1, 2, min_world_size=1, may_grow=False).members == ("a",)
    assert job.reform().members == ("a", "B")


def test_restarting_one_trainer_rank_starts_a_new_run():
    job = Job(TRAINER)
    old = job.start("ab")
    assert job.kill("b").spoiled
    new = job.join("B", 1, 2)
    assert new.run > old.run
    assert new.term > old.term


@pytest.mark.parametrize("published", [False, True])
def test_ranks_that_restart_in_turn_share_a_run_unless_it_has_had_a_version(published):
    job = Job(TRAINER)
    job.start("ab")
    job.kill("a")
    halfway = job.join("A", 0, 2)
    assert not published or job.announce(1)
    job.kill("b")
    view = job.join("B", 1, 2)
    assert (view.run != halfway.run, view.term != halfway.term) == (published, published)


def test_reconfiguring_keeps_the_run_and_starts_a_term():
    job = Job(TRAINER)
    old = job.start("ab")
    job.kill("a")
    new = job.join("b", 0, 1, reconfigured=1)
    assert (new.members, new.run, new.term) == (("b",), old.run, old.term + 1)


def test_a_trainer_of_another_size_forms_beside_what_is_left_of_the_last():
    job = Job(TRAINER)
    old = job.start("ab")
    job.kill("a")
    new = job.start("xyz")
    assert new.members == ("x", "y", "z")
    assert new.run > old.run


def test_nobody_is_dropped_while_members_come_back_to_an_empty_store():
    old, job = Job(), Job()
    view, before = old.start("ab", min_world_size=1), old.roster
    job.table.commit(transactions.restore(before, job.roster, replace(before.members["a"], settling=True), 0))
    assert job.reform() == view
    assert transactions.verdict(before, job.roster, before.members["b"], stalled=False) is None


def test_an_epoch_that_the_store_has_lost_is_not_used_again():
    old, job = Job(), Job()
    old.start("abc", min_world_size=1)
    behind = old.roster
    old.kill("c")
    lost, ahead = old.view, old.roster
    job.come_back("a", behind)
    assert job.reform().epoch > lost.epoch
    assert transactions.verdict(ahead, job.roster, ahead.members["b"], stalled=False) == SILENT


def test_a_group_is_not_displaced_by_its_predecessor_coming_back_first():
    first, second, job = Job(), Job(), Job()
    first.start("a")
    view = second.start("b")
    job.come_back("a", first.roster)
    assert transactions.verdict(second.roster, job.roster, second.roster.members["b"], stalled=False) is None
    job.come_back("b", second.roster)
    assert job.reform() == view


def test_a_trainer_that_was_overtaken_cannot_turn_the_head_back():
    first, second, job = Job(TRAINER), Job(TRAINER), Job(TRAINER)
    first.start("a")
    later = second.start("b")
    second.announce(5)
    job.come_back("a", first.roster)
    job.table.commit(transactions.restore(second.roster, job.roster, MemberRecord("reader", "g", 0, 1), 0))
    assert not job.announce(9)
    assert job.reform().run > later.run
    assert job.announce(9)
