"""Each target makes an input from its generator, decodes it, and checks what came out.

It returns if the input was taken, and raises the decoder's documented error if it was refused.
"""

import functools
import importlib
import itertools
import math

import msgspec
import numpy as np
import torch
import zstandard

from resilience import Box, LayoutError
from resilience._agreement import messages
from resilience._layout.layout import Entry, ShardLayout
from resilience._membership import read_dump, records
from resilience._transfer import delta as _delta
from rl_bridge._tools.trace import evidence, perfetto, verdict
from tests import ROOT
from tests.transport.handshakes import converse, feed
from transport import AuthError, PeerLost, ProtocolError
from transport._channel import forms, protocol
from transport._link import wire
from transport._runtime import msgpack
from transport._runtime.recorder import format as dumps
from transport._runtime.tensors import DTYPES

from .inputs import EDGES, anything, packed, spoil, value

RECORDS = [
    getattr(records, name)
    for name in ("MemberRecord", "View", "Head", "Holders", "Progress", "ProgressStep", "Summary")
]
described = functools.cache(msgspec.inspect.type_info)


def handshake(rng):
    """A recorded conversation, whole or spoiled, admits nobody."""
    service, offered = rng.choice(list(wire.Service)), frozenset(wire.Service)
    _, said = converse(wire.dial(service, b"token"), wire.answer(offered, b"token"))
    side = rng.randrange(2)
    data = rng.choice([spoil(rng, said[side]), said[side], rng.randbytes(rng.randrange(99))])
    _, end = feed(wire.dial(service, b"token") if side else wire.answer(offered, b"token"), data)
    assert end is None or isinstance(end, Exception), "it was admitted without the token"
    raise end or PeerLost("it was cut short")


class _Note(msgspec.Struct):
    data: bytes


def frames(rng):
    """However the stream is cut up or spoiled, no body comes out that did not go in."""
    notes = [_Note(rng.randbytes(rng.choice([0, 9, 5000]))) for _ in range(rng.randrange(5))]
    sent = [msgspec.msgpack.encode(note) for note in notes]
    intact = b"".join(wire.frame(note) + wire.HEARTBEAT * rng.randrange(2) for note in notes)
    stream, cutter, got = spoil(rng, intact) if rng.random() < 0.8 else intact, wire.Frames(), []
    cuts = sorted(rng.randint(0, len(stream)) for _ in range(rng.choice([0, 3, 50])))
    for start, stop in itertools.pairwise([0, *cuts, len(stream)]):
        for body in cutter.feed(stream[start:stop]):
            assert body in sent
            got.append(body)
    assert got == sent or stream != intact


@functools.cache
def decoders():
    """Every decoder that a module keeps, so that a new message is fuzzed without a line here."""
    found = [msgspec.msgpack.Decoder(messages.Status), msgspec.msgpack.Decoder(messages.Order)]
    for package in ("transport", "resilience", "rl_bridge"):
        for path in sorted((ROOT / package).rglob("*.py")):
            if "msgpack.Decoder(" in path.read_text():
                name = ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
                members = vars(importlib.import_module(name)).values()
                found += [member for member in members if isinstance(member, msgspec.msgpack.Decoder)]
    return found


def message(rng):
    decoder = rng.choice(decoders())
    decoded = msgpack.from_peer(decoder, packed(rng, value(rng, described(decoder.type))))
    if isinstance(decoded, protocol.Begin):
        specs = packed(rng, value(rng, described(protocol.specs.type)))
        form = forms.Forms().learn(msgspec.structs.replace(decoded, specs=rng.choice([specs, decoded.specs])))
        assert form.cost(decoded.meta) >= form.nbytes >= 0
        msgpack.from_peer(protocol.metas, decoded.meta)


def _depth(tree):
    if not isinstance(tree, list | dict):
        return 0
    return 1 + max(map(_depth, tree.values() if isinstance(tree, dict) else tree), default=0)


def nesting(rng):
    """The scan for depth agrees with the value, and ends on any bytes."""
    tree = [anything(rng) for _ in range(rng.choice([1, 3, 17]))]
    data, depth = msgspec.msgpack.encode(tree), _depth(tree)
    assert msgpack.deeper_than(depth - 1, data)
    assert not msgpack.deeper_than(depth, data)
    msgpack.deeper_than(depth, spoil(rng, data))


def record(rng):
    kind = rng.choice(RECORDS)
    data = bytes([records.FORMAT]) + packed(rng, value(rng, described(kind)))
    assert isinstance(records.decode("key", spoil(rng, data) if rng.random() < 0.1 else data, kind), kind)


def _entries(rng):
    for number in range(rng.choice([0, 1, 4, 4])):
        shape = tuple(rng.randrange(1, 9) for _ in range(rng.randrange(4)))
        offset = tuple(rng.randrange(size) for size in shape)
        box = Box(offset, tuple(size - at for size, at in zip(shape, offset, strict=True)))
        entry = Entry(f"w{number}", rng.choice(sorted(DTYPES)), shape, (box,) * rng.randrange(2))
        yield entry
        if rng.random() < 0.3:
            yield msgspec.structs.replace(entry, name=f"tied{number}", alias_of=entry.name)


def layout(rng):
    """One layer is spoiled at a time, since damage to the outer ones never reaches the inner."""
    valid = ShardLayout(_entries(rng))
    parts, layer = list(msgspec.msgpack.decode(valid.encoded)), rng.choice([0, 1, 1, 1])
    match rng.randrange(6):
        case 0:
            data = packed(rng, parts)
        case 1:
            parts[layer] = spoil(rng, parts[layer])
            data = msgspec.msgpack.encode(parts)
        case _:
            inner = msgspec.msgpack.decode(zstandard.decompress(parts[layer]))
            parts[layer] = zstandard.compress(packed(rng, inner))
            data = msgspec.msgpack.encode(parts)
    decoded = ShardLayout.decode(data)
    for entry in decoded.entries.values():
        assert all(size >= 0 for size in entry.shape)
        assert entry.itemsize > 0
        for box in entry.boxes:
            spans = zip(box.offset, box.shape, entry.shape, strict=True)
            assert all(0 <= at <= at + count <= size for at, count, size in spans)
    assert decoded.nbytes == sum(b.numel * e.itemsize for e in decoded.distinct.values() for b in e.boxes)
    assert sum(len(decoded.names_of(name)) for name in decoded.distinct) == len(decoded.entries)
    assert ShardLayout.decode(decoded.encoded).digest == decoded.digest


def _crafted(rng, numel, itemsize):
    """A well-formed frame around any gaps, and what it should write by plain arithmetic."""
    width, count = rng.choice([1, 1, 2, 4, 8]), rng.choice([1, 2, 5, numel, numel + 1])
    choices = [0] * 4 * count + [1, 2, numel - 1, numel, rng.choice(EDGES), -1, -2]
    gaps = [rng.choice(choices) % (1 << 8 * width) for _ in range(count)]
    values = [rng.randbytes(itemsize) for _ in gaps]
    rows = [gap.to_bytes(width, "little") + new for gap, new in zip(gaps, values, strict=True)]
    planes = bytes(byte for plane in zip(*rows, strict=True) for byte in plane)
    writes = {sum(gaps[: i + 1]) + i: new for i, new in enumerate(values)}
    return bytes([width, itemsize]) + zstandard.compress(planes), writes


def delta(rng):
    """The piece lies between guard bytes. A refused delta writes nothing, and none writes outside."""
    dtype = rng.choice([torch.uint8, torch.bfloat16, torch.float32, torch.int64])
    shape, size = rng.choice([(), (1,), (7,), (3, 90), (0,)]), dtype.itemsize
    numel, guard = math.prod(shape), 512 * size
    before = rng.randbytes(2 * guard + numel * size)
    memory = torch.frombuffer(bytearray(before), dtype=torch.uint8)
    piece, writes = memory[guard:-guard], None
    if rng.random() < 0.5:
        blob, writes = _crafted(rng, numel, size)
    else:
        positions = np.array(sorted(rng.sample(range(numel), rng.randint(0, numel))), np.int64)
        blob = spoil(rng, _delta.encode(positions, np.ones((len(positions), size), np.uint8)))
    try:
        _delta.patch(blob, piece)
    except _delta.Damaged:
        assert memory.numpy().tobytes() == before
        assert not writes or max(writes) >= numel, "a good delta was refused"
        raise
    after = memory.numpy().tobytes()
    assert (after[:guard], after[-guard:]) == (before[:guard], before[-guard:])
    if writes is not None:
        expected = bytearray(before)
        for at, new in writes.items():
            assert at < numel
            expected[guard + at * size : guard + (at + 1) * size] = new
        assert after == expected


@functools.cache
def _recorded_job():
    paths = sorted((ROOT / "tests/rl_bridge/tools/trace/format-1").iterdir())
    return [read_dump(path.read_bytes()) for path in paths]


def _altered(rng, struct, others):
    """With one field from any value of its type, or from another of its kind."""
    field = rng.choice(described(type(struct)).fields)
    new = value(rng, field.type) if rng.random() < 0.5 else getattr(rng.choice(others), field.name)
    return msgspec.structs.replace(struct, **{field.name: new})


def dump(rng):
    """One dump of a real job is spoiled. What is taken as whole is as written, and any that is taken is judged."""
    job = rng.sample(_recorded_job(), rng.randint(1, 3))
    header, events = job[0].header, [e for e in job[0].events if rng.random() < 0.9]
    for index in rng.sample(range(len(events)), rng.choice([0, 1, 4])):
        events[index] = _altered(rng, events[index], events)
    if rng.random() < 0.3:
        header = _altered(rng, header, [other.header for other in _recorded_job()])
    written = data = dumps.encode(header, events[::-1])
    match rng.randrange(8):
        case 0 | 1:
            data = spoil(rng, data)
        case 2:
            data = spoil(rng, data[: rng.randrange(len(data))])
        case 3:
            lines = data.split(b"\n")[:-2]
            lines[rng.randrange(len(lines))] = b'{"new":' + rng.choice([b"[", b'{"a":']) * 50_000
            data = b"\n".join([*lines, b""])
    try:
        decoded = read_dump(data)
    except ValueError as error:
        raise _Unreadable from error
    assert not decoded.whole or decoded == read_dump(written)
    found = evidence.Evidence([decoded, *job[1:]])
    cases, notes = verdict.cases(found)
    text = "".join(verdict.lines(verdict.verdict(found, cases, notes)))
    assert text.replace("\n", "").isprintable()
    assert msgspec.json.decode(perfetto.timeline(found, cases))["traceEvents"]


class _Unreadable(Exception):
    """The decoder's ValueError, as opposed to one from the analysis, which would be a bug."""


# Each target's documented errors, and the MiB that one case may allocate.
TARGETS = {
    handshake: ((AuthError, ProtocolError, PeerLost), 1),
    frames: (ProtocolError, 1),
    message: (ProtocolError, 8),
    nesting: ((), 8),
    record: (ProtocolError, 8),
    layout: (LayoutError, 136),  # a part's stated size, up to 128 MiB, is allocated before it is unpacked
    delta: (_delta.Damaged, 1),
    dump: (_Unreadable, 32),  # a world_size is believed up to 65,536 ranks
}
