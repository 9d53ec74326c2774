"""The handshake and the framing of every connection, without I/O. docs/protocol.md describes the bytes."""

import enum
import hmac
import secrets
import struct
import zlib
from collections.abc import Generator, Iterator
from typing import NamedTuple, TypeVar

import msgspec

from .._runtime import AuthError, ProtocolError, descriptors

T = TypeVar("T")
MAGIC = b"RLBR"
VERSION = 2
MAX_FRAME = 64 << 20
NONCE = 32
TLS_HELLO = b"\x16"  # the first byte from a dialer with TLS
TLS_ALERT = b"\x15\x03\x03\x00\x02\x02\x46"  # "wrong protocol version": the answer when only one side has TLS
_PREFIX = struct.Struct("!4sH")
_LENGTH = struct.Struct("!I")
# The length has a checksum of its own: a damaged one would be waited for while heartbeats fill the frame.
_HEADER = struct.Struct("!III")  # the body's length, then the CRC-32 of that length and of the body


def _header(body: bytes | bytearray | memoryview) -> bytes:
    return _HEADER.pack(len(body), zlib.crc32(_LENGTH.pack(len(body))), zlib.crc32(body))


HEARTBEAT = _header(b"")

# A handshake yields bytes to send them, or a count to be sent that many bytes back.
Handshake = Generator[bytes | int, bytes, T]


class Service(enum.IntEnum):
    """What a connection is for. A package that builds on links numbers its own services, from 2."""

    STREAM = 0  # a backend's extra connection, admitted by a ticket from its link
    CHANNEL = 1


class Verdict(enum.IntEnum):
    """The listener's answer at the end of a handshake."""

    ADMITTED = 0
    WRONG_TOKEN = 1
    WRONG_SERVICE = 2
    OTHER_USER = 3  # followed by the listener's uid
    FULL = 4  # followed by the listener's limit on descriptors


class Refusal(NamedTuple):
    """Why a listener turns away even a peer that has the token."""

    verdict: Verdict
    number: int
    error: Exception  # as the listener sees it


def dial(service: enum.IntEnum, token: bytes) -> Handshake[None]:
    mine = bytes([service]) + secrets.token_bytes(NONCE)
    yield _PREFIX.pack(MAGIC, VERSION) + mine
    if (first := (yield 1)) == TLS_ALERT[:1]:
        raise tls_on_one_side(here=False)
    _check_version((yield from _read_prefix(first)))
    transcript = mine + (yield NONCE)
    yield _proof(token, b"dial", transcript)
    (verdict,) = yield 1
    if verdict == Verdict.WRONG_SERVICE:
        raise ProtocolError(f"it is not an rl-bridge {service.name.lower()}; check the address")
    if verdict == Verdict.OTHER_USER:
        raise other_user(int.from_bytes((yield 4)))
    if verdict == Verdict.FULL:
        raise descriptors.shortage("it", int.from_bytes((yield 4)))
    if verdict != Verdict.ADMITTED or not hmac.compare_digest(
        (yield NONCE), _proof(token, b"answer", transcript)
    ):
        raise _wrong_token()


def answer(services: frozenset[int], token: bytes, refusal: Refusal | None = None) -> Handshake[int]:
    if (first := (yield 1)) == TLS_HELLO:
        yield TLS_ALERT  # so that the peer can name the cause too
        raise tls_on_one_side(here=False)
    version = yield from _read_prefix(first)
    mine = secrets.token_bytes(NONCE)
    yield _PREFIX.pack(MAGIC, VERSION) + mine  # first, so that a peer of another version can name both
    _check_version(version)
    transcript = (yield 1 + NONCE) + mine
    if not hmac.compare_digest((yield NONCE), _proof(token, b"dial", transcript)):
        yield bytes([Verdict.WRONG_TOKEN])
        raise _wrong_token()
    if refusal:
        yield bytes([refusal.verdict]) + refusal.number.to_bytes(4)
        raise refusal.error
    if transcript[0] not in services:
        yield bytes([Verdict.WRONG_SERVICE])
        raise ProtocolError(f"it asked for service {transcript[0]}, which is not offered here")
    yield bytes([Verdict.ADMITTED]) + _proof(token, b"answer", transcript)
    return transcript[0]


def _read_prefix(heard: bytes) -> Handshake[int]:
    while heard != MAGIC:  # byte by byte: a stranger that sends little is refused as quickly
        if not MAGIC.startswith(heard):
            raise stranger()
        heard += yield 1
    return int.from_bytes((yield 2))


def stranger() -> ProtocolError:
    return ProtocolError("it does not speak the rl-bridge protocol; check the address")


def other_user(uid: int) -> AuthError:
    return AuthError(
        f"it belongs to another user (uid {uid}). Check the address, "
        "or give both sides the same RL_BRIDGE_TOKEN to share a job between users"
    )


def tls_on_one_side(*, here: bool) -> AuthError:
    return AuthError(
        f"{'this process uses TLS and it' if here else 'it uses TLS and this process'} does not; "
        "set RL_BRIDGE_TLS_CERT, RL_BRIDGE_TLS_KEY and RL_BRIDGE_TLS_CA on both or on neither"
    )


def _check_version(version: int) -> None:
    if version != VERSION:
        raise ProtocolError(
            f"it speaks protocol version {version} and this process version {VERSION}; "
            "install the same rl-bridge release on both"
        )


def _proof(token: bytes, role: bytes, transcript: bytes) -> bytes:
    return hmac.digest(token, role + transcript, "sha256")


def _wrong_token() -> AuthError:
    return AuthError("the job tokens differ; give both sides the same token= or RL_BRIDGE_TOKEN")


def frame(message: msgspec.Struct) -> bytearray:
    buffer = bytearray(_HEADER.size)
    _encoder.encode_into(message, buffer, _HEADER.size)
    size = len(buffer) - _HEADER.size
    if size > MAX_FRAME:
        raise ValueError(f"names, shapes and metadata take {size} bytes, past the limit of {MAX_FRAME}")
    buffer[: _HEADER.size] = _header(memoryview(buffer)[_HEADER.size :])
    return buffer


_encoder = msgspec.msgpack.Encoder()


class Frames:
    """Cuts a byte stream into frame bodies. Memory grows with the bytes received, not with a claimed length."""

    def __init__(self) -> None:
        self._buffer = bytearray()

    def feed(self, data: bytes) -> Iterator[bytearray]:
        self._buffer += data
        while (body := cut(self._buffer)) is not None:
            if body:
                yield body


def cut(buffer: bytearray) -> bytearray | None:
    """Take the first frame off the buffer and return its body, or None if it is not whole yet."""
    if len(buffer) >= _LENGTH.size and (size := _LENGTH.unpack_from(buffer)[0]) > MAX_FRAME:
        raise ProtocolError(f"it announced a frame of {size} bytes, past the limit of {MAX_FRAME}")
    if len(buffer) < _HEADER.size:
        return None
    size, of_length, of_body = _HEADER.unpack_from(buffer)
    _verify(buffer[: _LENGTH.size], of_length)
    if len(buffer) < _HEADER.size + size:
        return None
    body = buffer[_HEADER.size : _HEADER.size + size]
    del buffer[: _HEADER.size + size]
    _verify(body, of_body)
    return body


def _verify(data: bytearray, checksum: int) -> None:
    if zlib.crc32(data) != checksum:
        raise ProtocolError("the checksum of a control message is wrong: it was damaged")
