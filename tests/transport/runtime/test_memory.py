import mmap

import psutil

from tests.fault_points import arm
from transport._runtime import Buffer


def _allocate(parent, nbytes):
    sizes, flags, real = [], [], mmap.mmap
    arm("memory.populating", sizes.append)
    mmap.mmap = lambda *args, **options: flags.append(options.get("flags", 0)) or real(*args, **options)
    before = psutil.Process().memory_info().shared
    buffer = Buffer(nbytes, shared=True)
    return sizes, flags, psutil.Process().memory_info().shared - before, buffer.tensor.nbytes


def test_a_large_snapshot_gets_its_pages_in_steps_so_that_heartbeats_go_on(spawn):
    """While one call fills in pages, the kernel holds up every other thread that maps memory."""
    nbytes = (100 << 20) + 5
    sizes, flags, resident, size = spawn(_allocate, nbytes).recv()
    assert size == nbytes <= sum(sizes)
    assert max(sizes) <= 16 << 20
    assert not any(flag & mmap.MAP_POPULATE for flag in flags)
    assert resident > 0.9 * nbytes
