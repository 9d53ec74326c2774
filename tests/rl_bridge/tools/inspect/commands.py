"""The commands, run in this process."""

import json

from typer.testing import CliRunner

from rl_bridge._tools.cli import app
from transport._runtime import inject


def run(*arguments):
    # With colour, as on a terminal: otherwise escape codes would be stripped on the way out.
    return CliRunner().invoke(app, list(map(str, arguments)), color=True, catch_exceptions=False)


def verify(url, timeout=20):
    result = run("verify", url, "--json", "--timeout", timeout)
    found = json.loads(result.stdout)
    assert result.exit_code == {"ok": 0, "differs": 1, "unverified": 3}[found["verdict"]]
    return found


def verify_briefly(url, timeout=20):
    """Members have as long as ever to answer, but a rank that cannot be compared is soon given up."""

    def age(stuck_since):
        for member in stuck_since:
            stuck_since[member] -= 0.6 * timeout

    with inject("verify.stuck", age):
        return verify(url, timeout)


def differences(url):
    """The tensors that differ, by group and rank. Everything must have been compared."""
    found = verify(url)
    assert not found["reasons"]
    assert [rank["reason"] for rank in found["ranks"]] == [None] * len(found["ranks"])
    differs = {(rank["group"], rank["rank"]): rank["differs"] for rank in found["ranks"] if rank["differs"]}
    assert found["verdict"] == ("differs" if differs else "ok")
    return differs


def status(url, timeout=20):
    result = run("status", url, "--json", "--timeout", timeout)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)
