"""The beginning and the end of a recorder's life on the engine. Each leaves a dump, however short the run."""

import anyio

from .io_thread import current, finished
from .recorder import PATIENCE, Recorder


def start(recorder: Recorder) -> None:
    current().dumper.add(recorder)


async def stop(recorder: Recorder, error: BaseException | None = None) -> None:
    recorder.close(error)
    with anyio.CancelScope(shield=True):
        await save(recorder)
    current().dumper.retire(recorder)


async def save(recorder: Recorder) -> None:
    if written := current().dumper.flush(recorder):
        with anyio.move_on_after(PATIENCE):
            await finished(written)
