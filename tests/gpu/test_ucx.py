"""What `ucx` does for GPUs and RDMA devices. Its other tests are in tests/transport."""

import anyio
import pytest
import torch

import transport
from tests.fault_points import tune
from tests.gpu import hardware
from tests.transport import samples
from transport.backends import _rdma
from transport.backends._ucx import context, library

MIB = 1 << 20
# A port, its rate, and its place on the PCI bus.
PORTS = [
    ("mlx5_0", 400, "root0/switch0/nic"),
    ("mlx5_1", 400, "root0/switch1/nic"),
    ("mlx5_2", 100, "root0/switch1/below/storage-nic"),
    ("mlx5_3", 400, "root1/switch2/nic"),
]


def _sysfs(folder, ports):
    for name, gigabits, place in ports:
        (port := folder / "class" / name / "ports/1").mkdir(parents=True)
        (port / "state").write_text("4: ACTIVE\n")
        (port / "rate").write_text(f"{gigabits} Gb/sec (4X NDR)\n")
        (folder / place).mkdir(parents=True)
        (folder / "class" / name / "device").symlink_to(folder / place)
    return folder / "class"


@pytest.mark.parametrize(
    ("place", "devices"),
    [
        ("root0/switch1/below/gpu", "mlx5_1:1,lo"),
        ("root0/switch3/gpu", "mlx5_0:1,mlx5_1:1,lo"),
        ("root1/switch2/gpu", "mlx5_3:1,lo"),
    ],
)
def test_a_gpu_takes_the_nearest_of_the_fastest_ports(tmp_path, monkeypatch, place, devices):
    monkeypatch.setattr(_rdma, "SYSFS", _sysfs(tmp_path, PORTS))
    assert context.devices_near(tmp_path / place, "127.0.0.1") is None  # sysfs does not show it
    (tmp_path / place).mkdir(parents=True)
    assert context.devices_near(tmp_path / place, "127.0.0.1") == devices


def _count_contexts(parent, sysfs, device):
    if device == "cuda":
        hardware.one_gpu()
    tune(_rdma, "SYSFS", sysfs)
    ucx, made = library.load(), []
    ucx.UCXContext = lambda *args, new=ucx.UCXContext: made.append(None) or new(*args)

    async def send(address, seed):
        async with transport.connect(address, device=device) as sender:
            await sender.send({"w": samples.noise(10 * MIB, seed).to(device)[::2]}, seed)

    async def check(receiver):
        async with receiver:
            message = await receiver.recv()
            assert torch.equal(message.tensors["w"].cpu(), samples.noise(10 * MIB, message.meta)[::2])

    async def main():
        async with transport.listen(backend="ucx", device=device) as listener:
            async with transport.connect(listener.address, device=device), anyio.create_task_group() as group:
                first = await listener.accept()
                for seed in range(3):
                    group.start_soon(send, listener.address, seed)
                for _ in range(3):
                    group.start_soon(check, await listener.accept())
            await first.aclose()

    anyio.run(main)
    return len(made), context.Context(ucx, library.options({}, {}, "127.0.0.1")).cuda


@pytest.mark.parametrize(
    ("device", "env", "reaches_cuda"),
    [
        ("cpu", {"CUDA_VISIBLE_DEVICES": ""}, False),
        pytest.param("cuda", {}, True, marks=pytest.mark.gpu),
        pytest.param("cuda", {"UCX_TLS": "tcp"}, False, marks=pytest.mark.gpu),
    ],
    ids=["ucx-host", "ucx-cuda", "ucx-cuda-through-host"],
)
def test_links_share_a_context_beside_rdma_and_it_knows_whether_it_reaches_cuda(
    spawn, tmp_path, device, env, reaches_cuda
):
    sysfs = _sysfs(tmp_path, PORTS[:1])
    assert spawn(_count_contexts, sysfs, device, env=env).recv() == (1, reaches_cuda)
