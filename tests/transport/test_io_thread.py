import threading

from transport._runtime.io_thread import IoThread
from transport._runtime.tasks import Tasks


def test_a_plain_callback_may_start_a_task():
    engine, ran = IoThread.acquire(), threading.Event()

    async def task():
        ran.set()

    try:
        engine.soon(Tasks().start, task)
        assert ran.wait(10)
    finally:
        engine.release()
