"""Named places in the code at which a test can make something happen."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

_actions: dict[str, Callable[..., Any]] = {}


def fault_point(name: str, *details: object) -> None:
    """Does nothing, unless a test has used `inject` to sleep, raise or kill here. Keep it out of inner loops."""
    if action := _actions.get(name):
        action(*details)


async def async_fault_point(name: str) -> None:
    """A point whose action is awaited, so that it holds up one task and not the whole I/O thread."""
    if action := _actions.get(name):
        await action()


@contextlib.contextmanager
def inject(name: str, action: Callable[..., object]) -> Iterator[None]:
    """Call `action(*details)` on whichever thread of this process passes the point."""
    _actions[name] = action
    try:
        yield
    finally:
        del _actions[name]
