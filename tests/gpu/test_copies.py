"""The data path. On the stand-ins the kernel's own source runs, compiled for the host."""

import gc
import io
import random
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.procs import until
from tests.transport import samples
from transport._runtime.copies import Copies, Ready
from transport._runtime.cuda import pieces, streams
from transport._runtime.memory import Buffer

from . import rigs, standins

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
    assert pieces.works(device, streams.gpu(device)) == cupy
    for seed in range(3):
        ours = _layouts(seed, device)
        Ready([ours[0][0]]).wait()
        destinations, _, sources = map(list, zip(*ours, strict=True))
        (
            Copies.between(destinations, sources) if seed else Copies(zip(destinations, sources, strict=True))
        ).run()
        for (_, got, _), (destination, expected, source) in zip(ours, _layouts(seed, "cpu"), strict=True):
            samples.element_bytes(destination).copy_(samples.element_bytes(source))
            assert torch.equal(got.cpu(), expected), (seed, source.shape, source.stride())  # the gaps too
    source = samples.noise(300_000, 1).to(device)
    spans = [(0, 0, 70_000), (70_001, 3, 5), (70_010, 2, 0), (70_016, 8, 40_008), (120_002, 6, 130_002)]
    got, expected = torch.zeros_like(source), torch.zeros_like(source)
    for to, of, size in spans:
        expected[to : to + size] = source[of : of + size]
    Ready([got]).wait()
    Copies.between([got[to:][:n] for to, _, n in spans], [source[of:][:n] for _, of, n in spans]).run()
    assert torch.equal(got, expected)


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
    assert cuda.calls == ["copy_pieces"]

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
    pieces.KERNEL.source = pieces.KERNEL.source.replace("from += index", "from += 0 * index")
    given, got = torch.rand(4, 4), torch.zeros(4, 4)
    Copies(zip(got.T, given.T, strict=True)).run()
    assert torch.equal(got, given)


def test_a_kernel_that_disagrees_with_torch_is_not_used(spawn):
    rigs.start(spawn, STANDIN, _miscompile).recv()


def _allocate(parent, case):
    from .standins import cuda

    view = Buffer(100, shared=True).tensor[10:]
    gc.collect()
    assert [call for call in cuda.calls if call != "stream"] == ["empty_cache", "malloc"]
    del view
    until(lambda: "free" in cuda.calls)


def test_a_shared_buffer_makes_room_and_outlives_its_views(spawn):
    rigs.start(spawn, STANDIN, _allocate, STANDIN_CACHE_FILLS_GPU="1").recv()


def _pin_on_a_stand_in(parent, case):
    from tests.gpu.standins import cuda

    streams.in_use, streams.gpu = lambda: 0, lambda device: None
    for shared in False, True:
        buffer = Buffer(50_000, shared=shared, pinned=True)
        assert cuda.locked == {buffer.tensor.data_ptr(): 50_000}
        del buffer
        until(lambda: not cuda.locked)


def test_a_pinned_buffer_is_touched_before_it_is_locked_and_is_unlocked_after_use(spawn):
    rigs.start(spawn, STANDIN, _pin_on_a_stand_in).recv()


def _cross_pinned(parent):
    given = torch.randn(3000, 1024, device="cuda")
    for shared in False, True:
        buffer, got = Buffer(given.nbytes, shared=shared, pinned=True), torch.zeros_like(given)
        host = buffer.tensor.view(torch.float32).view(given.shape)
        assert host.is_pinned()
        out = Copies(zip(host.split(100, 1), given.split(100, 1), strict=True))
        back = Copies(zip(got.split(7), host.split(7), strict=True))
        del buffer  # the copies keep the pages locked
        gc.collect()
        Ready([given]).wait()
        out.run()
        assert torch.equal(host, given.cpu())
        back.run()
        assert torch.equal(got, given)


@pytest.mark.gpu
def test_strided_pieces_cross_to_a_pinned_buffer_and_back(spawn):
    spawn(_cross_pinned).recv()


def _use_many_threads(parent, case):
    from tests.gpu.standins import cuda

    def copy():
        with streams.side(0) as outer, streams.side(0) as inner:
            assert inner is outer
            together.wait()
            return outer

    together = threading.Barrier(3)
    for _ in range(5):
        with ThreadPoolExecutor(3) as pool:
            assert len({job.result() for job in [pool.submit(copy) for _ in range(3)]}) == 3
    assert cuda.calls == ["stream"] * 3


def test_threads_never_share_a_stream_and_new_ones_reuse_those_of_the_old(spawn):
    rigs.start(spawn, STANDIN, _use_many_threads).recv()


def _breach(parent, case, rule):
    def write_default_streams_memory():
        source = torch.ones(4, 4)
        Copies([(source.new_empty(4, 4).T, source)]).run()

    breaches = {
        "allocation": write_default_streams_memory,
        "to-host": lambda: torch.ones(4).cpu(),
        "default-stream": lambda: Ready([torch.ones(4)]),
        "capture-mode": lambda: streams.cuda.mem_get_info(0),
    }
    sys.stderr = io.StringIO()
    thread = threading.Thread(target=breaches[rule], name="rl-bridge-worker")
    thread.start()
    thread.join()


@pytest.mark.parametrize("rule", ["allocation", "to-host", "default-stream", "capture-mode"])
def test_the_stand_in_ends_a_process_that_breaks_a_rule(spawn, rule):
    assert rigs.start(spawn, STANDIN, _breach, rule).join() == standins.BREACH
