"""The handshake, the framing and the credits, with no socket."""

import struct
from collections import deque

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.transport.handshakes import converse, feed
from transport import AuthError, ProtocolError
from transport._channel import forms, protocol
from transport._link import sockets, wire
from transport._link.wire import Service

OFFERED = frozenset({Service.CHANNEL})


def test_the_token_is_proved_and_never_sent():
    ends, said = converse(wire.dial(Service.CHANNEL, b"job secret"), wire.answer(OFFERED, b"job secret"))
    assert ends == ["admitted", Service.CHANNEL]
    assert b"job secret" not in said[0] + said[1]


@pytest.mark.parametrize(
    ("service", "token", "error"),
    [
        (Service.CHANNEL, b"other", AuthError),
        (Service.CHANNEL, b"", AuthError),
        (Service.STREAM, b"other", AuthError),  # what is offered is told only to those with the token
        (Service.STREAM, b"token", ProtocolError),
    ],
)
def test_both_ends_name_a_refusal(service, token, error):
    ends, _ = converse(wire.dial(service, token), wire.answer(OFFERED, b"token"))
    assert [type(end) for end in ends] == [error, error]


def test_a_recorded_handshake_is_of_no_use_to_either_side():
    _, said = converse(wire.dial(Service.CHANNEL, b"token"), wire.answer(OFFERED, b"token"))
    assert isinstance(feed(wire.answer(OFFERED, b"token"), said[0])[1], AuthError)
    assert isinstance(feed(wire.dial(Service.CHANNEL, b"token"), said[1])[1], AuthError)


def test_another_version_is_named_by_both_ends():
    prefix = b"RLBR" + struct.pack("!H", 999)
    for handshake in (wire.dial(Service.CHANNEL, b""), wire.answer(OFFERED, b"")):
        said, end = feed(handshake, prefix)
        assert said.startswith(b"RLBR\0\2")
        assert "version 999 and this process version 2" in str(end)


@given(st.binary(max_size=200), st.booleans())
def test_random_bytes_are_never_admitted(data, prefixed):
    _, end = feed(wire.answer(OFFERED, b""), b"RLBR\0\2" * prefixed + data)
    assert end is None or isinstance(end, AuthError | ProtocolError)


class Note(msgspec.Struct):
    data: bytes


@given(st.lists(st.none() | st.binary(max_size=300)), st.integers(1, 50))
def test_frames_survive_any_cutting(notes, step):
    stream = b"".join(wire.HEARTBEAT if note is None else wire.frame(Note(note)) for note in notes)
    frames = wire.Frames()
    bodies = [body for at in range(0, len(stream), step) for body in frames.feed(stream[at : at + step])]
    assert [msgspec.msgpack.decode(b)["data"] for b in bodies] == [n for n in notes if n is not None]


def test_everyflipped_bit_of_a_frame_is_found_at_once():
    frame = wire.frame(Note(b"step 3"))
    for bit in range(8 * len(frame)):
        damaged = bytearray(frame)
        damaged[bit // 8] ^= 1 << bit % 8
        with pytest.raises(ProtocolError, match=r"damaged|past the limit"):
            list(wire.Frames().feed(damaged))


@pytest.mark.parametrize(
    "specs",
    [
        [("w", "float99", (1,))],
        [("w", "uint8", (1,)), ("w", "uint8", (1,))],
        [("w", "uint8", (-1,))],
        [("w", "uint8", (1,) * 65)],
        [(3, "uint8", ())],
    ],
)
def test_a_bad_description_is_refused(specs):
    with pytest.raises(ProtocolError):
        forms.Form.decode(msgspec.msgpack.encode(specs))


def test_a_message_without_credit_is_refused():
    window = protocol.Window()
    window.begin(protocol.WINDOW)
    with pytest.raises(ProtocolError, match="no credit"):
        window.begin(1)


@given(st.lists(st.integers(1, 3 * protocol.WINDOW), max_size=20), st.randoms())
def test_credits_never_deadlock_and_bound_what_waits(costs, random):
    """A sender, a receiver and its caller take turns at random. A `Want` may pass messages, or fall behind."""
    window, todo, got = protocol.Window(), deque(costs), []
    lane, wants, back, queued = deque(), deque(), deque(), deque()
    limit, sent, spent, confirmed, asked, waiting = window.limit, 0, 0, 0, False, False
    while len(got) < len(costs) or confirmed < sent:
        moves = {
            "send": todo and spent + todo[0] <= limit,
            "want": not asked and not (todo and spent + todo[0] <= limit),  # for credit, or to flush
            "hear": wants,
            "arrive": lane and (waiting or window.arrived < window.wanted.count),
            "ack": back,
            "call": not waiting,
            "take": waiting and queued,
        }
        possible = [name for name, can in moves.items() if can]
        assert possible
        move = random.choice(possible)
        if move == "send":
            sent, spent, asked = sent + 1, spent + todo[0], False
            lane.append(todo.popleft())
        elif move == "want":
            asked = True
            wants.append(protocol.Want(sent, todo[0] if todo else 0))
        elif move == "hear":
            window.wanted = wants.popleft()
        elif move == "ack":
            confirmed, limit = back.popleft()
        elif move == "arrive":
            queued.append(lane.popleft())
            window.begin(queued[-1])
            window.arrived += 1
            assert sum(queued) <= protocol.WINDOW or (waiting and len(queued) == 1)
        elif not (waiting := move == "call"):
            got.append(queued.popleft())
            window.consume(got[-1])
        if move not in ("send", "want", "ack") and window.grant(waiting=waiting):
            back.append((window.arrived, window.limit))
    assert got == costs


def test_addresses():
    assert sockets.parse("[::1]:80") == ("::1", 80)
    assert sockets.parse(":0") == ("127.0.0.1", 0)
    for bad in ["", "host", "host:", "host:65536", "host:-1", "::1:80", "tcp://host:1", "host:٣", None, 80]:
        with pytest.raises(ValueError, match="host:port"):
            sockets.parse(bad)
