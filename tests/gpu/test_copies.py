"""The data path. On the stand-ins the kernel's own source runs, compiled for the host."""

import gc
import random
import sys

import pytest
import torch

from tests.procs import until
from tests.transport import samples
from transport._runtime.copies import Copies, Ready
from transport._runtime.cuda import pieces, streams
from transport._runtime.memory import Buffer

from . import rigs

everywhere = pytest.mark.parametrize("case", rigs.cases("cuda_ipc"))
STANDIN = rigs.standin("cuda_ipc")


def _layouts(seed, device):
    """(destination, its storage, source) under random strides and offsets, and as boxes of dense tensors."""
    rng, triples = random.Random(seed), []
    for index in range(60):
        dtype = rng.choice(samples.DTYPES)
        shape = [rng.randrange(0 if index == 7 else 1, 7) for _ in range(rng.randrange(7))]
        if index % 10 == 0:
            shape = [rng.randrange(100, 200), rng.randrange(100, 200)]  # several tiles
        source = samples.strided(shape, dtype, 1000 * seed + index, device)[0]
        if index % 4 == 1 and shape and shape[0]:
            source = source[:1].expand(shape)
        triples.append((*samples.strided(shape, dtype, 1000 * seed + index + 500, device), source))
    for index, columns in enumerate([1, 2, 4, 8, 16, 48, 64] * 3):  # every width of unit
        rows = rng.choice([1, pieces.TILE - 1, pieces.TILE, pieces.TILE + 1])
        storage, source = (samples.noise(rows * 64, seed + index + k).to(device) for k in (0, 99))
        to, of = (rng.randrange(64 // columns) * columns for _ in range(2))
        triples.append(
            (storage.view(-1, 64)[:, to : to + columns], storage, source.view(-1, 64)[:, of : of + columns])
        )
    return triples


def _copy_layouts(parent, case, cupy):
    if not cupy:
        sys.modules["cupy"] = None
    device = torch.empty(0, device=case.device).device
    assert (pieces.kernel(device, streams.gpu(device)) is not None) == cupy
    for seed in range(3):
        ours = _layouts(seed, device)
        Copies((destination, source) for destination, _, source in ours).run()
        for (_, got, _), (destination, expected, source) in zip(ours, _layouts(seed, "cpu"), strict=True):
            samples.element_bytes(destination).copy_(samples.element_bytes(source))
            assert torch.equal(got.cpu(), expected), (seed, source.shape, source.stride())  # the gaps too


@everywhere
@pytest.mark.parametrize("cupy", [True, False], ids=["kernel", "torch"])
def test_any_strides_are_copied_bit_for_bit_and_nothing_else_is_written(spawn, case, cupy):
    rigs.start(spawn, case, _copy_layouts, cupy).recv()


def _cast_and_cross(parent, case):
    values, pairs = torch.randn(33, 65), []
    for to in (case.device, "cpu"):
        for of in (case.device, "cpu"):
            for dtype in (torch.float32, torch.bfloat16, torch.float64):
                dense, wide = (
                    torch.zeros(33, 65, dtype=dtype, device=to),
                    torch.zeros(65, 66, dtype=dtype, device=to),
                )
                pairs += [(dense, values.to(of, copy=True)), (wide.T[::2], values.to(of, copy=True))]
    copies = Copies(pairs)
    for step in range(2):
        Ready(tensor for pair in pairs for tensor in pair).wait()
        copies.run()
        for destination, source in pairs:
            assert torch.equal(destination.cpu(), (values + step).to(destination.dtype))
            source += 1


@everywhere
def test_casts_and_copies_between_devices_run_again_and_again(spawn, case):
    rigs.start(spawn, case, _cast_and_cross).recv()


def _count_launches(parent, case):
    from .standins import cuda

    source, destination = torch.rand(1000, 64), torch.zeros(64, 1000).T
    copies = Copies(zip(destination, source, strict=True))
    cuda.calls.clear()
    copies.run()
    assert torch.equal(destination, source)
    assert cuda.calls == ["launch"]

    size, old = source.untyped_storage().nbytes(), source.data_ptr()
    source.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="has been freed"):
        copies.run()
    source.untyped_storage().resize_(200 * size)
    assert source.data_ptr() != old
    source.fill_(7)
    copies.run()
    assert (destination == 7).all()


def test_a_thousand_pieces_take_one_launch_and_follow_a_storage_that_moves(spawn):
    rigs.start(spawn, STANDIN, _count_launches).recv()


def _miscompile(parent, case):
    source = pieces.source()
    pieces.source = lambda: source.replace("from += index", "from += 0 * index")
    given, got = torch.rand(4, 4), torch.zeros(4, 4)
    Copies(zip(got.T, given.T, strict=True)).run()
    assert torch.equal(got, given)


def test_a_kernel_that_disagrees_with_torch_is_not_used(spawn):
    rigs.start(spawn, STANDIN, _miscompile).recv()


def _allocate(parent, case):
    from .standins import cuda

    view = Buffer(100, shared=True).tensor[10:]
    gc.collect()
    assert cuda.calls == ["empty_cache"]
    del view
    until(lambda: "free" in cuda.calls)
    sys.modules["cupy"] = None
    assert Buffer(100, shared=True).allocation is None


def test_a_shared_buffer_makes_room_outlives_its_views_and_can_do_without_cupy(spawn):
    rigs.start(spawn, STANDIN, _allocate, STANDIN_CACHE_FILLS_GPU="1").recv()


def _pin_on_a_stand_in(parent, shared):
    from types import SimpleNamespace

    locked = {}
    runtime = SimpleNamespace(
        cudaHostRegister=lambda address, size, flags: locked.update({address: size}) or 0,
        cudaHostUnregister=locked.pop,
    )
    streams.in_use = lambda: 0
    streams.cuda = SimpleNamespace(set_device=lambda index: None, cudart=lambda: runtime)
    buffer = Buffer(5000, shared=shared, pinned=True)
    assert locked == {buffer.tensor.data_ptr(): 5000}
    assert buffer.tensor.data_ptr() % 4096 == 0
    del buffer
    until(lambda: not locked)


def _pin(parent, shared):
    given = torch.arange(200, dtype=torch.uint8, device="cuda")
    buffer = Buffer(200, shared=shared, pinned=True)
    assert buffer.tensor.is_pinned()
    Ready([given]).wait()
    Copies([(buffer.tensor, given)]).run()
    assert buffer.tensor.tolist() == list(range(200))


@pytest.mark.parametrize("pin", [_pin_on_a_stand_in, pytest.param(_pin, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("shared", [False, True])
def test_a_pinned_buffer_is_page_locked(spawn, pin, shared):
    spawn(pin, shared).recv()
