"""The statistics of this process's publishers, subscribers, inboxes and outboxes, for Prometheus."""

import importlib.util
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING, Self

from transport._link import sockets
from transport._runtime import descriptors

from .._member import Role, Statistics, open_cores
from .job import describe
from .rollouts import Collecting, Delivering, InboxStatistics, OutboxStatistics
from .text import plain

if TYPE_CHECKING:
    from wsgiref.simple_server import WSGIServer

    from prometheus_client import Metric

_Samples = Iterator[tuple[str, float | None, dict[str, str]]]
_PREFIX = "rl_bridge_"
_FAMILIES = {
    "version": ("gauge", "The last version that this rank has published, or that its weights hold"),
    "lag_versions": ("gauge", "How far a group is behind the newest complete version"),
    "connected": ("gauge", "1 while it is a member, and in touch with the coordinator or etcd"),
    "snapshot_bytes": ("gauge", "Memory in snapshots"),
    "link_bytes_per_second": ("gauge", "The rate of a link's last transfer"),
    "sent_bytes": ("counter", "Weights sent to other members, or mapped by them"),
    "fetched_bytes": ("counter", "Weights fetched from other members"),
    "plans": ("counter", "Transfer plans made"),
    "operations": ("counter", "Operations that have ended"),
    "operation_seconds": ("counter", "Time in operations that have ended"),
    "operation_bytes": ("counter", "Bytes of operations that have ended"),
    "inbox_outboxes": ("gauge", "A group's outboxes that are connected to an inbox"),
    "inbox_waiting_items": ("gauge", "Items that have arrived and wait for get()"),
    "inbox_items": ("counter", "Items that get() has taken, or refused for their version"),
    "inbox_bytes": ("counter", "Tensor bytes of the items that have arrived"),
    "outbox_connected": ("gauge", "1 while it is connected to its inbox"),
    "outbox_pending_items": ("gauge", "Items that it keeps until the inbox's owner takes them"),
    "outbox_items": ("counter", "Items that have been put"),
    "outbox_bytes": ("counter", "Tensor bytes of those"),
    "outbox_resent_items": ("counter", "Items sent again after a cut or a restart of the inbox"),
}


class Metrics:
    """Serves `/metrics` while it is entered, with plain `with`. It is also a collector for a registry of yours."""

    def __init__(self, address: str = "127.0.0.1:0") -> None:
        self._host, self._port = sockets.parse(address)
        if importlib.util.find_spec("prometheus_client") is None:
            raise ImportError(
                "Metrics needs prometheus-client: pip install '.[metrics]' in rl-bridge's clone"
            )
        self._running: tuple[WSGIServer, threading.Thread] | None = None

    @property
    def url(self) -> str:
        if self._running is None:
            raise RuntimeError("enter the metrics endpoint first: use `with`")
        return f"http://{sockets.join(self._host, self._running[0].server_port)}/metrics"

    def __enter__(self) -> Self:
        from prometheus_client import CollectorRegistry, start_http_server

        if self._running:
            raise RuntimeError("this metrics endpoint has been entered already")
        registry = CollectorRegistry(auto_describe=True)
        registry.register(self)
        try:
            self._running = start_http_server(self._port, self._host, registry)
        except OSError as error:
            address = sockets.join(self._host, self._port)
            raise OSError(error.errno, f"cannot serve metrics on {address}: {error.strerror}") from None
        descriptors.own(self._running[0].socket)
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if self._running and self._running[1].is_alive():  # in a forked child it is not
            (server, thread), self._running = self._running, None
            server.shutdown()
            server.server_close()
            thread.join()

    def collect(self) -> "list[Metric]":
        from prometheus_client import Metric

        families = {name: Metric(_PREFIX + name, text, kind) for name, (kind, text) in _FAMILIES.items()}
        for name, value, labels in _samples():
            if value is not None:
                family, texts = families[name], {key: plain(text) for key, text in labels.items()}
                family.add_sample(family.name + "_total" * (family.type == "counter"), texts, value)
        return list(families.values())


def _samples() -> _Samples:
    for core in list(open_cores):
        if isinstance(core, Role):
            me = core.membership.me
            seen = describe(core.membership.roster, me)
            rank = "" if seen.rank is None else str(seen.rank)
            own = {"role": seen.role, "group": me.team, "rank": rank, "member": me.id}
            yield from ((name, value, own | more) for name, value, more in _of_member(core.statistics()))
        elif isinstance(core, Collecting):
            yield from _of_inbox(core.statistics(), core.me.id)
        elif isinstance(core, Delivering):
            yield from _of_outbox(core.statistics())


def _of_inbox(inbox: InboxStatistics, member: str) -> _Samples:
    for group, traffic in inbox.groups.items():
        labels = {"inbox": inbox.name, "group": group, "member": member}
        yield "inbox_outboxes", traffic.outboxes, labels
        yield "inbox_waiting_items", traffic.waiting, labels
        yield "inbox_items", traffic.taken, labels | {"outcome": "taken"}
        yield "inbox_items", traffic.refused, labels | {"outcome": "refused"}
        yield "inbox_bytes", traffic.bytes, labels


def _of_outbox(outbox: OutboxStatistics) -> _Samples:
    labels = {"inbox": outbox.inbox, "group": outbox.group, "member": outbox.id}
    yield "outbox_connected", outbox.connected, labels
    yield "outbox_pending_items", outbox.pending, labels
    yield "outbox_items", outbox.items, labels
    yield "outbox_bytes", outbox.bytes, labels
    yield "outbox_resent_items", outbox.resent, labels


def _of_member(counters: Statistics) -> _Samples:
    yield "version", counters.version, {}
    yield "connected", counters.connected, {}
    yield "snapshot_bytes", counters.snapshot_bytes, {}
    yield "sent_bytes", counters.bytes_sent, {}
    yield "fetched_bytes", counters.bytes_fetched, {}
    yield "plans", counters.plans_made, {}
    for group, lag in counters.lags.items():
        yield "lag_versions", lag, {"group": group}
    # A relay can have several links to one peer, and a series must not repeat: the slowest stands for them.
    slowest = sorted((p for p in counters.peers if p.rate), key=lambda p: -(p.rate or 0))
    for (peer, backend, sending), rate in {(p.peer, p.backend, p.sending): p.rate for p in slowest}.items():
        labels = {"peer": peer, "backend": backend, "direction": "send" if sending else "fetch"}
        yield "link_bytes_per_second", rate, labels
    for total in counters.operations:
        labels = {"kind": total.kind, "outcome": total.outcome}
        yield "operations", total.count, labels
        yield "operation_seconds", total.seconds, labels
        yield "operation_bytes", total.nbytes, labels
