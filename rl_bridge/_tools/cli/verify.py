"""`rl-bridge verify`."""

from typing import Annotated

import typer

from ._errors import one_line_errors
from .coordinator import Url
from .status import json_line

_STATUS = {"ok": 0, "differs": 1, "unverified": 3}  # 2 is for a bad command line


def verify(
    url: Url = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    timeout: Annotated[
        float,
        typer.Option(help="Seconds to wait for a silent member, or for a rank that cannot be compared yet."),
    ] = 5.0,
) -> None:
    """Compare checksums of every generator's live weights with the version that was published.

    The status is 0 if all are equal, 1 if a tensor differs, and 3 if something could not be compared.
    """
    from ..._job import default_url
    from ..inspect import verifying
    from ..inspect.display import verify_lines

    with one_line_errors(_STATUS["unverified"]):
        result = verifying.verify(url or default_url(), timeout=timeout)
    print(json_line(result) if as_json else "\n".join(verify_lines(result)))
    raise typer.Exit(_STATUS[result.verdict])
