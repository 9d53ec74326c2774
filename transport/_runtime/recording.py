"""The beginning and the end of a recorder's life on the I/O thread. Each leaves a dump, however short the run."""

from typing import Any

from .io_thread import current
from .recorder import PATIENCE, BaseRecorder
from .waiting import deadline_of, finished


def start(recorder: BaseRecorder[Any]) -> None:
    current().dumper.add(recorder)


async def stop(recorder: BaseRecorder[Any], error: BaseException | None = None) -> None:
    recorder.close(error)
    await save(recorder, shield=True)
    current().dumper.retire(recorder)


async def save(recorder: BaseRecorder[Any], *, shield: bool = False) -> None:
    if written := current().dumper.flush(recorder):
        await finished(written, deadline_of(PATIENCE), shield=shield)
