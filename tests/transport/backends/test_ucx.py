"""What is special about `ucx`. Whatever loads UCX runs in a child, since it cannot be unloaded."""

import contextlib
import ctypes
import importlib.machinery
import logging
import os
import re
import signal
import socket
import subprocess
import sys
import threading
import time
import tomllib
import types
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import anyio
import msgspec
import psutil
import pytest
import torch

import transport
from tests import ROOT
from tests.fault_points import arm, tune
from tests.procs import until
from tests.transport import samples
from transport._link import registry
from transport.backends import Payload, _rdma
from transport.backends._ucx import Ucx, library
from transport.backends._ucx.listener import UcxListener

MIB = 1 << 20
both_paths = pytest.mark.parametrize("env", [{"UCX_TLS": "all"}, {}], ids=["shared-memory", "tcp"])


class End:
    """A `Setup` for one of two ends in this process. `overhear` sees each reply before the backend does."""

    named, device, lease = True, torch.device("cpu"), 30.0

    def __init__(self, sending, control, side, host, overhear):
        self.sending, self.local_host, self.aborted = sending, host, threading.Event()
        self._control, self._side, self._overhear = control, side, overhear

    def exchange(self, data=b""):
        self._control.send(b"." + data)
        self._overhear(reply := self._control.recv(4096)[1:])
        return reply

    def stream(self):
        return self._side


@contextlib.contextmanager
def opened(host="127.0.0.1", overhear=lambda data: None):
    """A sending and a receiving backend, and threads to call them on."""
    controls, sides = socket.socketpair(type=socket.SOCK_SEQPACKET), socket.socketpair()
    ends = Ucx(), Ucx()
    with controls[0], controls[1], ThreadPoolExecutor(2) as pool:
        try:
            setups = [End(i == 0, controls[i], sides[i], host, overhear) for i in range(2)]
            list(pool.map(Ucx.open, ends, setups))
            yield *ends, pool
        finally:
            for end in ends:
                end.abort()
                end.close()


def move(link, sources, targets):
    sender, receiver, pool = link
    sent = pool.submit(sender.send, Payload(sources))
    receiver.recv(Payload(targets))
    sent.result()


def listening():
    return {c.laddr for c in psutil.Process().net_connections() if c.status == psutil.CONN_LISTEN}


def _stranger_comes_first(parent):
    seen = {}

    def intrude(host, port):
        ucx = library.load()
        from ucxx._lib.arr import Array

        worker = ucx.UCXWorker(ucx.UCXContext(library.options({}, {}, host)))
        endpoint = worker.create_endpoint_from_hostname(host, port, True)
        words, junk = Array(bytes(16)), Array(bytes(MIB))
        requests = [endpoint.tag_send(junk, ucx.UCXXTag(0)), endpoint.stream_send(words)]
        until(lambda: worker.progress() or (not endpoint.alive and all(r.completed for r in requests)))
        with pytest.raises(ucx.UCXError):
            requests[0].check_error()

    def overhear(reply):
        if b"secret" in reply:  # the listener is open, and its peer has yet to connect
            seen.update(msgspec.msgpack.decode(reply), listening=listening())
            intrude(seen["host"], seen["port"])

    source, target = samples.noise(MIB, 1), torch.zeros(MIB, dtype=torch.uint8)
    with opened(overhear=overhear) as link:
        move(link, [source], [target])
        assert torch.equal(source, target)
        assert (seen["host"], seen["port"]) in seen["listening"] - listening()
        assert {address.ip for address in seen["listening"] | listening()} == {"127.0.0.1"}


@both_paths
def test_the_listener_is_on_loopback_refuses_a_stranger_and_closes_behind_the_peer(spawn, env):
    spawn(_stranger_comes_first, env=env).recv()


def _silent_while_the_listener_closes(parent):
    ucx = library.load()
    worker = ucx.UCXWorker(ucx.UCXContext(library.options({}, {}, "127.0.0.1"), (ucx.Feature.STREAM,)))
    listener = UcxListener(worker, "127.0.0.1", b"secret")
    with socket.create_connection(("127.0.0.1", listener.port), timeout=10) as silent:
        # UCX accepts it on a thread of its own.
        until(lambda: silent.getsockname() in [c.raddr for c in psutil.Process().net_connections("tcp")])
        time.sleep(0.02)
        listener.close()
        return silent.recv(1)


def test_no_half_made_connection_outlives_the_listener_that_it_would_call_into(spawn):
    assert spawn(_silent_while_the_listener_closes).recv() == b""


def _peer_dies_between_connect_and_send(parent):
    """UCX logs a line on each side of its `connect`, and offers no other way to act there."""
    library.load()
    peer, killed = None, []

    @ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_uint, ctypes.c_char_p, *[ctypes.c_void_p] * 4)
    def logged(_file, _line, function, _level, _component, form, arguments):
        line = ctypes.create_string_buffer(256)
        ctypes.CDLL(None).vsnprintf(line, 256, ctypes.c_void_p(form), ctypes.c_void_p(arguments))
        if peer and b"CLOSED -> CONNECTING" in line.value and not killed:
            os.kill(peer, signal.SIGSTOP)  # it accepts nothing more, so its death resets the connection
            killed.append(os.waitid(os.P_PID, peer, os.WSTOPPED))
        elif killed and function == b"ucs_socket_connect":
            os.kill(peer, signal.SIGKILL)
            os.waitid(os.P_PID, peer, os.WEXITED | os.WNOWAIT)
        return 0

    ctypes.CDLL("libucs.so.0").ucs_log_push_handler(logged)
    while not killed:  # the ports decide which end connects
        pairs = socket.socketpair(type=socket.SOCK_SEQPACKET), socket.socketpair()
        peer, end, error = os.fork(), Ucx(), None
        for pair in pairs:
            pair[not peer].close()
        try:
            end.open(End(bool(peer), *(pair[bool(peer)] for pair in pairs), "127.0.0.1", lambda data: None))
        except transport.BackendUnavailable as raised:
            error = raised
        finally:
            end.close()
            if not peer:
                os._exit(0)
        os.waitpid(peer, 0)
    return str(error)


def test_a_peer_that_dies_while_ucx_connects_is_an_error(spawn):
    env = {"UCX_LOG_LEVEL": "debug", "UCX_LOG_FILE": os.devnull, "UCX_PROTO_INFO": "n", "UCX_TLS": "tcp"}
    assert "UCX cannot reach" in spawn(_peer_dies_between_connect_and_send, env=env).recv()


def _copies_made(parent, host):
    calls = []
    arm("chunk.pack", lambda _: calls.append("pack"))
    arm("chunk.unpack", lambda _: calls.append("unpack"))
    source = samples.noise(21 * MIB, 1)
    cuts, other_cuts = [3 * MIB + 1, 7 * MIB, 11 * MIB - 1], [5 * MIB + 3, 16 * MIB - 3]
    made = []
    with opened(host) as link:
        for sent, wanted in [(cuts, cuts), (cuts, [21 * MIB]), (cuts, other_cuts), (4096, 4096)]:
            target = torch.zeros_like(source)
            move(link, source.split(sent), target.split(wanted))
            assert torch.equal(source, target)
            made.append(sorted(set(calls)))
            calls.clear()
    return made


@pytest.mark.parametrize("host", ["127.0.0.1", "::1"])
def test_contiguous_ranges_are_not_copied_and_the_two_ends_may_cut_them_differently(spawn, host):
    assert spawn(_copies_made, host).recv() == [[], [], ["unpack"], ["pack", "unpack"]]


def _cut_off(parent):
    source, target = samples.noise(48 * MIB, 1), torch.zeros(48 * MIB, dtype=torch.uint8)
    payload = Payload([target])
    with opened() as (sender, receiver, pool):

        def stall(chunk):
            if chunk.offset == 32 * MIB:
                receiver.abort()
                received.exception()

        arm("chunk.pack", stall)
        received = pool.submit(receiver.recv, payload)
        with pytest.raises(transport.PeerLost):
            sender.send(Payload([torch.stack([source, source], 1)[:, 0]]))
        assert isinstance(received.exception(), transport.PeerLost)
    arrived = payload.arrived()
    assert 0 < arrived <= 32 * MIB
    assert torch.equal(target[:arrived], source[:arrived])


def test_a_transfer_that_is_cut_off_marks_what_has_landed(spawn):
    spawn(_cut_off).recv()


def _abandon_sends(parent):
    source = torch.ones(32 * MIB, dtype=torch.uint8)
    descriptors = []
    for _ in range(3):
        with opened() as (sender, receiver, pool):
            sent = pool.submit(sender.send, Payload([source]))

            def stall(chunk, sender=sender, sent=sent):
                time.sleep(0.03)  # the sender fills its queue
                sender.abort()
                sent.exception()

            arm("chunk.unpack", stall)
            with pytest.raises((transport.PeerLost, OSError)):
                receiver.recv(Payload(torch.empty_like(source).split(4096)))
            assert isinstance(sent.exception(), transport.PeerLost)
        descriptors.append(psutil.Process().num_fds())
    return descriptors


@both_paths
def test_links_that_break_with_sends_in_flight_leak_no_worker(spawn, env):
    assert len(set(spawn(_abandon_sends, env=env).recv())) == 1


def _cpu_while_waiting(parent):
    def share_of_a_core():
        time.sleep(0.1)
        began, start = time.monotonic(), time.process_time()
        time.sleep(0.3)
        return (time.process_time() - start) / (time.monotonic() - began)

    source, target = samples.noise(32 * MIB, 1), torch.zeros(32 * MIB, dtype=torch.uint8)
    with opened() as (sender, receiver, pool):
        shares = {"idle": share_of_a_core()}
        received = pool.submit(receiver.recv, Payload([target]))
        shares["receive pending"] = share_of_a_core()
        sender.send(Payload([source]))
        received.result()

        # A receiver that stops in mid-transfer leaves the sender with a full queue.
        def stall(chunk):
            shares["send stalled"] = shares.get("send stalled") or share_of_a_core()

        arm("chunk.unpack", stall)
        move((sender, receiver, pool), [source], target.split(4096))
    return shares


@both_paths
def test_waiting_does_not_spin(spawn, env):
    shares = spawn(_cpu_while_waiting, env=env).recv()
    assert len(shares) == 3
    assert max(shares.values()) < 0.15, shares


def _many_links(parent):
    def state():
        caught = re.search(r"SigCgt:\s*(\w+)", Path("/proc/self/status").read_text())[1]
        return int(caught, 16) & 0x7FFFFFFF, dict(os.environ)

    async def main():
        async with transport.listen(backend="ucx") as listener, anyio.create_task_group() as group:

            async def send(number):
                async with transport.connect(listener.address) as sender:
                    await sender.send({"w": samples.noise(5 * MIB, number)}, number)

            async def check(receiver):
                async with receiver:
                    async for message in receiver:
                        assert torch.equal(message.tensors["w"], samples.noise(5 * MIB, message.meta))
                        got.append(message.meta)

            for number in range(6):
                group.start_soon(send, number)
            for _ in range(6):
                group.start_soon(check, await listener.accept())

    before, got, descriptors = state(), [], []
    for _ in range(2):
        anyio.run(main)
        descriptors.append(psutil.Process().num_fds())
    assert sorted(got) == sorted([*range(6)] * 2)
    assert descriptors[0] == descriptors[1]
    assert state() == before


def test_many_links_in_one_process_leave_no_signal_handler_variable_or_descriptor(spawn):
    spawn(_many_links, env={"UCX_MAX_RNDV_RAILS": "2"}).recv()


def _one_end(parent, sending):
    async def main():
        if sending:
            async with transport.connect(parent.recv(), backend="ucx") as sender:
                await sender.send({"w": samples.noise(9 * MIB, 1)})
                return bool(re.search("/dev/shm/ucx|/SYSV", Path("/proc/self/maps").read_text()))
        async with transport.listen(backend="ucx") as listener:
            parent.send(listener.address)
            async with await listener.accept() as receiver:
                return torch.equal((await receiver.recv()).tensors["w"], samples.noise(9 * MIB, 1))

    return anyio.run(main)


def two_ends(spawn, sending, receiving):
    sender, receiver = spawn(_one_end, True, env=sending), spawn(_one_end, False, env=receiving)
    sender.send(receiver.recv())
    return sender, receiver


@pytest.mark.parametrize(("env", "shared_memory"), [({"UCX_TLS": "posix,tcp"}, True), ({}, False)], ids=str)
def test_the_user_chooses_the_transports_and_one_sides_segment_sizes_bind_both(spawn, env, shared_memory):
    """By default UCX makes no shared segment, which a kill at the wrong moment would leave behind."""
    small = {"UCX_TCP_TX_SEG_SIZE": "16k", "UCX_TCP_RX_SEG_SIZE": "16k"}
    sender, receiver = two_ends(spawn, env, env | small)
    assert (sender.recv(), receiver.recv()) == (shared_memory, True)


def test_segment_sizes_that_differ_are_refused(spawn):
    sender, _ = two_ends(spawn, {"UCX_TCP_RX_SEG_SIZE": "64k"}, {"UCX_TCP_RX_SEG_SIZE": "128k"})
    with pytest.raises(transport.BackendUnavailable, match=r"64K.*128K.*set them alike"):
        sender.recv()


def test_a_setting_that_ucx_rejects_is_named(spawn):
    sender, _ = two_ends(spawn, {"UCX_RNDV_THRESH": "lots"}, {})
    with pytest.raises(transport.BackendUnavailable, match=r"UCX_RNDV_THRESH.*lots"):
        sender.recv()


def test_no_default_overrides_a_variable_of_the_users():
    defaults = library.options({}, {}, "127.0.0.1")
    assert {"NET_DEVICES", "RNDV_THRESH", "MM_ERROR_HANDLING", "TCP_TX_SEG_SIZE"} <= defaults.keys()
    for name, value in defaults.items():
        assert name not in library.options({f"UCX_{name}": value}, {}, "127.0.0.1")
    assert "MM_ERROR_HANDLING" not in library.options({"UCX_POSIX_ERROR_HANDLING": "n"}, {}, "127.0.0.1")
    assert "NET_DEVICES" not in library.options({}, {}, "192.0.2.1")


def test_an_address_family_that_would_crash_ucx_is_refused():
    with pytest.raises(transport.BackendUnavailable, match="UCX_TCP_AF_PRIO must start with inet6"):
        library.options({"UCX_TCP_AF_PRIO": "inet,inet6"}, {}, "::1")


LEFT_OPEN = """
import asyncio, atexit, contextlib, psutil, threading, torch, transport

@atexit.register  # first, so it runs last: each live UCX worker would add a port to the channel's own
def ports():
    print(sum(c.status == psutil.CONN_LISTEN for c in psutil.Process().net_connections()))

async def main():
    async with transport.listen(backend="ucx") as listener:
        async with transport.connect(listener.address) as idle, transport.connect(listener.address) as busy:
            _, receiver = await listener.accept(), await listener.accept()
            data = torch.ones(64 << 20, dtype=torch.uint8)
            into = {"w": torch.zeros_like(data)}
            with contextlib.suppress(Exception):
                while True:
                    await asyncio.gather(busy.send({"w": data}), receiver.recv(into=into))
                    moving.set()
            await asyncio.Event().wait()  # a daemon thread that is inside torch at exit aborts the process

moving = threading.Event()
threading.Thread(target=asyncio.run, args=(main(),), daemon=True).start()
print(moving.wait(60))
"""


def test_the_interpreter_exits_cleanly_with_one_link_idle_and_one_in_mid_transfer():
    result = subprocess.run([sys.executable, "-c", LEFT_OPEN], capture_output=True, text=True, timeout=90)
    lines = [
        line for line in result.stdout.splitlines() if "UCX  WARN" not in line
    ]  # about the cut-off sends
    assert (result.returncode, lines, result.stderr) == (0, ["True", "1"], "")


async def _chosen(backend):
    async with transport.listen(backend=backend) as listener, transport.connect(listener.address) as sender:
        return sender.backend


def test_without_ucxx_the_error_has_the_install_line_of_the_pinned_version(monkeypatch):
    monkeypatch.setitem(sys.modules, "ucxx", None)
    with pytest.raises(transport.BackendUnavailable, match="ucxx is not installed") as raised:
        anyio.run(_chosen, "ucx")
    requirement, cuda = re.search(r"pip install '(ucxx-(cu\d+)\S+)'", str(raised.value)).groups()
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert extras[f"ucx-{cuda}"] == [requirement]


def _auto(parent, folder, port_state, system):
    (folder / "mlx5_0/ports/1").mkdir(parents=True)
    (folder / "mlx5_0/ports/1/state").write_text(port_state)
    tune(_rdma, "SYSFS", folder)
    if system:  # a wheel with the module passes the cheap checks, as a system UCX does
        library.load()
        (folder / "lib/ucx").mkdir(parents=True)
        (folder / "lib/ucx/libuct_ib.so.0").touch()
        spec = importlib.machinery.ModuleSpec("libucx", None, origin=str(folder / "__init__.py"))
        sys.modules["libucx"] = types.SimpleNamespace(__spec__=spec)
    registry.load("shm").rank = registry.load("cuda_ipc").rank = None
    lines = []
    logger = logging.getLogger("transport")
    logger.setLevel(logging.INFO)
    logger.addFilter(lambda record: lines.append(record.getMessage()))
    return anyio.run(_chosen, "auto"), "\n".join(lines), "ucxx" in sys.modules


@pytest.mark.parametrize(
    ("port_state", "devices", "system", "reason"),
    [
        ("1: DOWN", {}, False, "no active RDMA device"),
        ("4: ACTIVE", {}, False, "a link on loopback"),
        ("4: ACTIVE", {"UCX_NET_DEVICES": "lo"}, False, "RAPIDS_LIBUCX_PREFER_SYSTEM_LIBRARY"),
        ("4: ACTIVE", {"UCX_NET_DEVICES": "lo"}, True, "no RDMA transport"),
    ],
)
def test_auto_passes_over_ucx_without_rdma(spawn, tmp_path, port_state, devices, system, reason):
    chosen, log, loaded = spawn(_auto, tmp_path, port_state, system, env=devices).recv()
    assert (chosen, loaded) == ("tcp", system)
    assert re.search(f"passed over ucx .*{reason}", log)
