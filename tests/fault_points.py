"""For a child process, which needs no undoing. In the test's own process, use `inject` and `monkeypatch`."""

import contextlib
import os
import signal
import threading

import pytest

from transport._runtime import inject

_armed = contextlib.ExitStack()


def arm(name, action):
    """Act whenever this process passes the fault point, in place of any earlier action."""
    _armed.enter_context(inject(name, action))


def once(name, action):
    """Act when this process next passes the fault point."""

    def spring(*details):
        armed.close()
        return action(*details)

    armed = contextlib.ExitStack()
    armed.enter_context(inject(name, spring))


def tune(owner, name, value):
    """Change a size or a limit. Unlike an assignment, it fails once the name is gone."""
    pytest.MonkeyPatch().setattr(owner, name, value)


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def freeze(*_):
    """A signal to the whole process would let this thread run on until another has taken it."""
    signal.pthread_kill(threading.get_ident(), signal.SIGSTOP)
