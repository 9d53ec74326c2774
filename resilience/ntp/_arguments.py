"""The checks on a trainer's numbers."""

from collections.abc import Sequence

from .._errors import LayoutError


def check(
    degrees: Sequence[int],
    replica: int,
    rank: int | None,
    batch: int,
    min_degree: int,
    start: int,
    bucket: int,
) -> None:
    if not (isinstance(degrees, Sequence) and degrees and all(type(n) is int and n > 0 for n in degrees)):
        raise LayoutError(
            f"degrees must give each replica's number of ranks, such as (8, 8), not {degrees!r}"
        )
    for name, value, low, high in (
        ("replica", replica, 0, len(degrees) - 1),
        ("min_degree", min_degree, 1, min(degrees)),
        ("batch", batch, len(degrees), 1 << 40),
        ("start", start, 0, 1 << 62),
        ("bucket_bytes", bucket, 1, 1 << 62),
    ):
        if type(value) is not int or not low <= value <= high:
            limits = f"from {low} to {high}" if high < 1 << 40 else f"of at least {low}"
            raise LayoutError(
                f"with degrees={degrees}, {name} must be a whole number {limits}, not {value!r}"
            )
    if rank is not None and not (type(rank) is int and 0 <= rank < degrees[replica]):
        raise LayoutError(
            f"rank={rank!r} does not exist in replica {replica}, which has {degrees[replica]} ranks"
        )
