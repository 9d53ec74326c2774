"""Child processes for the demo, the benchmarks and the doctor.

    with Supervisor(preload=["torch"]) as supervisor:
        child = supervisor.start("trainer 0", train, url, 0)  # Runs train(parent, url, 0).
        child.send({"step": 1})
        report = child.recv(Report, timeout=60)

Arguments and messages are whatever msgspec encodes. Arguments are rebuilt as the function's annotations say,
and messages as `recv` is told. What the function returns is its last message.

Children are forked from a server that has done the slow imports once. Unlike multiprocessing's, it pickles
nothing, leaves no file, and has a process group of its own, which the kernel kills when the parent dies.
"""

import contextlib
import fcntl
import gc
import importlib
import inspect
import os
import signal
import socket
import subprocess
import sys
import time
import traceback
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from multiprocessing.connection import Connection, wait
from types import UnionType
from typing import Any, NoReturn, TypeVar, overload

import msgspec
from msgspec import msgpack

T = TypeVar("T")


class ChildError(RuntimeError):
    """A child raised, died or ended too early. If it raised, `kind` names the class and `trace` is the traceback."""

    def __init__(self, message: str, trace: str = "", kind: str = "") -> None:
        super().__init__(message)
        self.trace, self.kind = trace, kind
        if trace:
            self.add_note(trace)


class _Frame(msgspec.Struct, array_like=True):
    value: msgspec.Raw
    error: str = ""
    trace: str = ""
    kind: str = ""


class _Start(msgspec.Struct):
    module: str
    function: str
    args: list[msgspec.Raw]
    env: dict[str, str]


class Parent:
    """A child's end of its pipe."""

    def __init__(self, pipe: Connection) -> None:
        self._pipe = pipe

    def send(self, value: object) -> None:
        self._pipe.send_bytes(msgpack.encode(_Frame(_raw(value))))

    def poll(self, timeout: float = 0) -> bool:
        return self._pipe.poll(timeout)

    @overload
    def recv(self) -> Any: ...
    @overload
    def recv(self, kind: type[T]) -> T: ...
    @overload
    def recv(self, kind: UnionType) -> Any: ...
    def recv(self, kind: Any = Any) -> Any:
        return msgpack.decode(self._pipe.recv_bytes(), type=kind)


class Child:
    """The parent's handle on one process. Made by `Supervisor.start`."""

    def __init__(self, supervisor: "Supervisor", name: str, pid: int, pipe: Connection) -> None:
        self.name, self.pid = name, pid
        self.exit_code: int | None = None
        self._supervisor, self._pipe = supervisor, pipe
        self._inbox: deque[msgspec.Raw] = deque()

    def send(self, value: object) -> None:
        with contextlib.suppress(OSError):  # If it is gone, the next `recv` says why.
            self._pipe.send_bytes(msgpack.encode(value))

    @overload
    def recv(self, *, timeout: float = ...) -> Any: ...
    @overload
    def recv(self, kind: type[T], *, timeout: float = ...) -> T: ...
    def recv(self, kind: Any = Any, *, timeout: float = 300) -> Any:
        """Its next message. The failure of any child is raised here, since this one may be waiting for it."""
        self._supervisor._until(lambda: bool(self._inbox) or self.exit_code is not None, self, timeout)
        if not self._inbox:
            raise ChildError(f"{self.name} has ended, and has nothing more to say")
        return msgpack.decode(self._inbox.popleft(), type=kind)

    def join(self, timeout: float = 300) -> None:
        self._supervisor._until(lambda: self.exit_code is not None, self, timeout)

    def kill(self) -> None:
        """SIGKILL it and wait until it is gone. That does not count as a failure."""
        if self.exit_code is None:
            os.kill(self.pid, signal.SIGKILL)  # The id is still its own: it is reaped only when we ask.
            self._reap()

    def _reap(self) -> int:
        self._pipe.close()
        self._supervisor._children.remove(self)
        self.exit_code = self._supervisor._ask(self.pid)
        return self.exit_code

    def _read(self) -> None:
        try:
            frame = msgpack.decode(self._pipe.recv_bytes(), type=_Frame)
        except (EOFError, OSError):
            if code := self._reap():
                how = (
                    f"was killed by {signal.Signals(-code).name}"
                    if code < 0
                    else f"exited with status {code}"
                )
                hint = "; the machine may be out of memory" if code == -signal.SIGKILL else ""
                raise ChildError(f"{self.name} (process {self.pid}) {how}{hint}") from None
            return
        if frame.kind:
            self.kill()
            raise ChildError(f"{self.name} failed: {frame.kind}: {frame.error}", frame.trace, frame.kind)
        self._inbox.append(frame.value)


class Supervisor:
    """Starts children and kills them all on leaving. Use it from one thread.

    `env` is set before `preload` is imported. Children never see the terminal's Ctrl-C.
    """

    def __init__(self, preload: Sequence[str] = (), env: Mapping[str, str] | None = None) -> None:
        self._children: list[Child] = []
        self._control, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        watched, self._lifeline = os.pipe()
        boot = (
            f"import sys; sys.path[:] = {list(map(str, sys.path))!r}; from {__name__} import _serve; "
            f"_serve({theirs.fileno()}, {list(preload)!r})"
        )
        self._server = subprocess.Popen(
            [sys.executable, "-c", boot],
            stdin=subprocess.DEVNULL,
            pass_fds=(theirs.fileno(), watched),
            env={**os.environ, **(env or {})},
            start_new_session=True,
        )
        # When the lifeline closes, the kernel kills the group: also if it is frozen or holds the GIL.
        fcntl.fcntl(watched, fcntl.F_SETOWN, -self._server.pid)
        fcntl.fcntl(watched, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(watched, fcntl.F_SETFL, os.O_ASYNC)
        os.close(watched)
        theirs.close()

    def __enter__(self) -> "Supervisor":
        return self

    def __exit__(self, *exception: object) -> None:
        try:
            self._control.close()
            if self._children:  # The server now kills and reaps them, which leaves no zombie.
                with contextlib.suppress(subprocess.TimeoutExpired):
                    self._server.wait(10)
        finally:
            os.close(self._lifeline)
            self._server.kill()
            self._server.wait()
            for child in self._children:
                child._pipe.close()
                child.exit_code = -signal.SIGKILL

    def start(
        self, name: str, function: Callable[..., object], *args: object, env: Mapping[str, str] | None = None
    ) -> Child:
        """Run `function(parent, *args)` in a new process. `name` stands for it in errors."""
        if function.__module__ == "__main__" or not function.__qualname__.isidentifier():
            raise ValueError(f"{function.__qualname__} must be at the top level of an importable module")
        start = _Start(function.__module__, function.__qualname__, [_raw(a) for a in args], dict(env or {}))
        ours, theirs = socket.socketpair()
        with ours, theirs:
            pid = self._ask(0, theirs.fileno())
            child = Child(self, name, pid, Connection(ours.detach()))
        self._children.append(child)
        child.send(start)
        return child

    def kill_all(self) -> None:
        """Kill every child, and keep the server for more."""
        for child in list(self._children):
            child.kill()

    def _ask(self, pid: int, *pipe: int) -> int:
        """With a pipe, fork and return the new id. Without, reap `pid` and return its exit code."""
        try:
            socket.send_fds(self._control, [b"%d" % pid], pipe)
            return int(self._control.recv(32))
        except (OSError, ValueError):
            raise ChildError(
                "the server that starts child processes has ended; see its output above"
            ) from None

    def _until(self, done: Callable[[], bool], awaited: Child, timeout: float) -> None:
        deadline = time.monotonic() + timeout
        while not done():
            ready = wait([child._pipe for child in self._children], max(0, deadline - time.monotonic()))
            for child in [child for child in self._children if child._pipe in ready]:
                child._read()
            if not done() and time.monotonic() >= deadline:
                raise TimeoutError(
                    f"{awaited.name} (process {awaited.pid}) did not answer within {timeout:g} s"
                )


def _raw(value: object) -> msgspec.Raw:
    return msgspec.Raw(msgpack.encode(value))


def _serve(descriptor: int, preload: list[str]) -> NoReturn:
    gc.disable()
    for module in preload:
        importlib.import_module(module)
    gc.freeze()  # A full collection in a child would copy every page that it shares with this process.
    gc.enable()
    control, children = socket.socket(fileno=descriptor), set[int]()
    with contextlib.suppress(ConnectionError):
        while True:
            request, pipes, _, _ = socket.recv_fds(control, 32, 1)
            if not request:
                break
            if not pipes:
                children.remove(int(request))
                answer = os.waitstatus_to_exitcode(os.waitpid(int(request), 0)[1])
            elif answer := os.fork():
                children.add(answer)
                os.close(pipes[0])
            else:
                control.close()
                _run(pipes[0])
            control.send(b"%d" % answer)
    for pid in children:
        os.kill(pid, signal.SIGKILL)
    for pid in children:
        os.waitpid(pid, 0)
    os._exit(0)


def _run(descriptor: int) -> NoReturn:
    os.set_inheritable(descriptor, False)
    pipe, status = Connection(descriptor), 1
    try:
        parent = Parent(pipe)
        start = parent.recv(_Start)
        os.environ.update(start.env)
        function = getattr(importlib.import_module(start.module), start.function)
        parameters = list(inspect.signature(function, eval_str=True).parameters.values())[1:]
        kinds = [Any if p.annotation is p.empty else p.annotation for p in parameters]
        kinds += kinds[-1:] * len(start.args)  # For *args.
        args = [msgpack.decode(arg, type=kind) for arg, kind in zip(start.args, kinds, strict=False)]
        parent.send(function(parent, *args))
        status = 0
    except BaseException as error:
        failure = _Frame(_raw(None), str(error), traceback.format_exc(), type(error).__name__)
        pipe.send_bytes(msgpack.encode(failure))
    finally:
        with contextlib.suppress(Exception):
            sys.stdout.flush()
            sys.stderr.flush()
        os._exit(status)
