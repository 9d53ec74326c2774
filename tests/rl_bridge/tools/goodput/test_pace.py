from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from resilience.ntp._pace import Pace, pace


def test_seven_of_eight_ranks_keep_the_batch_with_a_boost_and_shed_a_sample_without():
    boosted = pace(8, 7, 8)
    assert (boosted.speedup, boosted.batch) == (pytest.approx(8 / 7), 8)
    assert 1.2 < boosted.power < 1.3
    assert pace(8, 7, 8, power_cap=1.0) == Pace(1.0, 1.0, 7)
    assert pace(8, 8, 5, units=[12, 100]) == Pace(1.0, 1.0, 5)


@pytest.mark.parametrize(("power", "per_watt", "error"), [(1.2, 1 - 0.065, 1e-9), (1.1, 1 - 0.028, 0.007)])
def test_the_power_model_meets_the_papers_two_points(power, per_watt, error):
    assert pace(100, 1, 1, power_cap=power).speedup == pytest.approx(power * per_watt, rel=error)


def test_the_busiest_rank_sets_the_pace():
    def speedup(**options):
        return pace(8, 7, 1, power_cap=10, **options).speedup

    assert speedup(units=[32, 5600]) == 5 / 4
    assert speedup(units=[32, 5600], work=[1, 2]) == pytest.approx((5 / 4 + 2 * 8 / 7) / 3)
    assert speedup(units=[4]) == 1  # half of the ranks had none


@given(
    full=st.integers(1, 72),
    lost=st.integers(0, 71),
    batch=st.integers(1, 64),
    units=st.lists(st.integers(1, 300), max_size=3),
    cap=st.sampled_from(["1", "1.21", "1.25", "1.3", "2"]),
    exponent=st.integers(1, 3),
)
def test_it_agrees_with_trying_every_batch_in_exact_arithmetic(full, lost, batch, units, cap, exponent):
    degree = full - lost % full

    def busiest(count, ranks):
        return max(map(len, np.array_split(range(count), ranks)))

    slowdowns = [Fraction(busiest(count, degree), busiest(count, full)) for count in units]
    slowdown = max(slowdowns, default=Fraction(full, degree))
    needs = {size: max(1, slowdown * size / batch) for size in range(1, batch + 1)}
    fits = [size for size, speedup in needs.items() if speedup**exponent <= Fraction(cap)]

    found = pace(full, degree, batch, units=units, power_cap=float(cap), power_exponent=exponent)
    assert 1 <= found.power <= float(cap)
    assert found.power == pytest.approx(found.speedup**exponent)
    assert found.batch == max(fits, default=1)
    assert found.speedup * found.step_time == pytest.approx(float(needs[found.batch]))
    assert found.step_time == 1 if fits else (found.step_time > 1 and found.power == float(cap))


@pytest.mark.parametrize(
    "bad",
    [
        {"degree": 0},
        {"degree": 9},
        {"batch": 0},
        {"power_cap": 0.9},
        {"power_cap": float("nan")},
        {"power_exponent": 0},
        {"units": [0]},
        {"work": [1, 2]},
        {"work": [0]},
    ],
)
def test_bad_input_is_named(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        pace(**{"full_degree": 8, "degree": 7, "batch": 8, "units": [32]} | bad)
