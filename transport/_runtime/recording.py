"""The beginning and the end of a recorder's life on the I/O thread. Each leaves a dump, however short the run."""

from typing import Any

import anyio

from .io_thread import current, finished
from .recorder import PATIENCE, BaseRecorder


def start(recorder: BaseRecorder[Any]) -> None:
    current().dumper.add(recorder)


async def stop(recorder: BaseRecorder[Any], error: BaseException | None = None) -> None:
    recorder.close(error)
    with anyio.CancelScope(shield=True):
        await save(recorder)
    current().dumper.retire(recorder)


async def save(recorder: BaseRecorder[Any]) -> None:
    if written := current().dumper.flush(recorder):
        with anyio.move_on_after(PATIENCE):
            await finished(written)
