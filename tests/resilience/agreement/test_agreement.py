"""The rules by which ranks agree on versions, with messages that arrive at once."""

import math

import pytest

from resilience._agreement.availability import Catalog
from resilience._agreement.follower import Follower
from resilience._agreement.leader import Leader
from resilience._agreement.messages import Failure, Fault, Outcome, Phase
from resilience._agreement.trainer import Counter, Published, Tally
from resilience._membership.records import Head, Holding, Stamp, View


def view_of(names, run=0):
    return View(f"view-{names}", "origin", 0, tuple(names), True, "", run=run)


class Group:
    def __init__(self, names):
        self.now, self.ranks, self.unfetchable, self.fetches = 0.0, {}, {}, []
        self.catalog = Catalog(None, False, False, {})
        self.enter(names)

    def enter(self, names):
        grown = self.ranks.keys() <= set(names)
        self.ranks = {name: self.ranks.get(name) or Follower() for name in names}
        self.leader = Leader(view_of(names), lease=1.0)
        for follower in self.ranks.values():
            follower.enter(view_of(names).id, grown=grown)
        self.talk()

    def publish(self, *versions, run=1, holder="trainer"):
        stamps = [Stamp(run, version) for version in versions]
        held = {stamp: (Holding(holder, stamp, b""),) for stamp in stamps}
        self.catalog = Catalog(Head(stamps[0], held[stamps[0]]), True, False, held)
        self.talk()

    def talk(self, deaf=""):
        for _ in range(12):
            statuses = {name: follower.status for name, follower in self.ranks.items()}
            order = self.leader.decide(self.now, statuses, self.catalog, paused=False)
            for name, follower in self.ranks.items():
                if name not in deaf:
                    follower.hear(order)
                    if order.phase is Phase.FETCH and follower.status.fetched != order.round:
                        self.fetches.append(order.stamp.version)
                        follower.fetched(order.round, self.unfetchable.get(order.stamp.version))

    def sync(self, name, min_version=None, outcome=Outcome.APPLIED):
        """The version that the call returns, or None if it is still waiting."""
        self.ranks[name].ask(min_version)
        self.talk()
        return self._use(name, self.ranks[name].answer(), outcome)

    def poll(self, name):
        return self._use(name, self.ranks[name].poll(), Outcome.APPLIED)

    def _use(self, name, offer, outcome):
        if offer and offer.round:
            self.ranks[name].settle(offer, outcome, "no memory" if outcome is Outcome.FAILED else "")
        self.talk()
        return offer and offer.stamp.version


@pytest.fixture
def group():
    """Two ranks that have version 1."""
    group = Group("ab")
    group.publish(1)
    assert [group.sync(name) for name in "ab"] == [1, 1]
    return group


def test_nothing_is_offered_until_every_rank_has_staged_it():
    group = Group("ab")
    group.publish(1)
    group.ranks["a"].ask(None)
    group.talk(deaf="b")
    assert group.ranks["a"].answer() is None
    group.talk()
    assert group.ranks["a"].answer().stamp.version == 1


def test_the_nth_poll_is_the_same_on_a_rank_that_lags(group):
    ahead = [group.poll("a") for _ in range(3)]
    group.publish(2)
    ahead.append(group.poll("a"))
    assert ahead == [group.poll("b") for _ in range(4)] == [None, None, None, 2]


def test_the_nth_sync_is_the_same_on_a_rank_that_lags_by_a_whole_offer(group):
    ahead = [group.sync("a", 1)]
    group.publish(2)
    ahead += [group.sync("a", 1), group.sync("a", 1)]
    assert ahead == [group.sync("b", 1) for _ in range(3)] == [1, 2, 2]


@pytest.mark.parametrize(("names", "expected"), [("abc", 1), ("bc", 2)])
def test_a_lagging_rank_is_owed_its_answer_after_a_growth_but_not_after_a_loss(group, names, expected):
    assert group.sync("a", 1) == 1
    group.publish(2)
    group.enter(names)
    assert group.sync("b", 1) == expected


def test_a_newcomer_does_not_have_to_catch_up_with_the_polls_of_a_spare(group):
    group.ranks |= {"s": Follower(), "n": Follower()}
    for _ in range(50):
        group.ranks["s"].poll()
    group.enter("absn")
    assert [group.poll(name) for name in "absn"] == [1, 1, 1, 1]


def test_a_call_that_is_taken_back_is_answered_again(group):
    group.publish(2)
    assert group.poll("a") is None
    offer = group.ranks["a"].poll()
    group.ranks["a"].take_back()
    assert offer.stamp.version == 2
    assert group.ranks["a"].poll() == offer


def test_taking_back_a_poll_of_the_last_view_does_not_hide_the_next_offer(group):
    assert group.poll("a") is None
    group.enter("a")
    group.ranks["a"].take_back()
    assert [group.poll("a"), group.poll("a")] == [None, 1]


def test_a_failed_apply_is_told_to_all_and_mended_by_the_next_sync(group):
    group.publish(2)
    assert [group.sync("a"), group.sync("a", 1)] == [2, 2]
    group.sync("b", outcome=Outcome.FAILED)
    assert group.ranks["a"].order.trouble == "version 2: rank 1 failed to apply it: no memory"
    assert group.sync("b", 1) == 2, "what the other rank was told does not hold for this one"


def test_trouble_outlasts_a_growth(group):
    group.publish(2)
    group.sync("a", outcome=Outcome.DISCARDED)
    group.sync("b")
    group.enter("abc")
    assert "only some ranks applied it" in group.ranks["b"].order.trouble


def test_a_new_run_is_followed_although_its_numbers_went_back(group):
    group.publish(0, run=2)
    assert [group.sync(name, 0) for name in "ab"] == [0, 0]


def test_a_run_that_is_superseded_at_the_fence_is_not_offered(group):
    group.publish(2)
    group.ranks["a"].ask(None)
    group.talk(deaf="b")
    group.ranks["b"].fetched(group.leader.order.round, None)
    group.talk(deaf="b")
    assert group.leader.order.phase is Phase.FENCE
    group.publish(0, run=2)
    assert group.ranks["a"].answer().stamp == Stamp(2, 0)


def test_a_version_that_nobody_has_whole_is_given_up_until_its_holders_change():
    group = Group("a")
    group.unfetchable[2] = Failure(Fault.GONE, "half of it is missing")
    group.publish(2, 1)
    answers = [group.poll("a")]
    for _ in range(30):
        group.now += 0.2
        answers.append(group.poll("a"))
    assert [answer for answer in answers if answer] == [1]
    assert (group.fetches.count(1), group.leader.wake) == (1, math.inf)
    assert group.leader.progress.setback.stamp.version == 2
    group.unfetchable.clear()
    group.publish(2, holder="replica")
    assert group.poll("a") == 2


def published(*versions):
    return Published(tuple((version, b"") for version in versions))


def test_a_version_is_complete_once_every_trainer_rank_has_it():
    counter = Counter(view_of("ab", run=7))
    assert counter.decide(0, {"a": published(1, 2)}).complete is None
    assert counter.head is None
    assert counter.decide(0, {"a": published(1, 2), "b": published(1, 3)}) == Tally(1, 1, floor=3)
    assert counter.head.stamp == Stamp(7, 1)
