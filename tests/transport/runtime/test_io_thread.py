import threading

import anyio
import pytest

from transport._runtime.io_thread import IoThread
from transport._runtime.tasks import Tasks, together


def test_a_plain_callback_may_start_a_task():
    engine, ran = IoThread.acquire(), threading.Event()

    async def task():
        ran.set()

    try:
        engine.soon(Tasks().start, task)
        assert ran.wait(10)
    finally:
        engine.release()


@pytest.mark.anyio
@pytest.mark.parametrize(("grace", "expected"), [(0, ["cancelled"]), (60, ["finished"])])
async def test_the_first_error_is_raised_once_the_other_jobs_have_ended(grace, expected):
    outcomes = []

    async def slow():
        try:
            await anyio.sleep(0.02 if grace else 60)
            outcomes.append("finished")
        except anyio.get_cancelled_exc_class():
            outcomes.append("cancelled")
            raise

    async def failing():
        raise KeyError("first")

    with pytest.raises(KeyError, match="first"):
        await together([slow, failing], grace)
    assert outcomes == expected
