"""Whether a route gets deltas: `auto` times both ways, takes the faster, and tries the other again now and then."""

from collections import deque
from collections.abc import Hashable
from typing import Literal
from weakref import WeakValueDictionary

_CLEARLY = 4  # a way that took so many times as long needs no second try, though first tries are slow
_PATIENCE = 50  # so that trying the slower way costs at most a fiftieth of the time


class DeltaChoice:
    """The timings of one route. Readers that relay to each other share it, so that they choose alike."""

    def __init__(self) -> None:
        self.deltas = True  # for the next read
        self._seconds: dict[bool, deque[float]] = {way: deque(maxlen=2) for way in (False, True)}
        self._sure = False  # that the first tries have not misled it
        self._streak = 0  # reads since the slower way was last timed

    def timed(self, seconds: float, *, deltas: bool, saved: bool) -> None:
        """Note a read of the whole route, from its request until the reader had it, and if it `saved` any bytes."""
        self._seconds[deltas].append(seconds)
        # A delta that saves nothing cannot be faster, whatever a slow first read has suggested.
        useless = deltas and not saved
        self._sure |= useless
        if useless or not self._seconds[not deltas]:
            self.deltas, self._streak = not deltas, 0
            return
        best = {way: min(times) for way, times in self._seconds.items()}
        faster = best[True] < best[False]
        ratio = best[not faster] / best[faster]
        self._streak = self._streak + 1 if deltas == faster else 0
        self._sure |= len(self._seconds[not faster]) > 1 or ratio >= _CLEARLY
        due = self._streak >= _PATIENCE * (ratio - 1)
        self.deltas = faster != (due or not self._sure)


class DeltaPolicy:
    """A holder's `delta=`."""

    def __init__(self, mode: bool | Literal["auto"]) -> None:
        self.mode = mode
        self.mostly_frozen = False  # then they are used on any link, so that frozen weights travel once
        self._choices: WeakValueDictionary[Hashable, DeltaChoice] = WeakValueDictionary()

    def choice(self, route: Hashable) -> DeltaChoice:
        return self._choices.setdefault(route, DeltaChoice())

    def pays(self, choice: DeltaChoice) -> bool:
        return (choice.deltas or self.mostly_frozen) if self.mode == "auto" else bool(self.mode)
