"""Child processes for the demo, the benchmarks and the doctor.

    with Supervisor(preload=["torch"]) as supervisor:
        child = supervisor.start("the check", check, url)  # Runs check(parent, url).
        report = child.recv(Report, timeout=60)  # What it sends, and at last what it returns.

        ranks = [supervisor.start(f"trainer {r}", Trainer, r) for r in range(2)]  # Makes Trainer(parent, r).
        gather(ranks)  # Each says when it is made, and then serves calls of its methods.
        losses = ask(ranks, Trainer.step, 1)

Arguments, results and messages are whatever msgspec encodes. The first two are rebuilt as the annotations say,
and messages as `recv` is told.

Children are forked from a server that has done the slow imports once. Unlike multiprocessing's, it pickles
nothing, leaves no file, and has a process group of its own, which the kernel kills when the parent dies.
"""

import contextlib
import fcntl
import functools
import gc
import importlib
import inspect
import os
import pkgutil
import signal
import socket
import subprocess
import sys
import time
import traceback
from collections import deque
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from multiprocessing.connection import Connection, wait
from typing import Any, Concatenate, NoReturn, ParamSpec, TypeAlias, TypeVar, overload

import msgspec
from msgspec import msgpack

T = TypeVar("T")
P = ParamSpec("P")
_Method: TypeAlias = Callable[Concatenate[Any, P], Awaitable[T] | T]


class ChildError(RuntimeError):
    """A child raised, died or ended too early. If it raised, the fields are its error's class, text and traceback."""

    def __init__(self, message: str, kind: str = "", text: str = "", trace: str = "") -> None:
        super().__init__(message)
        self.kind, self.text, self.trace = kind, text, trace
        if trace:
            self.add_note(trace)


class _Frame(msgspec.Struct, array_like=True):
    value: msgspec.Raw
    kind: str = ""
    text: str = ""
    trace: str = ""


class _Call(msgspec.Struct):
    name: str
    args: list[msgspec.Raw]

    def bind(self, function: Callable[..., T], first: object) -> Callable[[], T]:
        kinds = [parameter.annotation for parameter in _signature(function).parameters.values()][1:]
        kinds += kinds[-1:] * len(self.args)  # For *args.
        args = [_decode(arg, kind) for arg, kind in zip(self.args, kinds, strict=False)]
        return functools.partial(function, first, *args)


class Parent:
    """A child's end of its pipe."""

    def __init__(self, pipe: Connection, stack: contextlib.ExitStack) -> None:
        self._pipe, self._stack = pipe, stack

    def send(self, value: object) -> None:
        self._pipe.send_bytes(msgpack.encode(_Frame(_raw(value))))

    def poll(self, timeout: float = 0) -> bool:
        return self._pipe.poll(timeout)

    def recv(self, kind: Any = Any) -> Any:
        return _decode(self._pipe.recv_bytes(), kind)

    def enter(self, context: contextlib.AbstractContextManager[T]) -> T:
        """It stays open until this child raises or is stopped."""
        return self._stack.enter_context(context)

    def calls(self, served: object) -> Iterator[Callable[[], Any]]:
        """Say that `served` is ready, and yield the calls of its methods until `stop`. Send each one's result."""
        self.send(None)
        while call := self.recv(_Call | None):
            yield call.bind(getattr(type(served), call.name), served)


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
    def recv(self, *, timeout: float | None = ...) -> Any: ...
    @overload
    def recv(self, kind: type[T], *, timeout: float | None = ...) -> T: ...
    def recv(self, kind: Any = Any, *, timeout: float | None = None) -> Any:
        """Its next message. The failure of any child is raised here, since this one may be waiting for it."""
        self._supervisor._until(lambda: bool(self._inbox) or self.exit_code is not None, self, timeout)
        if not self._inbox:
            raise ChildError(f"{self.name} has ended, and has nothing more to say")
        return _decode(self._inbox.popleft(), kind)

    def join(self, timeout: float | None = None) -> None:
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
                how = f"exited with status {code}"
                if code < 0:
                    how = f"was killed by {signal.Signals(-code).name}"
                hint = "; the machine may be out of memory" if code == -signal.SIGKILL else ""
                raise ChildError(f"{self.name} (process {self.pid}) {how}{hint}") from None
            return
        if frame.kind:
            self.kill()
            message = f"{self.name} failed: {frame.kind}: {frame.text}"
            raise ChildError(message, frame.kind, frame.text, frame.trace)
        self._inbox.append(frame.value)


class Supervisor:
    """Starts children and kills them all on leaving. Use it from one thread.

    `env` is set before `preload` is imported. Children never see the terminal's Ctrl-C.
    `timeout` is for one answer. A failure is seen at once, so it only bounds a hang.
    """

    def __init__(
        self, preload: Sequence[str] = (), env: Mapping[str, str] | None = None, timeout: float = 300
    ) -> None:
        self._children: list[Child] = []
        self._timeout = timeout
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
        """Run `function(parent, *args)` in a new process, and serve it if it is a class. `name` is for errors."""
        if function.__module__ == "__main__" or not function.__qualname__.isidentifier():
            raise ValueError(f"{function.__qualname__} must be at the top level of an importable module")
        call = _Call(reference(function), [_raw(arg) for arg in args])
        ours, theirs = socket.socketpair()
        with ours, theirs:
            pid = self._ask(0, theirs.fileno())
            child = Child(self, name, pid, Connection(ours.detach()))
        self._children.append(child)
        child.send((call, dict(env or {})))
        return child

    def kill_all(self) -> None:
        """Kill every child, the newest first, and keep the server for more."""
        kill(self._children[::-1])

    def _ask(self, pid: int, *pipe: int) -> int:
        """With a pipe, fork and return the new id. Without, reap `pid` and return its exit code."""
        try:
            socket.send_fds(self._control, [b"%d" % pid], pipe)
            return int(self._control.recv(32))
        except (OSError, ValueError):
            raise ChildError(
                "the server that starts child processes has ended; see its output above"
            ) from None

    def _until(self, done: Callable[[], bool], awaited: Child, timeout: float | None) -> None:
        timeout = self._timeout if timeout is None else timeout
        deadline = time.monotonic() + timeout
        while not done():
            left = min(max(0, deadline - time.monotonic()), 3600)  # `wait` takes no infinity
            ready = wait([child._pipe for child in self._children], left)
            for child in [child for child in self._children if child._pipe in ready]:
                child._read()
            if not done() and time.monotonic() >= deadline:
                raise TimeoutError(
                    f"{awaited.name} (process {awaited.pid}) did not answer within {timeout:g} s"
                )


def gather(children: Sequence[Child], kind: Any = Any) -> list[Any]:
    """The next message of each."""
    return [child.recv(kind) for child in children]


def tell(
    children: Sequence[Child],
    method: _Method[P, T],
    *args: P.args,
    **kwargs: P.kwargs,
) -> Callable[[], list[T]]:
    """Start a method on each child. Returns a function that waits for the results."""
    signature = _signature(method)
    call = _Call(method.__name__, [_raw(arg) for arg in signature.bind(None, *args, **kwargs).args[1:]])
    for child in children:
        child.send(call)
    return functools.partial(gather, children, signature.return_annotation)


def ask(
    children: Sequence[Child],
    method: _Method[P, T],
    *args: P.args,
    **kwargs: P.kwargs,
) -> list[T]:
    return tell(children, method, *args, **kwargs)()


def stop(children: Sequence[Child]) -> None:
    """Have them close what they have entered, and wait until they have ended."""
    for child in children:
        child.send(None)
    for child in children:
        child.join()


def kill(children: Sequence[Child]) -> None:
    for child in children:
        child.kill()


def reference(function: Callable[..., object]) -> str:
    """What `pkgutil.resolve_name` finds it by, in a child."""
    return f"{function.__module__}:{function.__qualname__}"


@functools.cache
def _signature(function: Callable[..., object]) -> inspect.Signature:
    return inspect.signature(function, eval_str=True)


def _raw(value: object) -> msgspec.Raw:
    return msgspec.Raw(msgpack.encode(value))


def _decode(data: bytes | msgspec.Raw, kind: Any) -> Any:
    return msgpack.decode(data, type=Any if kind is inspect.Signature.empty else kind)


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
        with contextlib.ExitStack() as stack:
            parent = Parent(pipe, stack)
            start, env = parent.recv(tuple[_Call, dict[str, str]])
            os.environ.update(env)
            function = pkgutil.resolve_name(start.name)
            result = start.bind(function, parent)()
            if inspect.isclass(function):
                for call in parent.calls(result):
                    parent.send(call())
            else:
                parent.send(result)
        status = 0
    except BaseException as error:
        failure = _Frame(_raw(None), type(error).__name__, str(error), traceback.format_exc())
        pipe.send_bytes(msgpack.encode(failure))
    finally:
        with contextlib.suppress(Exception):
            sys.stdout.flush()
            sys.stderr.flush()
        os._exit(status)
