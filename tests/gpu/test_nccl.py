"""What is special about nccl: launch order, attendance, and getting rid of a dead peer's communicator."""

import contextlib
import threading
import time
import types

import anyio
import psutil
import pytest
import torch

import transport
from tests.gpu.rigs import MIB, hear, options
from tests.procs import until

from . import rigs

everywhere = pytest.mark.parametrize("case", rigs.cases("nccl"))
STANDIN = rigs.standin("nccl")


def _full(case, count, value):
    return {"w": torch.full((count,), value, dtype=torch.uint8, device=case.device)}


def _values(message):
    return message.tensors["w"].unique().tolist()


async def _soon(condition):
    await anyio.to_thread.run_sync(until, condition, 10)


async def _mesh(parent, case, me, rounds):
    got = []

    async def send(address):
        async with transport.connect(address, **options(case)) as sender:
            for _ in range(rounds):
                await sender.send(_full(case, 2 * MIB + 1, me), meta=me)

    async def drain(receiver):
        async with receiver:
            got.extend([(message.meta, _values(message)) async for message in receiver])

    async with transport.listen(**options(case)) as listener, anyio.create_task_group() as group:
        parent.send(listener.address)
        others = [address for address in await hear(parent) if address != listener.address]
        for address in others:
            group.start_soon(send, address)
        for _ in others:
            group.start_soon(drain, await listener.accept())
    await _soon(lambda: not any("nccl" in thread.name for thread in threading.enumerate()))
    return sorted(got)


@everywhere
def test_links_in_both_directions_between_all_processes_do_not_deadlock(spawn, case):
    members = [rigs.start(spawn, case, _mesh, me, 5) for me in range(3)]
    addresses = [member.recv() for member in members]
    for member in members:
        member.send(addresses)
    for me, member in enumerate(members):
        assert member.recv() == [(other, [other]) for other in range(3) if other != me for _ in range(5)]


async def _send(parent, case, address, value=1, count=3 * MIB, lease=60.0):
    async with transport.connect(address, **options(case, lease)) as sender:
        await sender.send(_full(case, count, value))


async def _come_late(parent, case, background):
    from .standins import nccl

    async with transport.listen(**options(case)) as listener:
        parent.send(listener.address)
        async with await listener.accept() as receiver:
            if background:
                await _soon(lambda: ("launch", 1) in nccl.log)
            else:
                await anyio.sleep(0.3)
                assert nccl.log == [("init", 1)]
            return _values(await receiver.recv())


@pytest.mark.parametrize("background", [0, 1])
def test_nothing_is_launched_until_both_callers_wait_unless_that_is_lifted(spawn, background):
    receiver = rigs.start(spawn, STANDIN, _come_late, background, RL_BRIDGE_NCCL_BACKGROUND=str(background))
    sender = rigs.start(spawn, STANDIN, _send, receiver.recv())
    assert receiver.recv() == [1]
    sender.recv()


async def _hang_in_a_kernel(parent, case, address):
    from .standins import nccl

    nccl.may_run.clear()
    await _send(parent, case, address)


async def _lose_two(parent, case, block):
    from .standins import nccl

    targets = [_full(case, 3 * MIB, 9) for _ in range(2)]

    async def lose(receiver, into):
        with pytest.raises(transport.PeerLost):
            async with receiver:
                await receiver.recv(into=into)

    if block:
        nccl.may_abort.clear()
    async with transport.listen(**options(case, lease=2.0)) as listener:
        parent.send(listener.address)
        async with anyio.create_task_group() as group:
            for into in targets:
                group.start_soon(lose, await listener.accept(), into)
                await _soon(lambda: all(len(comm.kernels) == 2 for comm in nccl.comms.values()))
                parent.send("stuck")
        if block:
            await _soon(lambda: "abort" in dict(nccl.log))
            assert len(nccl.comms) == 2  # the calls and the closes have returned all the same
            nccl.may_abort.set()
        await _soon(lambda: not nccl.comms)
        assert all((into["w"] == 9).all() for into in targets)  # the rubbish went into the link's own buffers
        parent.send([call for call, _ in nccl.log if call in ("revoke", "abort")])
        async with await listener.accept() as receiver:
            return _values(await receiver.recv())


@pytest.mark.parametrize("block", [False, True], ids=["quick-abort", "blocking-abort"])
def test_every_stuck_link_is_revoked_before_any_is_aborted_and_a_new_link_works(spawn, block):
    survivor = rigs.start(spawn, STANDIN, _lose_two, block)
    address = survivor.recv()
    victims = []
    for _ in range(2):
        victims.append(rigs.start(spawn, STANDIN, _hang_in_a_kernel, address))
        assert survivor.recv() == "stuck"
    victims[0].kill()
    victims[1].freeze()  # found a lease later: an abort before then would wait for its kernel forever
    assert survivor.recv() == ["revoke", "revoke", "abort", "abort"]
    rigs.start(spawn, STANDIN, _send, address, 5).recv()
    assert survivor.recv() == [5]


async def _flood(parent, case, address):
    async with transport.connect(address, **options(case)) as sender:
        while True:
            await sender.send(_full(case, 16 * MIB, 1))


async def _outlive(parent, case, deaths):
    async with transport.listen(**options(case)) as listener:
        parent.send(listener.address)
        for _ in range(deaths):
            with pytest.raises(transport.PeerLost):  # noqa: PT012
                async with await listener.accept() as receiver:
                    await receiver.recv()
                    parent.send("flowing")
                    async for message in receiver:
                        assert int(message.tensors["w"].min()) == int(message.tensors["w"].max()) == 1
        async with await listener.accept() as receiver:
            return _values(await receiver.recv())


@everywhere
def test_a_survivor_takes_a_new_link_after_each_death(spawn, case):
    survivor = rigs.start(spawn, case, _outlive, 2)
    address = survivor.recv()
    for _ in range(2):
        victim = rigs.start(spawn, case, _flood, address)
        assert survivor.recv() == "flowing"
        victim.kill()
    rigs.start(spawn, case, _send, address, 5).recv()
    assert survivor.recv() == [5]


async def _send_rubbish(parent, case, address):
    """Its kernel is stopped by a fault that NCCL reports, which lets the peer's kernel end as if all were well."""
    from .standins import cuda, nccl

    def strike(event, query=cuda.driver_api.cuEventQuery):
        time.sleep(0.1)
        nccl.comms[1].fault, nccl.comms[1].stopped = nccl.REMOTE_ERROR, True
        time.sleep(0.3)  # the peer's kernel ends long before this end can tell it anything
        return query(event)

    nccl.may_run.clear()
    cuda.driver_api.cuEventQuery = strike
    with pytest.raises(transport.PeerLost, match="NCCL reports"):
        await _send(parent, case, address, count=1000)


async def _receive_nothing(parent, case):
    into = _full(case, 1000, 9)
    async with transport.listen(**options(case)) as listener:
        parent.send(listener.address)
        with pytest.raises(transport.PeerLost) as caught:
            async with await listener.accept() as receiver:
                await receiver.recv(into=into)
    assert (into["w"] == 9).all()
    return str(caught.value)


def test_bytes_from_a_kernel_that_was_stopped_are_not_delivered(spawn):
    receiver = rigs.start(spawn, STANDIN, _receive_nothing)
    rigs.start(spawn, STANDIN, _send_rubbish, receiver.recv()).recv()
    receiver.recv()


def test_a_revoked_link_waits_for_its_abort_however_long_that_is_put_off(monkeypatch):
    from transport._runtime.cuda import nccl
    from transport.backends import _nccl_owner

    comm = types.SimpleNamespace(ready=lambda: True, launch=lambda *_: None, revoke=lambda: None)
    monkeypatch.setattr(nccl, "Communicator", lambda *_: comm)
    monkeypatch.setattr(_nccl_owner, "_REVOKE_SECONDS", -1.0)
    lane = _nccl_owner.Lane()
    lane.connect(b"", sending=True)
    lane.launch(torch.zeros(1), stream=0)
    assert [lane.stop(), lane.stop()] == [False, True]


async def _stall(parent, case, address):
    from .standins import nccl

    nccl.may_run.clear()
    with pytest.raises(
        transport.PeerLost, match=r"did not move 1000 bytes within 1 s.*RL_BRIDGE_NCCL_TIMEOUT"
    ):
        await _send(parent, case, address, count=1000)
    await _soon(lambda: not nccl.comms)


def test_a_kernel_that_is_stuck_beside_a_healthy_control_connection_meets_a_deadline(spawn):
    receiver = rigs.start(spawn, STANDIN, _receive_nothing)
    rigs.start(spawn, STANDIN, _stall, receiver.recv(), RL_BRIDGE_NCCL_TIMEOUT="1").recv()
    receiver.recv()


async def _listen(parent, case):
    async with transport.listen(**options(case)) as listener:
        parent.send(listener.address)
        await hear(parent)


@pytest.mark.parametrize(
    ("env", "reason"),
    [
        ({"STANDIN_GPUS": "shared"}, "both ends are on one GPU.*cuda_ipc"),
        ({"STANDIN_NCCL_VERSION": "22705"}, "NCCL 2.27.5 cannot revoke"),
        ({"NCCL_COMM_BLOCKING": "1"}, "NCCL_COMM_BLOCKING.*unset it"),
        ({"NCCL_COMM_ID": "127.0.0.1:1"}, "NCCL_COMM_ID.*unset it"),
        ({"RL_BRIDGE_CUDA_CHUNK_MIB": "0"}, "RL_BRIDGE_CUDA_CHUNK_MIB must be a whole number from 1"),
    ],
)
def test_what_cannot_work_is_refused_with_the_remedy(spawn, env, reason):
    listener = rigs.start(spawn, STANDIN, _listen, **env)
    with pytest.raises(transport.BackendUnavailable, match=reason):
        rigs.start(spawn, STANDIN, _send, listener.recv(), **env).recv()


async def _idle(parent, case, address):
    with contextlib.suppress(transport.PeerLost):
        async with transport.connect(address, **options(case)):
            parent.send("open")
            await hear(parent)


def test_an_idle_link_does_not_poll(spawn):
    listener = rigs.start(spawn, STANDIN, _listen)
    sender = rigs.start(spawn, STANDIN, _idle, listener.recv())
    assert sender.recv() == "open"

    def wakeups():
        threads = psutil.Process(sender.pid).threads()
        return sum(psutil.Process(thread.id).num_ctx_switches().voluntary for thread in threads)

    def quiet():
        before = wakeups()
        time.sleep(0.3)
        return wakeups() - before < 10

    until(quiet, 5)  # once the set-up is over
