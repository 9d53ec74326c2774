"""Real child processes for tests, forked from a server that has torch imported already."""

import multiprocessing
import os
import re
import signal
import time
import traceback

import psutil

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["tests.preloaded"])


class Child:
    """Runs `function(parent, *args)` in a new process; both ends have `send` and `recv`."""

    def __init__(self, function, *args, env=None):
        self._pipe, theirs = _context.Pipe()
        self._process = _context.Process(target=_main, args=(theirs, function, args, env or {}))
        self._process.start()
        theirs.close()
        self.pid = self._process.pid

    def send(self, value):
        self._pipe.send(value)

    def recv(self, timeout=60):
        """The next value that the child sent or returned. Its exception is raised here."""
        if not self._pipe.poll(timeout):
            raise TimeoutError(f"process {self.pid} sent nothing for {timeout} s")
        value = self._pipe.recv()
        if isinstance(value, _Raised):
            raise value.error from RuntimeError(f"in process {self.pid}:\n{value.trace}")
        return value

    def ask(self, value, timeout=60):
        self.send(value)
        return self.recv(timeout)

    def freeze(self):
        os.kill(self.pid, signal.SIGSTOP)
        self.wait_until_frozen()

    def wait_until_frozen(self):
        until(lambda: psutil.Process(self.pid).status() == psutil.STATUS_STOPPED)

    def thaw(self):
        os.kill(self.pid, signal.SIGCONT)

    def kill(self):
        if self._process.is_alive():  # the server reaps it at once, so its id may be another's by now
            self._process.kill()
        self._process.join()

    def join(self, timeout=60):
        self._process.join(timeout)
        return self._process.exitcode


class _Raised:
    def __init__(self, error):
        self.error, self.trace = error, "".join(traceback.format_exception(error))


def _main(parent, function, args, env):
    import torch

    os.environ.update(env)
    torch.set_num_threads(1)
    try:
        parent.send(function(parent, *args))
    except Exception as error:
        parent.send(_Raised(error))


def until(condition, timeout=30):
    """Wait for `condition()` to be true, and return its value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"still false after {timeout} s")
        time.sleep(0.005)
    return value


def times_out_saying(match, call, *args, timeout=0.2, **options):
    """For a call that must time out, with a text that needs news from a peer. Returns that text.

    The call gets twice as long each time, until the machine has been quick enough for the news to arrive.
    """
    while True:
        try:
            result = call(*args, timeout=timeout, **options)
        except TimeoutError as error:
            if re.search(match, str(error)):
                return str(error)
            assert timeout < 10, f"{match!r} is not in {error}"  # noqa: PT017
        else:
            raise AssertionError(f"it did not time out, and returned {result!r}")
        timeout *= 2
