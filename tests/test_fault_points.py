"""An action at a fault point that has been renamed would never run, and its test might still pass."""

import re

from tests import ROOT


def named(call, *folders):
    files = (path for folder in folders for path in (ROOT / folder).rglob("*.py"))
    return {name for path in files for name in re.findall(rf'{call}"(\w+\.\w+)"', path.read_text())}


def test_tests_and_source_name_the_same_points():
    points = named(r"fault_point\(", "transport", "resilience", "rl_bridge")
    assert named(r"\b(?:inject|arm|once)\(\s*", "tests", "bench") <= points
    assert points <= named("", "tests", "bench")
