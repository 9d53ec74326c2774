"""Named places in the code at which a test can make something happen."""

import contextlib
from collections.abc import Callable, Iterator

_actions: dict[str, Callable[..., object]] = {}


def fault_point(name: str, *details: object) -> None:
    """Does nothing, unless a test has used `inject` to sleep, raise or kill here. Keep it out of inner loops."""
    if action := _actions.get(name):
        action(*details)


@contextlib.contextmanager
def inject(name: str, action: Callable[..., object]) -> Iterator[None]:
    """Call `action(*details)` on whichever thread of this process passes the point."""
    _actions[name] = action
    try:
        yield
    finally:
        del _actions[name]
