"""What `OneSidedBackend` does for any subclass, shown with the one-file backend of the contributing page."""

import contextlib
import sys

import anyio
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import transport
from rl_bridge import blocking
from tests import ROOT
from tests.docs import pages
from tests.procs import times_out_saying
from tests.rl_bridge import actors
from tests.transport.local import MIB, channel, full
from transport._runtime import inject
from transport.backends._ranges import Run, paired

REFUSING = """
class Refusing(Periscope):
    def register(self, buffer):
        raise OSError("no more memory may be locked")
"""


@pytest.fixture(autouse=True)
def periscope(tmp_path, monkeypatch):
    (code,) = (s.code for s in pages.samples(ROOT / "docs/contributing.md") if "class Periscope" in s.code)
    (tmp_path / "periscope.py").write_text(code + REFUSING)
    (info := tmp_path / "periscope-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: periscope\nVersion: 1\n")
    points = "periscope = periscope:Periscope\nrefusing = periscope:Refusing\n"
    (info / "entry_points.txt").write_text(f"[rl_bridge.backends]\n{points}")
    monkeypatch.syspath_prepend(tmp_path)
    yield
    sys.modules.pop("periscope", None)


def test_a_snapshot_is_read_in_place_with_ranges_that_are_made_once(url):
    weights, reads = actors.blank(1, 2, mib=1), []
    with (
        blocking.Publisher(url, backend="periscope", delta=False) as publisher,
        blocking.Subscriber(url, weights) as subscriber,
        inject("one_sided.before_read", reads.append),
    ):
        for version in range(1, 9):
            update = publisher.publish(actors.full(version, mib=1), version)
            assert subscriber.sync(version, timeout=30) == version
            assert actors.holds(weights, version, 1, 2, mib=1)
            update.wait(30)
    assert all(len(ranges) >= 5 for ranges in reads)  # a column of "columns" for each of its rows
    assert len(reads) == 8
    assert len(set(reads)) <= 3  # one for each snapshot buffer


def _rows(*rows):
    return np.array(rows, dtype=np.int64).tobytes()


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("field", "value", "match"),
    [
        ("rows", _rows([1, MIB, MIB, 1]), "outside its registered buffer of 1048576 bytes: 1 x 1048576"),
        ("rows", _rows([-8, MIB, MIB, 1]), "outside its registered buffer"),
        ("rows", _rows([0, MIB // 4, 1 << 62, 4]), "outside its registered buffer"),
        ("rows", _rows([0, 8, 8, 1]), "hold 8 bytes, where 1048576 were announced"),
        ("rows", b"odd", "malformed"),
        ("nbytes", 2 * MIB, "offered 2097152 bytes"),
        ("region", None, "stale handle"),
        ("alive", [], "stale handle"),
    ],
    ids=["beyond", "before", "overflow", "short", "malformed", "long", "unknown", "gone"],
)
async def test_a_bad_offer_is_an_error_and_writes_nothing(field, value, match):
    target, errors = full(MIB, 0), []

    async def receive(receiver):
        with pytest.raises(transport.ProtocolError, match=match) as raised:
            await receiver.recv(into={"w": target})
        errors.append(raised.value)

    with (
        inject("one_sided.offer", lambda offer: setattr(offer, field, value)),
        contextlib.suppress(transport.PeerLost),
    ):
        async with channel(backend="periscope") as (sender, receiver), anyio.create_task_group() as group:
            group.start_soon(receive, receiver)
            await anyio.wait_all_tasks_blocked()
            with contextlib.suppress(transport.PeerLost):
                await sender.send({"w": full(MIB, 7)})
    assert len(errors) == 1
    assert not target.any()


def test_a_bad_offer_leaves_the_weights_alone_and_is_named_in_the_timeout(url):
    weights = actors.blank()
    with (
        blocking.Publisher(url, backend="periscope") as publisher,
        blocking.Subscriber(url, weights) as subscriber,
    ):
        publisher.publish(actors.full(1), 1)
        assert subscriber.sync(timeout=30) == 1
        publisher.publish(actors.full(2), 2)
        beyond = _rows([1 << 40, 8, 8, 1])
        with inject("one_sided.offer", lambda offer: setattr(offer, "rows", beyond)):
            times_out_saying("outside its registered buffer", subscriber.sync)
        assert actors.holds(weights, 1)
        assert subscriber.sync(timeout=30) == 2
    assert actors.holds(weights, 2)


def test_a_failed_registration_reaches_the_generator_with_its_cause(url):
    weights = actors.blank()
    with (
        blocking.Publisher(url, backend="refusing") as publisher,
        blocking.Subscriber(url, weights) as subscriber,
    ):
        publisher.publish(actors.full(1), 1)
        with pytest.raises(
            transport.BackendUnavailable, match="cannot be registered: no more memory may be locked"
        ):
            subscriber.sync(timeout=30)
    assert all((shard.tensor == -1).all() for shard in weights.values())


@st.composite
def tables(draw, nbytes):
    """Strided ranges of this many bytes in all, and the offset of each byte."""
    rows, offsets, end = [], [], 0
    while left := nbytes - len(offsets):
        length = draw(st.integers(1, left))
        count, gap = draw(st.integers(1, left // length)), draw(st.integers(0, 3))
        rows.append((end + gap, length, length + gap, count))
        offsets += [
            end + gap + turn * (length + gap) + byte for turn in range(count) for byte in range(length)
        ]
        end = offsets[-1] + 1
    return np.array(rows), offsets


@given(tables(40), tables(40), st.integers(0, 19), st.integers(20, 40))
def test_ranges_pair_each_byte_with_its_place(source, target, start, stop):
    ranges = paired(Run(source[0]), Run(target[0]), start, stop)
    rows = zip(ranges.sources, ranges.targets, ranges.lengths, strict=True)
    pairs = [(of + byte, to + byte) for of, to, length in rows for byte in range(length)]
    assert pairs == list(zip(source[1], target[1], strict=True))[start:stop]
