import re

from tests import ROOT
from tests.rl_bridge.tools.goodput.test_simulator import goodput, run

PAGE = (ROOT / "docs" / "ntp.md").read_text()


def test_the_figures_are_what_the_command_gives():
    ((options, shown),) = re.findall(r"\$ rl-bridge goodput (.*?)\n(.*?)```", PAGE, re.DOTALL)
    # numpy does not promise the same draws in every version, so the last digit may differ.
    printed = run(options).stdout
    assert re.sub(r" *[\d.]+%", "", printed) == re.sub(r" *[\d.]+%", "", shown)
    for ours, theirs in zip(*(re.findall(r"([\d.]+)%", text) for text in (printed, shown)), strict=True):
        assert abs(float(ours) - float(theirs)) < 0.03

    rows = re.findall(r"^\| `(--.*?)` \| ([\d.]+)% \| ([\d.]+)% \|", PAGE, re.MULTILINE)
    assert len(rows) == 6
    for added, *losses in rows:
        found = goodput(f"{options} {added}")
        for policy, loss in zip(("ntp", "ntp_boost"), losses, strict=True):
            assert abs(100 * (1 - found[policy]) - float(loss)) < 0.06, added
