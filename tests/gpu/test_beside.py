"""Syncs beside what else a GPU process does: graph captures, FSDP2's collectives, the default stream."""

import contextlib
import threading
import time
import traceback

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from rl_bridge import blocking
from tests.procs import until

from . import hardware

pytestmark = pytest.mark.gpu
WIDTH, LAYERS = 1024, 4
# A backend, and where the snapshots and the staging are.
PATHS = [("cuda_ipc", None), ("nccl", None), ("ucx", None), ("nixl", None), ("tcp", None), ("shm", "cpu")]


def _model(seed):
    torch.manual_seed(seed)
    return nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS))).cuda()


def _capture(model, meanwhile):
    """Capture a forward pass in torch's default, global mode, and hold the capture open while bytes move."""
    inputs, graph = torch.ones(8, WIDTH, device="cuda"), torch.cuda.CUDAGraph()
    with torch.no_grad():
        model(inputs)
        with torch.cuda.graph(graph):
            hidden = model[0](inputs)
            meanwhile()
            outputs = model[1:](hidden)
    return lambda: (graph.replay(), torch.allclose(outputs, model(inputs), atol=1e-4))[1]


def _publish_and_capture(parent, url, backend, place):
    hardware.nccl_host()
    model = _model(0)
    with blocking.Publisher(url, backend=backend, snapshot_device=place, lease=30) as publisher:
        parent.send("joined")
        for version, seed in enumerate([1, 2, 1]):
            model.load_state_dict(_model(seed).state_dict())
            parent.recv()
            update = publisher.publish(model, version)
            assert _capture(model, lambda: (parent.send("capturing"), parent.recv()))()
            assert update.wait(timeout=60).delivered == ["g"]


def _capture_and_apply(parent, url, backend, place):
    hardware.nccl_host()
    model = _model(0)
    with blocking.Subscriber(
        url, model, group="g", backend=backend, staging_device=place, lease=30
    ) as subscriber:
        assert subscriber.poll() is None
        for version, seed in enumerate([1, 2, 1]):
            before = subscriber.statistics().bytes_fetched

            def fetch(before=before):
                parent.send("capturing")
                until(lambda: subscriber.statistics().bytes_fetched > before, 40)
                time.sleep(0.3)  # for the other routes, and for what follows the last byte

            replays = _capture(model, fetch)
            parent.send("captured")
            assert subscriber.sync(min_version=version, timeout=60) == version
            assert all(map(torch.equal, model.parameters(), _model(seed).parameters()))
            assert replays()  # on the new weights, since they are written in place


@pytest.mark.parametrize(("backend", "place"), PATHS)
def test_graphs_are_captured_at_both_ends_during_a_fetch(spawn, url, backend, place):
    env = {"RL_BRIDGE_NCCL_BACKGROUND": "1"}
    trainer = spawn(_publish_and_capture, url, backend, place, env=env)
    generator = spawn(_capture_and_apply, url, backend, place, env=env)
    assert trainer.recv() == "joined"
    for _ in range(3):  # the first also opens the link, allocates, and compiles the kernels
        assert generator.recv() == "capturing"
        assert trainer.ask("publish") == "capturing"
        assert generator.recv() == "captured"
        trainer.send("end the capture")
    generator.recv()
    trainer.recv()


STEPS = 4


def _fingerprint(tensors):
    return [int(tensor.detach().view(torch.int32).flatten().cumsum(0).sum()) for tensor in tensors]


def _train_with_fsdp2(parent, url, backend, rank, folder):
    from torch.distributed.fsdp import fully_shard

    hardware.nccl_host()
    dist.init_process_group("nccl", f"file://{folder}/store", rank=rank, world_size=2)
    model = _model(0)
    for module in *model, model:
        fully_shard(module, mesh=dist.device_mesh.DeviceMesh("cuda", [0, 1]))
    optimizer, published = torch.optim.SGD(model.parameters(), 0.1), []

    def step():
        optimizer.zero_grad()
        model(torch.randn(8, WIDTH, device="cuda")).square().mean().backward()
        optimizer.step()

    with blocking.Publisher(url, rank=rank, world_size=2, backend=backend, lease=30) as publisher:
        publisher.wait_for(groups=1, timeout=60)
        for version in range(STEPS):
            step()
            update = publisher.publish(model, version)
            published.append(_fingerprint(weight.full_tensor() for weight in model.parameters()))
            step()  # the weights change, and collectives run, while the version travels
            assert update.wait(timeout=60).delivered == ["g"]
    dist.destroy_process_group()
    return published


def _follow(parent, url, backend):
    hardware.nccl_host()
    model, applied = _model(1), []
    with blocking.Subscriber(url, model, group="g", backend=backend, lease=30) as subscriber:
        for version in range(STEPS):
            assert subscriber.sync(min_version=version, timeout=80) == version
            applied.append(_fingerprint(model.parameters()))
    return applied


@pytest.mark.parametrize("backend", ["cuda_ipc", "nccl"])
def test_versions_travel_beside_the_collectives_of_fsdp2(spawn, url, tmp_path, backend):
    trainers = [spawn(_train_with_fsdp2, url, backend, rank, tmp_path) for rank in range(2)]
    applied = spawn(_follow, url, backend).recv(80)
    assert [trainer.recv() for trainer in trainers] == [applied] * 2
    assert len({tuple(version) for version in applied}) == STEPS


class _DefaultStreamWatch(TorchDispatchMode):
    """Notes where torch allocates or computes on the GPU while the default stream is current."""

    def __init__(self, places):
        super().__init__()
        self._places = places

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        on_gpu = any(getattr(value, "is_cuda", False) for value in tree_leaves((args, result)))
        works = on_gpu and not operation.is_view and "record_stream" not in str(operation)
        if works and torch.cuda.current_stream() == torch.cuda.default_stream():
            self._places.add(f"{operation} in {''.join(traceback.format_stack(limit=6))}")
        return result


def _sync_under_watch(parent, url, publishing, subscribing):
    hardware.one_gpu()
    places, run = set(), threading.Thread.run

    def watched(thread):
        with _DefaultStreamWatch(places) if thread.name.startswith("rl-bridge") else contextlib.nullcontext():
            run(thread)

    threading.Thread.run = watched
    trained, served = _model(0), _model(1).bfloat16()
    served[1].weight = served[0].weight  # tied only here, so the two published tensors are compared
    with (
        blocking.Publisher(url, lease=30, **publishing) as publisher,
        blocking.Subscriber(url, served, lease=30, **subscribing) as subscriber,
        torch.no_grad(),
    ):
        for version in range(4):
            trained[0].weight.view(-1)[version::1001] += 1
            trained[1].weight.copy_(trained[0].weight)
            update = publisher.publish(trained, version)
            for _ in range(2):  # the second only checks a sample
                assert subscriber.sync(min_version=version, timeout=40) == version
            update.wait(timeout=40)
            for name, weight in trained.state_dict().items():
                assert torch.equal(served.state_dict()[name], weight.bfloat16()), name
    return sorted(places)


@pytest.mark.parametrize(
    ("publishing", "subscribing"),
    [
        ({"backend": "cuda_ipc", "dtype": torch.bfloat16}, {}),
        ({"backend": "cuda_ipc", "snapshot": False}, {}),
        ({"backend": "tcp", "delta": True}, {}),
        ({"backend": "tcp", "delta": True, "snapshot_device": "cpu"}, {"staging_device": "cpu"}),
    ],
    ids=["narrowed", "no-snapshot", "deltas", "pinned-deltas"],
)
def test_the_librarys_threads_never_use_the_default_stream(spawn, url, publishing, subscribing):
    places = spawn(_sync_under_watch, url, publishing, subscribing).recv()
    assert not places, "\n".join(places)
