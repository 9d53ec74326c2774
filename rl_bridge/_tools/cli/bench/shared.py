"""What the `bench` commands have in common: two flags, and the check for their extra."""

import importlib.util
from typing import Annotated

import typer

from .._errors import fail

Json = Annotated[bool, typer.Option("--json", help="Print JSON, with the time of every round.")]
Check = Annotated[bool, typer.Option("--check", help="Exit with status 1 if a target is missed.")]


def require(*packages: str) -> None:
    for package in packages:
        if importlib.util.find_spec(package) is None:
            fail(f"this benchmark needs {package}: pip install '.[bench]' in rl-bridge's clone")
