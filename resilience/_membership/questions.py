"""Questions that a tool with the job token may put to a live member, one on each connection."""

from collections.abc import Awaitable, Callable

import msgspec

from transport import ProtocolError
from transport._link import Connection

from .._services import JobService
from .records import MemberRecord
from .session import Session

Topics = dict[str, Callable[[bytes], Awaitable[bytes]]]


class _Question(msgspec.Struct):
    member: str
    topic: str
    body: bytes


class _Answer(msgspec.Struct):
    body: bytes = b""
    refusal: str | None = None


_questions, _answers = msgspec.msgpack.Decoder(_Question), msgspec.msgpack.Decoder(_Answer)


async def answer(connection: Connection, my_id: str, topics: Topics) -> None:
    question = await connection.receive(_questions)
    if question.member != my_id:
        return connection.post(_Answer(refusal="another member has its port now"))
    if question.topic not in topics:
        return connection.post(_Answer(refusal=f"it knows nothing of {question.topic[:50]!r}"))
    try:
        connection.post(_Answer(await topics[question.topic](question.body)))
    except (ValueError, msgspec.MsgspecError) as error:
        connection.post(_Answer(refusal=str(error)))


async def ask(session: Session, member: MemberRecord, lease: float, topic: str, body: bytes = b"") -> bytes:
    """Raises `PeerLost` if the member is dead, or silent for `lease` seconds."""
    connection = await session.dial(member, JobService.QUESTION, lease)
    try:
        connection.post(_Question(member.id, topic, body))
        reply = await connection.receive(_answers)
    finally:
        await connection.aclose()
    if reply.refusal is not None:
        raise ProtocolError(f"{member.label} did not answer: {reply.refusal}")
    return reply.body
