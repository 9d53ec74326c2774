"""A share of the schedules, and proof that each of their checks can fail."""

import math
import os
import subprocess
import sys

import pytest
from msgspec.structs import replace

from resilience._agreement import leader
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
    patch(Leader, "_grant", lambda self, past, stay: self._set(stays={past: stay}))


def a_cancelled_poll_counts(patch):
    take_back = Follower.take_back
    patch(Follower, "take_back", lambda self: None if self._calls.polls else take_back(self))


def a_fetch_is_reported_when_it_starts(patch):
    hear = Follower.hear

    def hear_and_boast(self, order):
        hear(self, order)
        if order.phase is Phase.FETCH and self.status.fetched != order.round:
            self.fetched(order.round, None)

    patch(Follower, "hear", hear_and_boast)


def a_restart_goes_on_with_the_term(patch):
    with_run = formation._with_run

    def same_run(roster, before, view, now):
        view = with_run(roster, before, view, now)
        return replace(view, run=before.run, term=before.term) if before else view

    patch(formation, "_with_run", same_run)


def the_leader_ignores_a_new_run(patch):
    patch(leader, "_superseded", lambda stamp, catalog: False)


def views_are_written_blindly(patch):
    reform = transactions.reform
    patch(
        transactions, "reform", lambda *args, **options: (txn := reform(*args, **options)) and Txn(txn.writes)
    )


def epochs_count_on_after_the_store_forgot(patch):
    patch(formation, "restored_key", lambda view: "")


def retries_never_end(patch):
    patch(Retries, "due", lambda self, stamp, _: self._tries[stamp].again if stamp in self._tries else 0)


def a_failed_fetch_is_never_tried_again(patch):
    patch(Retries, "due", lambda self, stamp, _: math.inf if stamp in self._tries else 0)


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
    for seed in range(1000):
        try:
            Schedule(seed).run(faults)
        except Violation as violation:
            if violation.rule == rule:
                return
    pytest.fail(f"no schedule broke the rule {rule!r}")
