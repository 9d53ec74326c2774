"""The loss curve and the goodput, in plain ASCII, which any terminal or log can show."""

from collections.abc import Sequence
from statistics import fmean

from resilience import split
from resilience.ntp import Goodput

from .rank import Stepped

_HEIGHT, _WIDTH = 10, 60
_CAUSES = {
    "startup": "joining, and loading the model",
    "interrupted": "the attempt that the kill cut short",
    "regrouping": "agreeing on who trains next",
    "recovery": "rebuilding, and fetching weights and AdamW state",
    "reduced": "the missing rank's share of the steps without it",
    "waiting": "for the new process to start",
}


def curve(history: Sequence[Stepped], whole: tuple[int, ...]) -> str:
    """With more steps than columns, a point is the mean of several."""
    points = [history[part.start : part.stop] for part in split(len(history), min(len(history), _WIDTH))]
    losses = [fmean(step.loss for step in point) for point in points]
    high, pitch = max(losses), min(4, _WIDTH // len(points))
    drop = (high - min(losses)) / (_HEIGHT - 1)
    grid = [[" "] * len(points) for _ in range(_HEIGHT if drop else 1)]
    for column, (point, loss) in enumerate(zip(points, losses, strict=True)):
        row = round((high - loss) / drop) if drop else 0
        grid[row][column] = "*" if all(step.degrees == whole for step in point) else "o"
    lines = [
        f"{high - row * drop:7.3f} |{''.join(mark.rjust(pitch) for mark in marks)}".rstrip()
        for row, marks in enumerate(grid)
    ]
    width = pitch * len(points)
    axis = [f"{'+':>9}{'-' * width}", f"   step  {1:>{pitch}}{len(history):>{width - pitch}}"]
    return "\n".join(["   loss  (* at full degree, o with a rank missing)", *lines, *axis])


def goodput(reading: Goodput) -> str:
    lines = [f"goodput {reading.fraction:.1%}: {reading.useful:.2f} s useful, of {reading.wall:.2f} s. Lost:"]
    for cause, seconds in reading.lost.items():
        if cause != "pending":  # the microseconds between the last step and the reading
            share = seconds / reading.wall
            lines.append(f"  {cause:<12}{seconds:7.2f} s {share:6.1%}  {_CAUSES.get(cause, '')}".rstrip())
    return "\n".join(lines)
