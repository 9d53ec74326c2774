import itertools
import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st

from resilience.ntp._goodput import Goodput, GoodputMeter


class Clock:
    now = 1000.0

    def __call__(self):
        return self.now


def test_time_goes_to_whatever_is_booked_next():
    clock = Clock()
    meter = GoodputMeter(clock)
    assert meter.read() == Goodput(0.0, 0.0, 0.0, {})
    for seconds, book, argument in [
        (2, meter.charge, "startup"),
        (4, meter.useful, 1),
        (1, meter.charge, "checkpoint"),
        (8, meter.useful, 0.75),
        (1, meter.charge, "checkpoint"),
    ]:
        clock.now += seconds
        book(argument)
    assert meter.read() == Goodput(10 / 16, 16, 10, {"startup": 2, "checkpoint": 2, "reduced": 2})


def test_a_stuck_job_reads_worse_and_worse_and_reading_books_nothing():
    clock = Clock()
    meter = GoodputMeter(clock)
    clock.now += 10
    meter.useful()
    healthy = meter.read()
    clock.now += 30
    assert meter.read() == Goodput(0.25, 40, 10, {"pending": 30})
    meter.charge("recovery")
    assert meter.read() == Goodput(0.25, 40, 10, {"recovery": 30})
    assert healthy == Goodput(1, 10, 10, {})


@given(
    st.lists(st.tuples(st.floats(0, 1e4), st.none() | st.floats(0, 1) | st.sampled_from(["a", "pending"])))
)
def test_the_parts_add_up_to_the_clocks_time(events):
    clock = Clock()
    meter = GoodputMeter(clock)
    for seconds, what in events:
        clock.now += seconds
        if what is not None:
            (meter.charge if isinstance(what, str) else meter.useful)(what)
        read = meter.read()
        assert read.useful + sum(read.lost.values()) == read.wall == pytest.approx(clock.now - 1000)
        assert 0 <= read.fraction <= 1


def test_no_time_is_booked_twice_when_a_thread_is_overtaken():
    ticks, inside, overtaken = itertools.count(), threading.Event(), threading.Event()

    def clock():
        now = next(ticks)
        if now == 1:
            inside.set()
            overtaken.wait(0.2)  # with the lock, nobody can overtake and this times out
        return now

    meter = GoodputMeter(clock)
    slow = threading.Thread(target=meter.charge, args=["slow"])
    slow.start()
    inside.wait()
    meter.useful()
    overtaken.set()
    slow.join()
    assert meter.read() == Goodput(1 / 3, 3, 1, {"slow": 1, "pending": 1})


def test_bad_bookings_are_refused():
    meter = GoodputMeter()
    for share in (-0.1, 1.1, float("nan")):
        with pytest.raises(ValueError, match="share must be from 0 to 1"):
            meter.useful(share)
    for cause in ("", 3.0):
        with pytest.raises(ValueError, match="is a name"):
            meter.charge(cause)
    assert set(meter.read().lost) <= {"pending"}
