"""What a generator rank's weights hold, as one state machine."""

import enum


class State(enum.Enum):
    EMPTY = "hold no version"
    HELD = "hold a version"
    PREPARING = "hold a version, and an apply has begun but written nothing"
    WRITING = "are being written"
    SPOILT = "are being written, and were invalidated meanwhile"
    WRITTEN = "hold a new version, and on_apply has yet to return"


class Event(enum.Enum):
    BEGIN = enum.auto()
    WRITE = enum.auto()
    FINISH = enum.auto()  # the last write has landed
    CONFIRM = enum.auto()  # on_apply has returned
    FAIL = enum.auto()
    INVALIDATE = enum.auto()


TRANSITIONS: dict[State, dict[Event, State]] = {
    State.EMPTY: {
        Event.BEGIN: State.WRITING,
        Event.INVALIDATE: State.EMPTY,
    },
    State.HELD: {
        Event.BEGIN: State.PREPARING,
        Event.INVALIDATE: State.EMPTY,
    },
    State.PREPARING: {
        Event.WRITE: State.WRITING,
        Event.FAIL: State.HELD,
        Event.INVALIDATE: State.WRITING,
    },
    State.WRITING: {
        Event.WRITE: State.WRITING,
        Event.FINISH: State.WRITTEN,
        Event.FAIL: State.EMPTY,
        Event.INVALIDATE: State.SPOILT,
    },
    State.SPOILT: {
        Event.WRITE: State.SPOILT,
        Event.FINISH: State.EMPTY,
        Event.FAIL: State.EMPTY,
        Event.INVALIDATE: State.SPOILT,
    },
    State.WRITTEN: {
        Event.CONFIRM: State.HELD,
        Event.FAIL: State.EMPTY,
        Event.INVALIDATE: State.EMPTY,
    },
}
WITH_VERSION = {State.HELD, State.PREPARING, State.WRITTEN}
COPYING = {State.PREPARING, State.WRITING, State.SPOILT}
