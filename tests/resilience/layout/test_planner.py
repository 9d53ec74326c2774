"""Plans are carried out on real tensors and compared with the full one."""

import contextlib
import itertools
import random
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from resilience import Box, LayoutError, split
from resilience._layout import planner
from resilience._layout.boxes import disjoint, overlap, tiles, whole
from resilience._layout.checks import check
from resilience._layout.layout import Entry, ShardLayout
from resilience._layout.manifest import merge
from resilience._layout.planner import everything, plan, remaining

shapes = st.lists(st.integers(1, 7), min_size=0, max_size=3).map(tuple)


@st.composite
def boxes(draw, shape):
    offset = tuple(draw(st.integers(0, n - 1)) for n in shape)
    return Box(offset, tuple(draw(st.integers(1, n - o)) for n, o in zip(shape, offset, strict=True)))


def mask(shape, some):
    counts = torch.zeros(shape, dtype=torch.int)
    for box in some:
        counts[box.slices(whole(shape))] += 1
    return counts


def layout(shape, some, dtype="int32"):
    return ShardLayout([Entry("w", dtype, shape, tuple(some))])


@given(st.integers(0, 200), st.integers(1, 20), st.integers(1, 5))
def test_split_is_contiguous_whole_and_as_even_as_can_be(units, parts, unit):
    ranges = split(units * unit, parts, unit)
    assert [i for span in ranges for i in span] == list(range(units * unit))
    assert len(ranges) == parts
    assert all(len(span) % unit == 0 for span in ranges)
    assert max(map(len, ranges)) - min(map(len, ranges)) <= unit


@pytest.mark.parametrize("arguments", [(-1, 2), (4, 0), (4, 2, 0), (10, 2, 4)])
def test_split_refuses_what_has_no_answer(arguments):
    with pytest.raises(LayoutError, match="cannot split"):
        split(*arguments)


@given(st.data(), shapes)
def test_box_algebra_agrees_with_masks(data, shape):
    a, b = data.draw(boxes(shape)), data.draw(boxes(shape))
    in_a, in_b = mask(shape, [a]), mask(shape, [b])
    assert torch.equal(mask(shape, filter(None, [a.intersect(b)])), in_a * in_b)
    assert torch.equal(mask(shape, a.subtract(b)), in_a * (1 - in_b))
    assert torch.equal(mask(shape, disjoint([a, b])), in_a | in_b)
    assert overlap([a, b]) == (in_a & in_b).any()
    limit = data.draw(st.integers(1, 20))
    assert torch.equal(mask(shape, tiles(a, limit)), in_a)
    assert max(tile.numel for tile in tiles(a, limit)) <= limit


@given(st.data(), shapes)
def test_each_wanted_element_that_is_held_travels_once_and_the_rest_is_missing(data, shape):
    some = st.lists(boxes(shape), min_size=1, max_size=3)
    wanted = layout(shape, data.draw(some))
    holders = {f"h{i}": layout(shape, data.draw(some)) for i in range(data.draw(st.integers(1, 5)))}
    limit = data.draw(st.integers(1, 60))
    with mock.patch.object(planner, "PIECE_BYTES", 4 * limit):
        made = plan(wanted, everything(wanted), holders, cast=True)
    want = mask(shape, wanted.entries["w"].boxes).clamp(max=1)
    held = mask(shape, [box for h in holders.values() for box in h.entries["w"].boxes]).clamp(max=1)
    assert torch.equal(
        mask(shape, [use.piece.box for uses in made.reads.values() for use in uses]), want * held
    )
    assert torch.equal(mask(shape, made.missing.get("w", [])).clamp(max=1), want * (1 - held))
    for holder, uses in made.reads.items():
        for piece in (use.piece for use in uses):
            grid = list(tiles(holders[holder].entries["w"].boxes[piece.shard], limit))
            assert grid[piece.tile].contains(piece.box)


def test_replicas_share_the_load_even_when_they_are_split_differently():
    shape = (1 << 16, 1 << 12)
    rows = [span for degree in (4, 4, 3) for span in split(shape[0], degree)]
    holders = {f"h{i}": layout(shape, [whole(shape).along(0, r.start, r.stop)]) for i, r in enumerate(rows)}
    wanted = layout(shape, [whole(shape)])
    reads = plan(wanted, everything(wanted), holders, cast=True).reads
    loads = [sum(use.piece.box.numel for use in reads[holder]) for holder in holders]
    assert max(loads) < 1.35 * sum(loads) / len(loads)


def test_receivers_of_one_small_tensor_do_not_all_pick_the_same_replica():
    one = layout((4,), [whole((4,))])
    picks = [
        plan(one, everything(one), {"a": one, "b": one}, cast=True, seed=str(i)).reads for i in range(40)
    ]
    assert 10 < sum(holder == "a" for holder in itertools.chain(*picks)) < 30


def test_a_copy_in_another_dtype_is_no_source():
    wanted, copy = layout((4,), [whole((4,))], "float32"), layout((4,), [whole((4,))], "bfloat16")
    assert plan(wanted, everything(wanted), {"copy": copy}, cast=False).reads == {}


@pytest.mark.parametrize(
    "entry",
    [
        Entry("w", "int32", (4,), (Box((2,), (3,)),)),
        Entry("w", "int32", (4,), (Box((0, 0), (1, 1)),)),
        Entry("w", "float7", (4,), ()),
        Entry("w", "int32", (4,), (), alias_of="nothing"),
    ],
)
def test_a_peers_malformed_layout_is_refused(entry):
    with pytest.raises(LayoutError, match="'w'"):
        ShardLayout.decode(ShardLayout([entry]).encoded)


@given(st.data(), shapes)
def test_tensors_that_are_planned_as_a_batch_each_get_their_own_boxes(data, shape):
    choices = data.draw(st.lists(st.lists(boxes(shape), max_size=2).map(tuple), min_size=1, max_size=3))
    some = st.dictionaries(st.sampled_from("abcdef"), st.sampled_from(choices))
    wanted, *held = (
        ShardLayout.decode(
            ShardLayout(Entry(name, "int32", shape, parts) for name, parts in drawn.items()).encoded
        )
        for drawn in data.draw(st.lists(some, min_size=1, max_size=5))
    )
    holders = {f"h{i}": held[i // 2] for i in range(2 * len(held))}
    made = plan(wanted, everything(wanted), holders, cast=True)
    assert made == plan(wanted, everything(wanted), dict(reversed(holders.items())), cast=True)
    uses = [(holders[holder], use) for holder, reads in made.reads.items() for use in reads]
    assert all(h.entries[u.piece.name].boxes[u.piece.shard].contains(u.piece.box) for h, u in uses)
    left, fits = remaining(everything(wanted), (use for _, use in uses)), True
    for name, entry in wanted.entries.items():
        want = mask(shape, entry.boxes).clamp(max=1)
        has = mask(shape, [box for h in held if name in h.entries for box in h.entries[name].boxes]).clamp(
            max=1
        )
        assert torch.equal(
            mask(shape, [use.piece.box for _, use in uses if use.fills == (name,)]), want * has
        )
        for lacking in (made.missing, left):
            assert torch.equal(mask(shape, lacking.get(name, [])).clamp(max=1), want * (1 - has))
        fits &= any(name in h.entries for h in held) and not (want * (1 - has)).any()
    with contextlib.nullcontext() if fits else pytest.raises(LayoutError, match=r"gap|no trainer rank"):
        check(wanted, merge(holders))


@given(st.lists(st.integers(0, 100), min_size=1, max_size=6), st.integers(1, 30), st.integers(1, 20))
def test_dealing_a_batch_gives_the_loads_that_dealing_one_by_one_would(loads, count, size):
    load = {str(i): n for i, n in enumerate(loads)}
    for holder, dealt in planner._deal(dict.fromkeys(load, 0), count, size, load):
        load[holder] += dealt * size
    for _ in range(count):
        loads[loads.index(min(loads))] += size
    assert sorted(load.values()) == sorted(loads)


def experts(rank):
    rows = (Box((8 * rank, 0), (8, 64)),)
    return [Entry(f"layers.{i // 384}.experts.{i % 384}.w", "bfloat16", (64, 64), rows) for i in range(3840)]


def test_a_regular_layout_is_small_and_its_names_are_read_once():
    sent = [ShardLayout(experts(rank)) for rank in range(3)]
    got = [ShardLayout.decode(layout.encoded) for layout in sent]
    assert max(len(layout.encoded) for layout in sent) < 3840
    assert [list(layout.entries.values()) for layout in got] == [experts(rank) for rank in range(3)]
    assert [layout.digest for layout in got] == [layout.digest for layout in sent]
    assert len({layout.digest for layout in got}) == 3
    assert got[0].entries.names is got[2].entries.names


@pytest.mark.parametrize("count", [0, 254, 255, 256, 700])
def test_an_irregular_layout_keeps_its_order_and_its_ties(count):
    entries = [Entry(f"w{-n}", "int8", (n + 1,), (whole([n + 1]),), "int16") for n in range(count)]
    entries += [Entry("tied", "int8", (1,), (whole([1]),), "int16", "w0")][:count]
    got = ShardLayout.decode(ShardLayout(entries).encoded)
    assert list(got.entries.values()) == entries
    assert got.nbytes == count * (count + 1) // 2
    uses = plan(got, everything(got), {"h": got}, cast=False).reads.get("h", [])
    assert sum(use.piece.box.numel for use in uses) == got.nbytes


def test_a_mangled_layout_raises_only_layout_errors():
    rng, encoded, refused = random.Random(0), ShardLayout(experts(1)[:20]).encoded, 0
    for _ in range(2000):
        bad = bytearray(encoded)
        bad[rng.randrange(len(bad))] = rng.randrange(256)
        try:
            got = ShardLayout.decode(bytes(bad[: rng.choice([len(bad), rng.randrange(len(bad))])]))
        except LayoutError:
            refused += 1
        else:
            assert not plan(got, everything(got), {"h": got}, cast=False).missing
    assert refused > 1000


def test_ranks_with_different_layouts_ask_the_same_replicas_for_a_tensor_that_both_want_whole():
    shape = (4096, 4096)
    common = Entry("common", "int32", shape, (whole(shape),))
    held = ShardLayout([Entry("own", "int32", shape, (whole(shape),)), common])
    asked = []
    for rank, rows in enumerate(split(shape[0], 3)):
        wanted = ShardLayout(
            [Entry("own", "int32", shape, (whole(shape).along(0, rows.start, rows.stop),)), common]
        )
        reads = plan(wanted, everything(wanted), dict.fromkeys("abcd", held), cast=True, seed=str(rank)).reads
        asked.append({h: [u.piece for u in uses if u.piece.name == "common"] for h, uses in reads.items()})
    assert asked[0] == asked[1] == asked[2]
    assert [len(pieces) for pieces in asked[0].values()] == [4] * 4


@pytest.mark.parametrize(
    ("published", "hinted"),
    [
        (["m.layers.0.norm", "m.layers.0.mlp.gate"], True),
        (["m.layers.0.norm"], False),
        (["m.layers.0.norm", "m.layers.1.norm"], False),  # a pipeline stage takes only its own layers
    ],
)
def test_a_missing_name_is_put_down_to_a_state_dict_only_if_it_may_have_another(published, hinted):
    def named(*names):
        return ShardLayout(Entry(name, "int32", (2,), (whole([2]),)) for name in names)

    with pytest.raises(LayoutError, match="no trainer rank publishes") as caught:
        check(named("m.layers.0.norm", "m.layers.0.moe.gate"), named(*published))
    assert ("pass the module" in str(caught.value)) == hinted
