"""`rl-bridge goodput`, against the paper, closed forms and a simulation of single events."""

import itertools
import json
import math
import random
from xml.etree import ElementTree

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from typer.testing import CliRunner

from rl_bridge._tools.cli import app
from rl_bridge._tools.goodput.simulator import Cluster, simulate


def run(options):
    return CliRunner().invoke(app, ["goodput", *options.split()])


def goodput(options):
    result = run(f"{options} --json")
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


@pytest.mark.parametrize("gpus", [32000, 32768])
def test_the_papers_figures(gpus):
    assert round(goodput(f"--gpus {gpus} --tp 64 --failed 0.001")["drop"], 2) == 0.94
    found = goodput(f"--gpus {gpus} --tp 32 --failed 0.004")
    assert list(found) == ["restart", "drop", "ntp", "ntp_boost"]
    assert round(1 - found["drop"], 2) == 0.12
    assert 0.01 < 1 - found["ntp"] <= 0.03
    assert 1 - found["ntp_boost"] < 0.01
    assert found["restart"] < found["drop"]


@pytest.mark.parametrize(("tp", "failed"), [(1, 0.3), (8, 0.02), (72, 0.01), (1024, 0.001)])
def test_closed_forms(tp, failed):
    # With one group in a replica and one sample for each GPU, ntp uses every GPU that works.
    found = goodput(f"--gpus 100000 --tp {tp} --failed {failed} --pp 1 --batch {tp}")
    assert found["drop"] == pytest.approx((1 - failed) ** tp, abs=1e-3)
    assert found["ntp"] == pytest.approx(1 - failed, abs=1e-4)


def test_a_small_cluster_against_every_set_of_failures():
    groups, tp, pp, failed = 5, 4, 2, 0.15
    # Of 8 samples. 1.3 times the power is 1.18 times the speed, so degree 3 manages 8 * 3/4 * 1.18.
    batches = {"ntp": [0, 2, 4, 6, 8], "ntp_boost": [0, 2, 4, 7, 8]}
    expected = dict.fromkeys(batches, 0.0)
    for degrees in itertools.product(range(tp + 1), repeat=groups):
        chance = math.prod(math.comb(tp, up) * (1 - failed) ** up * failed ** (tp - up) for up in degrees)
        for policy, batch in batches.items():
            totals = []
            for least in range(1, tp + 1):
                used = sorted(degree for degree in degrees if degree >= least)
                replicas = [used[start : start + pp] for start in range(0, len(used), pp)]
                totals.append(sum(len(replica) * batch[min(replica)] for replica in replicas))
            expected[policy] += chance * max(totals) / 8 / groups
    found = goodput(f"--gpus {groups * tp + 3} --tp {tp} --pp {pp} --failed {failed}")
    assert {policy: found[policy] for policy in batches} == pytest.approx(expected, abs=2e-3)


def test_rates_against_a_timeline_of_failures_and_repairs():
    gpus, tp, failure_rate, days = 2048, 8, 0.005, 2000
    restart, interval, pause = 0.01, 0.03, 0.001
    rng = random.Random(0)
    events = []
    for gpu in range(gpus):
        now = 0.0
        while (now := now + rng.expovariate(failure_rate)) < days:
            events.append((now, gpu // tp, 1))
            now += 5 if rng.random() < 0.78 else 3 / 24  # the paper's repairs, which are not exponential
            events.append((now, gpu // tp, -1))

    down, whole = [0] * (gpus // tp), gpus // tp
    last = started = restarted = dropped = 0.0
    for now, group, change in sorted(event for event in events if event[0] < days):
        dropped += whole * max(0, now - last - pause)
        if change == 1 and not down[group]:
            restarted += whole * interval * (max(0, now - started - restart) // interval)
            started = now
        whole += (down[group] + change == 0) - (down[group] == 0)
        down[group] += change
        last = now

    found = goodput(
        f"--gpus {gpus} --tp {tp} --failure-rate {failure_rate} --restart-seconds {restart * 86400} "
        f"--checkpoint-seconds {interval * 86400} --pause-seconds {pause * 86400}"
    )
    assert found["drop"] == pytest.approx(dropped / days / len(down), abs=0.005)
    assert found["restart"] == pytest.approx(restarted / days / len(down), abs=0.005)


def test_rates_stand_for_a_failed_fraction():
    cluster = "--gpus 4096 --tp 8 --repair-rate 3"
    assert goodput(f"{cluster} --failure-rate 1") == goodput(f"{cluster} --failed 0.25")


@settings(max_examples=25)
@given(
    tp=st.integers(1, 72),
    extra=st.integers(0, 100) | st.integers(0, 10**6),
    failed=st.floats(0, 1) | st.floats(0, 0.01),
    pp=st.integers(1, 16),
    batch=st.integers(1, 16),
    heads=st.none() | st.integers(1, 128),
)
def test_each_policy_is_at_least_as_good_as_the_one_before(tp, extra, failed, pp, batch, heads):
    found = simulate(Cluster(tp + extra, tp, failed, pp=pp, batch=batch, heads=heads))
    for worse, better in itertools.pairwise([0, *found.values(), 1]):
        assert worse <= better + 1e-12


@pytest.mark.parametrize(("failed", "left"), [(0, 1), (1e-300, 1), (1 - 1e-16, 0), (1, 0)])
def test_the_ends_of_the_range(failed, left):
    assert set(goodput(f"--gpus 11 --tp 8 --failed {failed}").values()) == {left}


def test_the_seed_decides_the_sample():
    first, again, other = (goodput(f"--gpus 64 --tp 8 --failed 0.01 --seed {seed}") for seed in (1, 1, 2))
    assert first == again != other
    assert first == pytest.approx(other, abs=0.002)


def test_the_plot_shows_what_the_table_says(tmp_path):
    options = "--gpus 512 --tp 8 --failed 0.01"
    result = run(f"{options} --plot {tmp_path}/plot.svg")
    drawn = set(ElementTree.parse(tmp_path / "plot.svg").getroot().itertext())
    for policy, fraction in goodput(options).items():
        assert f"{policy}: {fraction:.1%}" in drawn
        assert [policy, f"{fraction:.2%}"] in [line.split()[:2] for line in result.stdout.splitlines()]


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ("", "either --failed or --failure-rate"),
        ("--failed 0.1 --failure-rate 0.1", "either --failed or --failure-rate"),
        ("--failed 4", "--failed"),
        ("--failed nan", "--failed"),
        ("--failure-rate -1", "--failure-rate"),
        ("--failure-rate 0 --repair-rate 0", "--repair-rate"),
        ("--failed 0.1 --tp 0", "--tp"),
        ("--failed 0.1 --tp 128", "--gpus must be from 128"),
        ("--failed 0.1 --power-cap 0.5", "--power-cap"),
        ("--failed 0.1 --seed -1", "--seed"),
        ("--failed 0.1 --plot plot.doc", "--plot"),
    ],
)
def test_bad_input_is_one_line(options, named):
    result = run(f"--gpus 64 --tp 8 {options}")
    assert (result.exit_code, result.stdout, result.stderr.count("\n")) == (1, "", 1)
    assert named in result.stderr
