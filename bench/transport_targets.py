"""Runs `rl-bridge bench transport` with the given options, and exits with status 1 if a target is missed."""

import sys

from rl_bridge._tools.cli import app

if __name__ == "__main__":
    app(["bench", "transport", "--check", *sys.argv[1:]], prog_name="rl-bridge")
