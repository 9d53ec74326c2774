"""The transport benchmark runs, judges its targets and notices wrong bytes. Its targets are not held here."""

import contextlib
import json

import pytest
from typer.testing import CliRunner

from rl_bridge._tools.bench.harness import Bench
from rl_bridge._tools.bench.transport import ours, suite
from rl_bridge._tools.bench.transport.end import Load
from rl_bridge._tools.bench.transport.measure import Entry, Point, Series, measure
from rl_bridge._tools.cli import app
from rl_bridge._tools.procs import ChildError, Supervisor
from transport import BackendUnavailable


def test_the_command_reports_and_draws(tmp_path):
    names = ["shm", "gloo", "ucxx", "memcpy"]
    options = ["--max-mib=0.02", "--rounds=1", "--json", f"--plot={tmp_path / 'plot.svg'}"]
    result = CliRunner().invoke(
        app, ["bench", "transport", *options, *(f"--only={name}" for name in [*names, "inbox"])]
    )
    assert result.exit_code == 0, result.output
    report = json.loads(result.stdout)
    assert [series["name"] for series in report["series"]] == names
    for series in report["series"]:
        assert [point["load"]["size"] for point in series["points"]] == [4096, 16384], series
        assert all(0 < time < 10 for point in series["points"] for time in point["latencies"])
    assert [row["name"] for row in report["rows"]] == [
        "shm against gloo, latency of 4 KiB",
        "shm against gloo, 4 KiB",
        "an idle shm link",
        "inbox, rollouts of 3 x 8 KiB, 4 senders",
    ]
    assert all(row["value"] > 0 for row in report["rows"])
    assert "gloo" in (tmp_path / "plot.svg").read_text()


@pytest.mark.parametrize("option", ["--plot=plot.txt", "--plot=/no/such/folder/plot.svg"])
def test_a_bad_plot_is_refused_before_measuring(option):
    result = CliRunner().invoke(app, ["bench", "transport", option])
    assert result.exit_code == 1
    assert "--plot takes" in result.output


@contextlib.asynccontextmanager
async def stale(end):
    """Delivers everything in its first round, and after that all but the last tensor."""
    async with ours.channel(end) as prepare:

        def faulty(tensors):
            moves = [prepare(tensors[:-1])] * 1000 + [prepare(tensors)]
            return lambda: moves.pop()()

        yield faulty


@contextlib.asynccontextmanager
async def missing(end):
    raise BackendUnavailable("it is not installed")
    yield


def test_stale_bytes_are_an_error_and_an_absent_peer_is_a_reason():
    with Supervisor(preload=[__name__]) as supervisor:
        bench, loads = Bench(supervisor), [Load(2, 1 << 20)]
        with pytest.raises(ChildError, match="wrong bytes"):
            measure(bench, Entry("stale", stale, {"backend": "shm"}), loads)
        assert measure(bench, Entry("missing", missing), loads).absent == "it is not installed"


def test_targets_are_ratios_at_the_worst_size():
    def series(name, small, large):
        return Series(name, [Point(suite.SMALL, [small], [small]), Point(suite.LARGE, [large], [large])])

    rows = suite.rows(
        [series("tcp", 1, 4), series("gloo", 6, 3), series("shm", 18, 1), Series("nixl", absent="no")]
    )
    assert [(row.name, row.value, row.met) for row in rows] == [
        ("shm against gloo, latency of 4 KiB", 3, False),
        ("tcp against gloo, latency of 4 KiB", pytest.approx(1 / 6), True),
        ("shm against gloo, 4 KiB", pytest.approx(1 / 3), False),
        ("tcp against gloo, 4 KiB", pytest.approx(6), True),
        ("tcp against gloo, the worst of 2 sizes from 4 KiB", pytest.approx(0.75), False),
        ("shm against nixl, from 4 MiB", None, None),
        ("shm against nixl, 10,000 x 4 KiB", None, None),
    ]
