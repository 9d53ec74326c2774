"""What is special about cuda_ipc: when `auto` takes it, how GPUs are matched, and how long mappings live."""

import logging
import sys

import anyio
import pytest
import torch

import transport
from tests.gpu.rigs import MIB
from tests.procs import until

from . import rigs

everywhere = pytest.mark.parametrize("case", rigs.cases("cuda_ipc"))
STANDIN = rigs.standin("cuda_ipc")


def _calls():
    standin = sys.modules.get("tests.gpu.standins.cuda")
    return standin.calls if standin else []


async def _send(parent, case, address):
    async with transport.connect(address, device=case.device) as sender:
        for step in range(5):
            await sender.send({"w": torch.full((5 * MIB,), step, dtype=torch.uint8, device=case.device)})
    until(lambda: _calls().count("free") >= _calls().count("export") - 1)  # the probe stays
    return _calls().count("export")


async def _receive(parent, case):
    reasons = []
    logging.getLogger("transport").setLevel(logging.INFO)
    logging.getLogger("transport").addFilter(lambda record: reasons.append(record.getMessage()))
    async with transport.listen(device=case.device) as listener:
        parent.send(listener.address)
        async with await listener.accept() as receiver:
            assert [int(m.tensors["w"].max()) async for m in receiver] == list(range(5))
    opened = [call for call in _calls() if call.startswith("open on")]
    if receiver.backend == "cuda_ipc":
        until(lambda: _calls().count("unmap") == len(opened))
    return receiver.backend, opened, "\n".join(reasons)


@everywhere
def test_auto_takes_it_between_two_gpu_processes(spawn, case):
    receiver = rigs.start(spawn, case, _receive)
    rigs.start(spawn, case, _send, receiver.recv()).recv()
    assert receiver.recv()[0] == "cuda_ipc"


@pytest.mark.parametrize(
    ("env", "index"),
    [
        ({"STANDIN_GPUS": "c,b,a", "STANDIN_INDEX": "1"}, 1),
        ({"STANDIN_GPUS": "c,b,a", "STANDIN_INDEX": "1", "STANDIN_NO_PEER_ACCESS": "1"}, 2),
        ({"STANDIN_GPUS": "b", "STANDIN_NO_PEER_ACCESS": "1"}, 0),
    ],
    ids=["peer-access", "no-peer-access", "not-visible"],
)
def test_memory_is_exported_once_mapped_on_a_gpu_found_by_uuid_and_released(spawn, env, index):
    receiver = rigs.start(spawn, STANDIN, _receive, **env)
    assert (
        rigs.start(spawn, STANDIN, _send, receiver.recv(), STANDIN_GPUS="a,b").recv() == 2
    )  # probe and slots
    assert receiver.recv()[:2] == ("cuda_ipc", [f"open on {index}"] * 2)


@pytest.mark.parametrize(
    ("fault", "reason"), [("STANDIN_REFUSE_IPC", "cannot be mapped"), ("STANDIN_BAD_IOMMU", "reads wrongly")]
)
def test_auto_falls_back_and_says_why_and_nothing_is_left(spawn, fault, reason):
    receiver = rigs.start(spawn, STANDIN, _receive, **{fault: "1"})
    assert rigs.start(spawn, STANDIN, _send, receiver.recv()).recv() == 1
    backend, _, log = receiver.recv()
    assert backend == "shm"
    assert reason in log


async def _send_on_many_links(parent, case, address):
    async def send():
        async with transport.connect(address, device=case.device) as sender:
            for size in 100, 2 * MIB + 1, 100:  # the slots grow, which closes one mapping and opens another
                await sender.send({"w": torch.full((size,), 7, dtype=torch.uint8, device=case.device)})

    await send()
    async with anyio.create_task_group() as group:
        for _ in range(3):
            group.start_soon(send)
    return _calls().count("export")


async def _receive_on_many_links(parent, case):
    async def check(receiver):
        async with receiver:
            assert [m.tensors["w"].unique().tolist() async for m in receiver] == [[7]] * 3

    async with transport.listen(**rigs.options(case)) as listener, anyio.create_task_group() as group:
        parent.send(listener.address)
        for _ in range(4):
            group.start_soon(check, await listener.accept())


@everywhere
def test_links_between_two_processes_share_one_probe_while_mappings_come_and_go(spawn, case):
    receiver = rigs.start(spawn, case, _receive_on_many_links)
    exports = rigs.start(spawn, case, _send_on_many_links, receiver.recv()).recv()
    receiver.recv()
    assert case is not STANDIN or exports == 1 + 4 * 2


async def _on_gpu(parent, case, function, last, *args):
    torch.cuda.set_device(torch.cuda.device_count() - 1 if last else 0)
    return await function(parent, case, *args)


@pytest.mark.parametrize("case", [case for case in rigs.cases("cuda_ipc") if case.marks])
def test_the_first_gpu_reaches_the_last(spawn, case):
    receiver = rigs.start(spawn, case, _on_gpu, _receive, True)
    rigs.start(spawn, case, _on_gpu, _send, False, receiver.recv()).recv()
    assert receiver.recv()[0] == "cuda_ipc"


async def _within_one_process(parent, case):
    options = rigs.options(case)
    async with (
        transport.listen(**options) as listener,
        transport.connect(listener.address, **options) as sender,
        await listener.accept() as receiver,
    ):
        await sender.send({"w": torch.arange(5, device=case.device)})
        return (await receiver.recv()).tensors["w"].tolist()


@everywhere
def test_both_ends_may_be_in_one_process(spawn, case):
    assert rigs.start(spawn, case, _within_one_process).recv() == [0, 1, 2, 3, 4]


def _on_the_host(parent):
    async def main():
        async with transport.listen() as listener:
            async with transport.connect(listener.address) as sender:
                assert sender.backend == "shm"
            for backend in ("cuda_ipc", "nccl"):
                with pytest.raises(transport.BackendUnavailable, match="needs a GPU at both ends"):
                    async with transport.connect(listener.address, backend=backend):
                        pass

    for name in [name for name in sys.modules if name.partition(".")[0] == "nccl"]:  # the fork server's
        del sys.modules[name]
    anyio.run(main)
    return {"cupy", "nccl"} & sys.modules.keys()


def test_without_a_gpu_it_declines_and_imports_nothing(spawn):
    assert spawn(_on_the_host).recv() == set()
