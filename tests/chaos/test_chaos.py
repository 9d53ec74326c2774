"""A short chaos run, and proof that its checks can fail."""

import subprocess
import sys

import pytest
import torch

from tests import ROOT
from tests.chaos.ledger import Applied, Ledger, Violation

from . import weights


def test_a_dozen_faults():
    command = [sys.executable, "-m", "tests.chaos", "--faults", "12", "--seed", "1"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "12 faults, seed 1: no wrong weight, no hang, no leak" in done.stdout


def test_the_formula_tells_versions_runs_and_single_bits_apart():
    held = weights.published(0, 1, 2, 6)
    total = held["rows"].tensor.numel()

    def share(run, version):
        return weights.differences(held, 0, 1, run, version).get("rows", 0) / total

    assert weights.differences(held, 0, 1, 2, 6) == {}
    assert 0.005 < share(2, 7) < 0.02
    assert 0.005 < share(3, 6) < 0.02
    assert min(share(2, 10), share(4, 6)) > 0.99
    held["columns"].tensor.view(torch.int16)[-1, -1] ^= 1
    assert weights.differences(held, 0, 1, 2, 6) == {"columns": 1}


@pytest.mark.parametrize(
    ("member", "report", "kind"),
    [
        ("b", Applied("v", 1, 2, (2, 9), 4), "incomplete"),
        ("b", Applied("v", 1, 2, (2, 3), 4), "disagreement"),
        ("b", Applied("v", 1, 2, (2, 2), 5), "disagreement"),
        ("c", Applied("v", 0, 2, (2, 1), 0), "disagreement"),
        ("a", Applied("w", 0, 1, (1, 7), 0), "superseded"),
    ],
)
def test_the_ledger_catches(member, report, kind):
    ledger = Ledger()
    ledger.published |= {(1, 7), (2, 1), (2, 2), (2, 3)}
    ledger.applied("a", Applied("v", 0, 2, (2, 1), 9))
    ledger.applied("b", Applied("v", 1, 2, (2, 1), 1))
    ledger.applied("a", Applied("v", 0, 2, (2, 2), 4))
    with pytest.raises(Violation, match=kind):
        ledger.applied(member, report)
