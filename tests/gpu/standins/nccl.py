"""A libnccl for the real nccl4py to load, as unkind as NCCL may be.

- The "GPU" runs one kernel at a time, in launch order, and a kernel ends only if its peer's runs too.
- A kernel whose peer has died spins until it is revoked or aborted, and reports nothing.
- A kernel that is stopped leaves rubbish in its own buffer, and sends rubbish to its peer.
- An abort waits for every kernel on the GPU, as cudaFree does.
"""

import contextlib
import ctypes
import itertools
import os
import queue
import secrets
import select
import socket
import struct
import threading
import time
from ctypes import c_int, c_size_t, c_void_p
from types import SimpleNamespace

from . import cuda, native, require

SUCCESS, REMOTE_ERROR, IN_PROGRESS = 0, 6, 7
log = []
"""(call, communicator) for each init, launch, revoke and abort."""
may_abort = threading.Event()
"""Clear it to make aborts block."""
may_run = threading.Event()
"""Clear it to keep kernels from making progress."""
comms = {}
_numbers = itertools.count(1)
_kernels = queue.Queue()
_in_call = threading.Lock()
_callbacks = []
_listeners = {}


class _Stopped(Exception):
    pass


class Comm:
    def __init__(self, rank, name):
        self.rank, self.thread = rank, threading.current_thread()
        self.state, self.fault = SUCCESS, SUCCESS
        self.awaited = self.connected = self.met = self.revoked = self.stopped = False
        self.sock, self.kernels = None, []
        self.begin(lambda: self._connect(name))

    def begin(self, work):
        """Run a call in the background, as a non-blocking communicator does."""

        def run():
            with contextlib.suppress(_Stopped):
                work()
                self.state = SUCCESS

        self.state, self.awaited = IN_PROGRESS, True
        self.job = threading.Thread(target=run, daemon=True)
        self.job.start()

    def _connect(self, name):
        if self.rank == 0:
            with _listeners.pop(name) as listener:
                self._wait([listener], [])
                self.sock = listener.accept()[0]
        else:
            self.sock = socket.socket(socket.AF_UNIX)
            if self.sock.connect_ex(name):
                self._spin()
        self.sock.setblocking(False)
        self._swap(b"init")
        self.connected = True

    def enqueue(self, kernel):
        if not self.met:  # the first launch sets up buffers with the peer's first launch
            self._swap(b"meet")
            self.met = True
        time.sleep(secrets.randbelow(300) / 1e6)  # launches that overlap reach the GPU in any order
        self.kernels.append(kernel)
        kernel.launched = True
        _kernels.put((self, kernel))

    def run(self, kernel):
        data = memoryview((ctypes.c_char * kernel.count).from_address(kernel.address)).cast("B")
        moved = SimpleNamespace(count=0)
        try:
            theirs = struct.unpack(
                "qi?", self._swap(struct.pack("qi?", kernel.count, kernel.dtype, kernel.sends))
            )
            require(
                theirs == (kernel.count, kernel.dtype, not kernel.sends), "a send and a recv do not match"
            )
            while not may_run.wait(0.005):
                self._check()
            self._move(data, kernel.sends, moved)
        except _Stopped:
            if not kernel.sends:
                ctypes.memset(kernel.address, cuda.RUBBISH, kernel.count)
            elif self.met:
                with contextlib.suppress(OSError):
                    self.sock.send(bytes([cuda.RUBBISH]) * (kernel.count - moved.count))
        kernel.ended = True

    def drain(self):
        while not all(kernel.ended for kernel in self.kernels):
            time.sleep(0.001)

    def _swap(self, ours):
        theirs = bytearray(len(ours))
        self._move(memoryview(ours), True, SimpleNamespace(count=0))
        self._move(memoryview(theirs), False, SimpleNamespace(count=0))
        return theirs

    def _move(self, data, sends, moved):
        while moved.count < len(data):
            self._wait(*(([], [self.sock]) if sends else ([self.sock], [])))
            try:
                count = (self.sock.send if sends else self.sock.recv_into)(data[moved.count :])
            except BlockingIOError:
                continue
            except OSError:
                count = 0
            moved.count += count or self._spin()

    def _wait(self, readers, writers):
        self._check()
        while not any(select.select(readers, writers, [], 0.005)):
            self._check()

    def _spin(self):
        self._wait([], [])

    def _check(self):
        if self.stopped:
            raise _Stopped


def _gpu():
    while True:
        comm, kernel = _kernels.get()
        comm.run(kernel)
        _kernels.task_done()


def _comm(number):
    require(number in comms, "a call on a communicator that was aborted")
    require(comms[number].thread is threading.current_thread(), "a call from a thread that does not own it")
    return comms[number]


def _usable(number, call):
    comm = _comm(number)
    require(not comm.awaited, f"{call} while an earlier call was in progress")
    require(not comm.revoked, f"{call} after a revoke")
    log.append((call, number))
    return comm


def _put(address, value, kind=c_int):
    kind.from_address(address).value = value
    return SUCCESS


def _unique_id(out):
    name = b"\0stand-in-nccl-" + secrets.token_hex(16).encode()
    _listeners[name] = socket.socket(socket.AF_UNIX)
    _listeners[name].bind(name)
    _listeners[name].listen()
    ctypes.memmove(out, name.ljust(128, b"\0"), 128)
    return SUCCESS


def _init(out, ranks, rank, count, ids, config):
    cuda.need_context("ncclCommInitRank")
    require((ranks, count) == (2, 1) and rank in (0, 1), "a communicator that is not a pair")
    require(config and c_int.from_address(config + 16).value == 0, "a blocking communicator")
    require(all(c.thread is threading.current_thread() for c in comms.values()), "two owners of one GPU")
    comms[number := next(_numbers)] = Comm(rank, ctypes.string_at(ids, 128).rstrip(b"\0"))
    log.append(("init", number))
    _put(out, number, c_void_p)
    return IN_PROGRESS


def _launch(sends, address, count, dtype, peer, number, stream):
    comm = _usable(number, "launch")
    require(peer == 1 - comm.rank and dtype == 1 and count > 0, "a wrong peer, dtype or count")
    require(stream in cuda.raw_streams, "a launch on a stream that is not the link's own")
    if comm.fault:
        comm.awaited = True
        return comm.fault
    kernel = SimpleNamespace(
        sends=sends, address=address, count=count, dtype=dtype, launched=False, ended=False
    )
    cuda.raw_streams[stream] = kernel
    comm.begin(lambda: comm.enqueue(kernel))
    return IN_PROGRESS


def _state(number, out):
    comm = _comm(number)
    state = comm.state or comm.fault
    comm.awaited &= state != SUCCESS
    return _put(out, state)


def _revoke(number, flags):
    comm = _usable(number, "revoke")
    require(flags == 0 and comm.connected, "a revoke with flags, or before init has ended")
    comm.revoked = comm.stopped = True
    comm.begin(comm.drain)
    return IN_PROGRESS


def _abort(number):
    comm = _comm(number)
    log.append(("abort", number))
    comm.stopped = True
    for other in comms.values():
        running = not all(kernel.ended for kernel in other.kernels)
        require(other.stopped or not running or comm.fault, "an abort beside a kernel that was not revoked")
    comm.job.join()
    _kernels.join()
    may_abort.wait()
    if comm.sock:
        comm.sock.close()
    del comms[number]
    return SUCCESS


def _version(out):
    return _put(out, int(os.environ.get("STANDIN_NCCL_VERSION", 22809)))


_LAUNCH = [c_void_p, c_size_t, c_int, c_int, c_void_p, c_void_p]
_CALLS = {
    "ncclGetVersion": (_version, [c_void_p]),
    "ncclGetUniqueId": (_unique_id, [c_void_p]),
    "ncclCommInitRankScalable": (_init, [c_void_p, c_int, c_int, c_int, c_void_p, c_void_p]),
    "ncclCommCuDevice": (lambda number, out: _put(out, 0), [c_void_p, c_void_p]),
    "ncclSend": (lambda *arguments: _launch(True, *arguments), _LAUNCH),
    "ncclRecv": (lambda *arguments: _launch(False, *arguments), _LAUNCH),
    "ncclCommGetAsyncError": (_state, [c_void_p, c_void_p]),
    "ncclCommRevoke": (_revoke, [c_void_p, c_int]),
    "ncclCommAbort": (_abort, [c_void_p]),
}


def _source():
    lines = [
        'extern "C" {',
        'const char* ncclGetErrorString(int) { return "a stand-in\'s error"; }',
        'const char* ncclGetLastError(void*) { return ""; }',
    ]
    for name, (_, kinds) in _CALLS.items():
        typed = ", ".join(f"{'int' if kind is c_int else 'void*'} a{i}" for i, kind in enumerate(kinds))
        bare = ", ".join(f"a{i}" for i in range(len(kinds)))
        lines.append(f"int (*{name}_)({typed}); int {name}({typed}) {{ return {name}_({bare}); }}")
    return "\n".join([*lines, "}"])


def _guarded(function):
    def call(*arguments):
        require(_in_call.acquire(blocking=False), "two threads inside NCCL at once")
        try:
            return function(*arguments)
        except BaseException as error:
            require(False, f"the stand-in failed with {error!r}")
        finally:
            _in_call.release()

    return call


def install():
    library = native.library(_source(), "libnccl.so.2")
    for name, (function, kinds) in _CALLS.items():
        _callbacks.append(ctypes.CFUNCTYPE(c_int, *kinds)(_guarded(function)))
        c_void_p.in_dll(library, f"{name}_").value = ctypes.cast(_callbacks[-1], c_void_p).value
    from nccl.core import communicator

    communicator.Device = lambda index: SimpleNamespace(device_id=None)  # the index of a host tensor
    may_abort.set()
    may_run.set()
    threading.Thread(target=_gpu, name="stand-in-gpu", daemon=True).start()
