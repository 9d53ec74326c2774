"""Unit maps and batch shares, against counts that are worked out here."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from resilience import LayoutError
from resilience.ntp import Split, unit_map
from resilience.ntp._batches import deal
from resilience.ntp._units import FusedSplit, Seat


@st.composite
def degrees(draw):
    full = draw(st.integers(1, 12))
    larger = draw(st.integers(1, full))
    return full, larger, draw(st.integers(1, larger))


def sets(ranges_by_rank):
    return [{unit for part in ranges for unit in part} for ranges in ranges_by_rank]


@given(st.integers(0, 300), degrees())
def test_each_degree_is_balanced_and_the_fewest_units_move_between_any_two(units, degrees):
    full, n1, n2 = degrees
    before, after = sets(unit_map(units, full, n1)), sets(unit_map(units, full, n2))
    for held, degree in (before, n1), (after, n2):
        assert sorted(unit for mine in held for unit in mine) == list(range(units))
        assert len(held) == degree
        assert max(map(len, held)) - min(map(len, held)) <= 1
    moved = units - sum(len(old & new) for old, new in zip(before, after, strict=False))
    # Whatever the pairing, n1 - n2 ranks are left without a partner, and must send all that they have.
    assert moved == sum(sorted(map(len, before))[: n1 - n2])


@given(st.integers(1, 8), st.integers(1, 5), degrees())
def test_a_rank_holds_the_kv_heads_of_its_query_heads_and_one_rank_owns_each(kv_heads, group, degrees):
    full, degree, _ = degrees
    cut = FusedSplit((Split(0, kv_heads, kv_heads * group, group),))
    seats = [Seat(full, degree, rank) for rank in range(degree)]
    held, owned = sets(map(cut.held, seats)), sets(map(cut.owned, seats))
    assert held == [{h // group for h in heads} for heads in sets(unit_map(kv_heads * group, full, degree))]
    assert sorted(head for mine in owned for head in mine) == list(range(kv_heads))
    assert all(mine <= has for mine, has in zip(owned, held, strict=True))


@given(st.lists(st.integers(1, 8), min_size=1, max_size=5), st.integers(0, 60), st.booleans())
def test_every_replica_gets_samples_and_a_smaller_one_never_more(present, extra, shrink):
    batch = len(present) + extra
    dealt = deal(batch, [8] * len(present), dict(enumerate(present)), [], 1.0, shrink=shrink)
    samples = [sample for part in dealt.samples for sample in part]
    assert samples == list(range(len(samples) if shrink else batch))
    assert all(dealt.samples)
    assert 0 < dealt.share <= 1
    counts = list(zip(present, map(len, dealt.samples), strict=True))
    assert all(n <= m + shrink for degree, n in counts for larger, m in counts if larger > degree)


@pytest.mark.parametrize(
    "make",
    [
        lambda: unit_map(8, 4, 5),
        lambda: unit_map(8, 4, 0),
        lambda: Split(-1, 8),
        lambda: Split(0, 8.0),
        lambda: Split(0, 8, 3),
        lambda: Split(0, 8, 4, 3),
    ],
)
def test_bad_numbers_are_refused(make):
    with pytest.raises(LayoutError):
        make()
