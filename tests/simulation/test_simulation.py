"""A share of the schedules, and proof that each of their checks can fail."""

import dataclasses
import math
import os
import subprocess
import sys

import pytest
from msgspec.structs import replace

from resilience._agreement.follower import Follower
from resilience._agreement.leader import Leader
from resilience._agreement.messages import Phase
from resilience._agreement.rank import Rank
from resilience._agreement.retries import Retries
from resilience._membership import formation, transactions
from resilience._membership.store.base import Txn
from resilience._membership.summary import Summariser
from tests import ROOT

from .record import Violation
from .schedule import Schedule

SHARE = 100


@pytest.mark.parametrize("first", range(0, 5 * SHARE, SHARE))
def test_schedules(first):
    for seed in range(first, first + SHARE):
        try:
            Schedule(seed).run()
        except Exception as error:
            error.add_note(f"replay it: python -m tests.simulation --seed {seed} --trace")
            raise


def test_a_run_whose_only_head_was_wiped_does_not_go_on_past_a_later_restart():
    Schedule(7445).run()  # raises on a violation


def test_a_seed_replays_exactly_under_any_hash_seed():
    command = [sys.executable, "-m", "tests.simulation", "--schedules", "12", "--trace"]
    runs = [
        subprocess.Popen(
            command,
            cwd=ROOT,
            env=os.environ | {"PYTHONHASHSEED": hash_seed},
            stdout=subprocess.PIPE,
        )
        for hash_seed in "12"
    ]
    one, other = (run.communicate(timeout=60)[0].splitlines()[:-1] for run in runs)
    assert len(one) > 500
    assert one == other


def polls_ignore_the_fence(patch):
    hear = Follower.hear

    def hear_without_the_count(self, order):
        order.at.clear()
        hear(self, order)

    patch(Follower, "hear", hear_without_the_count)


def a_group_grows_during_an_offer(patch):
    patch(Rank, "may_grow", True)


def only_the_latest_stay_is_kept(patch):
    decide = Leader.decide

    def decide_and_forget(self, *args, **options):
        before = self.order.stays.items()
        if granted := [item for item in decide(self, *args, **options).stays.items() if item not in before]:
            self.order = replace(self.order, stays=dict(granted[-1:]))
        return self.order

    patch(Leader, "decide", decide_and_forget)


def a_cancelled_poll_counts(patch):
    answer, poll, take_back, polled_last = Follower.answer, Follower.poll, Follower.take_back, set()
    patch(Follower, "poll", lambda self: polled_last.add(self) or poll(self))
    patch(Follower, "answer", lambda self: polled_last.discard(self) or answer(self))
    patch(Follower, "take_back", lambda self: None if self in polled_last else take_back(self))


def a_fetch_is_reported_when_it_starts(patch):
    hear = Follower.hear

    def hear_and_boast(self, order):
        hear(self, order)
        if order.phase is Phase.FETCH and self.status.fetched != order.round:
            self.fetched(order.round, None)

    patch(Follower, "hear", hear_and_boast)


def a_restart_goes_on_with_the_term(patch):
    def same_run(roster, team, *args, **options):
        before, view = roster.views.get(team), formation.next_view(roster, team, *args, **options)
        return replace(view, run=before.run, term=before.term) if before and view else view

    patch(transactions, "next_view", same_run)


def the_leader_ignores_a_new_run(patch):
    decide = Leader.decide

    def decide_without_the_news(self, now, statuses, catalog, **options):
        if self.order.stamp and catalog.head and catalog.head.stamp.run > self.order.stamp.run:
            catalog = dataclasses.replace(catalog, head=None)
        return decide(self, now, statuses, catalog, **options)

    patch(Leader, "decide", decide_without_the_news)


def views_are_written_blindly(patch):
    reform = transactions.reform
    patch(
        transactions, "reform", lambda *args, **options: (txn := reform(*args, **options)) and Txn(txn.writes)
    )


def epochs_count_on_after_the_store_forgot(patch):
    patch(formation, "restored_key", lambda view: "")


def retries_never_end(patch):
    failed = Retries.failed
    patch(
        Retries, "failed", lambda self, now, stamp, fault, _, news: failed(self, now, stamp, fault, (), news)
    )


def a_failed_fetch_is_never_tried_again(patch):
    due = Retries.due
    patch(Retries, "due", lambda *args: 0 if due(*args) == -math.inf else math.inf)


def nobody_summarises(patch):
    patch(Summariser, "decide", lambda self, roster, now: None)


@pytest.mark.parametrize(
    ("damage", "rule", "faults"),
    [
        (polls_ignore_the_fence, "lockstep", None),
        (a_group_grows_during_an_offer, "lockstep", [Schedule.late_replacement]),
        (only_the_latest_stay_is_kept, "lockstep", None),
        (a_cancelled_poll_counts, "lockstep", None),
        (a_fetch_is_reported_when_it_starts, "staged", None),
        (a_restart_goes_on_with_the_term, "version", None),
        (the_leader_ignores_a_new_run, "superseded", [Schedule.trainer_restart]),
        (views_are_written_blindly, "epochs", None),
        (epochs_count_on_after_the_store_forgot, "epochs", [Schedule.store_wipe]),
        (retries_never_end, "settles", [Schedule.death]),
        (a_failed_fetch_is_never_tried_again, "settles", None),
        (nobody_summarises, "settles", None),
    ],
)
def test_damage_to_the_real_code_is_caught(damage, rule, faults, monkeypatch):
    damage(monkeypatch.setattr)
    for seed in range(3000):  # the rarest shows in about one of 200
        try:
            Schedule(seed).run(faults)
        except Violation as violation:
            if violation.rule == rule:
                return
    pytest.fail(f"no schedule broke the rule {rule!r}")
