"""Where a test runs: on the stand-ins, or on a GPU."""

import inspect

import anyio
import pytest

from tests.transport.cases import CASES

MIB = 1 << 20
_BY_NAME = {case.name: case for case in CASES}


def cases(*backends):
    """Each backend on the stand-ins, and on a GPU."""
    names = [name for backend in backends for name in (f"{backend}-standin", backend)]
    return [pytest.param(_BY_NAME[name], id=name, marks=_BY_NAME[name].marks) for name in names]


def standin(backend):
    return _BY_NAME[f"{backend}-standin"]


def start(spawn, case, function, *args, **env):
    """Runs `function(parent, case, *args)`, which may be async, in a process that is set up for the case."""
    return spawn(_main, case, function, args, env={**case.env, **env})


def _main(parent, case, function, args):
    case.setup()
    if inspect.iscoroutinefunction(function):
        return anyio.run(function, parent, case, *args)
    return function(parent, case, *args)


async def hear(parent):
    await anyio.wait_readable(parent.fileno())
    return parent.recv()


def options(case, lease=60.0):
    return {"backend": case.backend, "device": case.device, "lease": lease}
