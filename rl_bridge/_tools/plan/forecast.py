"""Runs the planner for every generator rank, and follows the bytes over the hosts' links."""

import functools
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import msgspec

from resilience import Box
from resilience._layout import ShardLayout, disjoint, offers, planner
from resilience._transfer import LEAST_RELAYED

from .model import Model
from .parallel import Parallel, Placement

TCP_SHARE = 1448 / 1514  # of an Ethernet frame at an MTU of 1500, with TCP timestamps


class Rates(NamedTuple):
    """In bytes per second. A link is a host's, and carries that much in each direction."""

    trainer: float
    generator: float
    copy: float


class Rank(msgspec.Struct):
    host: int
    weight_bytes: int
    sent_bytes: int = 0  # to other hosts
    received_bytes: int = 0  # from other hosts
    pieces: int = 0


class Side(msgspec.Struct):
    layout: Parallel
    hosts: int
    extra_memory_bytes: int  # the most on one rank: for each snapshot, or for staging
    ranks: list[Rank]


class Link(msgspec.Struct):
    side: str
    host: int
    direction: str
    nbytes: int = msgspec.field(name="bytes")
    seconds: float  # at the full rate


class Forecast(msgspec.Struct):
    tensors: int
    model_bytes: int
    trainer: Side
    generator: Side
    busiest_link: Link
    lower_bound_seconds: float
    network_seconds: float
    relay_hops: int
    relay_seconds: float
    copy_seconds: float
    predicted_seconds: float
    notes: list[str]


def forecast(model: Model, trainer: Parallel, generator: Parallel, rates: Rates) -> Forecast:
    placement = Placement(model)
    held, wanted = placement.layouts(trainer), placement.layouts(generator)
    senders, receivers = _side(trainer, held), _side(generator, wanted)
    hops = _route({str(rank): layout for rank, layout in enumerate(held)}, wanted, senders, receivers)

    links = [
        *_links("generator", "in", receivers, rates.generator),
        *_links("generator", "out", receivers, rates.generator),
        *_links("trainer", "out", senders, rates.trainer),
    ]
    busiest = max(links, key=lambda link: link.seconds)
    # Whatever the plan, each byte leaves the trainer once, and enters once each host that wants it.
    step = generator.per_host
    on_hosts = {frozenset(wanted[first : first + step]) for first in range(0, len(wanted), step)}
    most = max(_distinct_bytes(layouts, model.tied) for layouts in on_hosts)
    bound = max(model.nbytes / (trainer.hosts * rates.trainer), most / rates.generator)

    network = busiest.seconds / TCP_SHARE
    relay = hops * min(planner.PIECE_BYTES, receivers.extra_memory_bytes) / (rates.generator * TCP_SHARE)
    copies = (senders.extra_memory_bytes + receivers.extra_memory_bytes) / rates.copy
    notes = list(model.notes)
    if placement.uncut and max(trainer.tp, generator.tp) > 1:
        notes.append(f"{placement.uncut:,} matrices are not cut by tp, and are whole on each of its ranks.")
    return Forecast(
        tensors=len(model.tensors),
        model_bytes=model.nbytes,
        trainer=senders,
        generator=receivers,
        busiest_link=busiest,
        lower_bound_seconds=bound,
        network_seconds=network,
        relay_hops=hops,
        relay_seconds=relay,
        copy_seconds=copies,
        predicted_seconds=network + relay + copies,
        notes=notes,
    )


def _side(parallel: Parallel, layouts: Sequence[ShardLayout]) -> Side:
    ranks = [Rank(rank // parallel.per_host, layout.nbytes) for rank, layout in enumerate(layouts)]
    return Side(parallel, parallel.hosts, max(rank.weight_bytes for rank in ranks), ranks)


@dataclass
class _Chain:
    """The ranks that have one layout, and so one plan."""

    nbytes: Counter[str]  # by holder
    last: Rank
    hops: int = 0


def _route(
    holders: Mapping[str, ShardLayout], wanted: Sequence[ShardLayout], senders: Side, receivers: Side
) -> int:
    """Fill in what each rank sends and receives, if they arrive in order. Returns the longest chain's hops."""
    chains: dict[bytes, _Chain] = {}
    host = _Host(0)
    for layout, rank in zip(wanted, receivers.ranks, strict=True):
        host = host if host.number == rank.host else _Host(rank.host)
        if chain := chains.get(layout.digest):
            direct = Counter({holder: n for holder, n in chain.nbytes.items() if n < LEAST_RELAYED})
            if chain.last.host != rank.host and (relayed := chain.nbytes.total() - direct.total()):
                chain.last.sent_bytes += relayed
                rank.received_bytes += relayed
                chain.hops += 1
            rank.pieces, chain.last = chain.last.pieces, rank
        else:
            # A copy, so that what a layout caches for each of its names is not kept for every rank.
            shares = list(
                planner.shares(ShardLayout.decode(layout.encoded), holders, seed=layout.digest.hex())
            )
            nbytes, shared = host.take(shares)
            direct = nbytes - Counter({holder: n for holder, n in shared.items() if n >= LEAST_RELAYED})
            rank.pieces = sum(share.pieces for share in shares)
            chains[layout.digest] = _Chain(nbytes, rank)
        for holder, count in direct.items():
            senders.ranks[int(holder)].sent_bytes += count
        rank.received_bytes += direct.total()
    return max(chain.hops for chain in chains.values())


class _Host:
    """What a host's ranks have asked of each holder so far."""

    def __init__(self, number: int) -> None:
        self.number = number
        self._asked: dict[tuple[str, Box], list[planner.Share]] = defaultdict(list)

    def take(self, shares: list[planner.Share]) -> tuple[Counter[str], Counter[str]]:
        """By holder: all of a rank's bytes, and those that are coming to this host already."""
        nbytes, shared = Counter[str](), Counter[str]()
        for share in shares:
            size, earlier = share.box.numel * share.kind.itemsize, self._asked[share.holder, share.box]
            new = (
                set(share.sources).difference(*(other.sources for other in earlier))
                if earlier
                else share.sources
            )
            nbytes[share.holder] += size * len(share.sources)
            shared[share.holder] += size * (len(share.sources) - len(new))
            if new:
                earlier.append(share)
        return nbytes, shared


def _links(name: str, direction: str, side: Side, rate: float) -> list[Link]:
    totals = Counter[int]()
    for rank in side.ranks:
        totals[rank.host] += rank.sent_bytes if direction == "out" else rank.received_bytes
    return [Link(name, host, direction, nbytes, nbytes / rate) for host, nbytes in totals.items()]


def _distinct_bytes(layouts: frozenset[ShardLayout], tied: dict[str, str]) -> int:
    """What these ranks want, with each element counted once."""
    if len(layouts) == 1:
        return next(iter(layouts)).nbytes
    names = set[str]().union(*(names.positions for names in {layout.entries.names for layout in layouts}))
    names -= {name for name, original in tied.items() if original in names}
    total, union = 0, functools.cache(disjoint)
    for offer, count in Counter(
        offers({str(n): lay for n, lay in enumerate(layouts)}, names).values()
    ).items():
        kinds = list(offer.kinds.values())
        boxes = union(frozenset(box for kind in kinds for box in kind.boxes))
        total += count * kinds[0].itemsize * sum(box.numel for box in boxes)
    return total
