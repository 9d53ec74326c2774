"""What a generator rank's weights hold, as one state machine."""

import enum


class ApplyState(enum.Enum):
    """What a subscriber's weights hold."""

    EMPTY = "hold no version"
    HELD = "hold a version"
    PREPARING = "hold a version, and an apply has begun but written nothing"
    WRITING = "are being written"
    SPOILT = "are being written, and were invalidated meanwhile"
    WRITTEN = "hold a new version, and on_apply has yet to return"


class ApplyEvent(enum.Enum):
    """What can change an `ApplyState`."""

    BEGIN = enum.auto()
    WRITE = enum.auto()
    FINISH = enum.auto()  # the last write has landed
    CONFIRM = enum.auto()  # on_apply has returned
    FAIL = enum.auto()
    INVALIDATE = enum.auto()


TRANSITIONS: dict[ApplyState, dict[ApplyEvent, ApplyState]] = {
    ApplyState.EMPTY: {
        ApplyEvent.BEGIN: ApplyState.WRITING,
        ApplyEvent.INVALIDATE: ApplyState.EMPTY,
    },
    ApplyState.HELD: {
        ApplyEvent.BEGIN: ApplyState.PREPARING,
        ApplyEvent.INVALIDATE: ApplyState.EMPTY,
    },
    ApplyState.PREPARING: {
        ApplyEvent.WRITE: ApplyState.WRITING,
        ApplyEvent.FAIL: ApplyState.HELD,
        ApplyEvent.INVALIDATE: ApplyState.WRITING,
    },
    ApplyState.WRITING: {
        ApplyEvent.WRITE: ApplyState.WRITING,
        ApplyEvent.FINISH: ApplyState.WRITTEN,
        ApplyEvent.FAIL: ApplyState.EMPTY,
        ApplyEvent.INVALIDATE: ApplyState.SPOILT,
    },
    ApplyState.SPOILT: {
        ApplyEvent.WRITE: ApplyState.SPOILT,
        ApplyEvent.FINISH: ApplyState.EMPTY,
        ApplyEvent.FAIL: ApplyState.EMPTY,
        ApplyEvent.INVALIDATE: ApplyState.SPOILT,
    },
    ApplyState.WRITTEN: {
        ApplyEvent.CONFIRM: ApplyState.HELD,
        ApplyEvent.FAIL: ApplyState.EMPTY,
        ApplyEvent.INVALIDATE: ApplyState.EMPTY,
    },
}
WITH_VERSION = {ApplyState.HELD, ApplyState.PREPARING, ApplyState.WRITTEN}
COPYING = {ApplyState.PREPARING, ApplyState.WRITING, ApplyState.SPOILT}
