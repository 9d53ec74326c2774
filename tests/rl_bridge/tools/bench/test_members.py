"""The control traffic of a version, counted on real connections."""

import json
import subprocess
import sys

from tests import ROOT


def test_messages_for_a_version_grow_linearly_with_the_members():
    command = [sys.executable, "-m", "bench", "members", "32", "96", "--versions=2", "--hold=0", "--hosts=2"]
    run = subprocess.run([*command, "--json"], cwd=ROOT, capture_output=True, text=True, timeout=100)
    assert run.stdout, run.stderr
    report = json.loads(run.stdout)
    assert list(report["runs"]) == ["32", "96"], run.stderr  # a size with a dropped member is missing
    assert [row["target"] for row in report["rows"]] == [1.25, 1.25]
    for members, row in zip((32, 96), report["runs"].values(), strict=True):
        # The head and a summary. A slow version has more summaries, at most one in `members` milliseconds.
        allowed = 2.5 * members + 1000 * row["busy s"]
        assert 2 * members <= row["records"] <= allowed
        assert members <= row["store messages"] <= allowed + members
        assert 4 * members <= row["team messages"] <= 8 * members
