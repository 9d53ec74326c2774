"""A job's processes on a network of their own, and one timed, counted and verified sync."""

import contextlib
import secrets
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence

import msgspec

from bench.hosts import Host, Network
from rl_bridge._tools.bench.harness import cores
from rl_bridge._tools.bench.sync.workload import Workload
from rl_bridge._tools.procs import Child, Supervisor, ask, gather, tell

from . import member
from .member import Member, Method, Seat, Span

RATE, BYTES_A_SECOND = "1gbit", 125e6
_NOTICE = 0.01  # for the generators to be waiting when the trainers begin


class Round(msgspec.Struct):
    """The bytes are the kernel's counts on each host's link, with headers. The trainers' host is the first."""

    seconds: float  # From the first trainer's call to the return of the last generator's.
    sent: list[int]
    received: list[int]

    @property
    def traffic(self) -> int:
        """Both ways on the generators' links."""
        return sum(self.sent[1:]) + sum(self.received[1:])


def seconds(rounds: Sequence[Round]) -> float:
    return statistics.median(one.seconds for one in rounds)


def supervisor() -> Supervisor:
    return Supervisor([member.__name__], {"RL_BRIDGE_TOKEN": secrets.token_hex(16)})


class Cluster:
    """`places` has the host of each generator group. Host 0 is the trainers'. The coordinator has its own."""

    def __init__(
        self, supervisor: Supervisor, workload: Workload, truth: str, method: Method, places: Sequence[int]
    ) -> None:
        self._supervisor, self._workload, self._truth, self._method = supervisor, workload, truth, method
        self._places, self._version, self._groups = places, 0, 0
        self._generators: dict[Child, int] = {}

    def __enter__(self) -> "Cluster":
        with contextlib.ExitStack() as self._stack:
            self._folder = self._stack.enter_context(tempfile.TemporaryDirectory(prefix="rl-bridge-bench-"))
            network = self._stack.enter_context(Network(RATE))
            self.hosts = [network.add() for _ in range(max(self._places) + 1)]
            self._meeting = self.hosts[0].ip
            if self._method.name == "rl-bridge":
                aside = network.add()
                self._meeting = self._start("coordinator", member.coordinate, aside.path, aside.ip).recv(str)
            self._trainers = [self._seat(self.hosts[0], rank) for rank in range(self._workload.trainers)]
            joining = [child for place in self._places for child in self._add(place)]
            gather(self._trainers + joining)
            self._stack = self._stack.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._stack.close()

    def sync(self, meanwhile: Callable[[], object] = lambda: None) -> Round:
        """Move what the truth holds now. `meanwhile` is called once the trainers have been told to publish."""
        self._version += 1
        ask(self._trainers, Member.load)
        before = [host.counters() for host in self.hosts]
        tell(list(self._generators), Member.sync, self._version)
        time.sleep(_NOTICE)
        publishing = tell(self._trainers, Member.sync, self._version)
        meanwhile()
        survivors = list(self._generators)
        end = max(span.end for span in gather(survivors, Span))
        start = min(span.start for span in publishing())
        ask(self._trainers + survivors, Member.rest)
        after = [host.counters() for host in self.hosts]
        ask(survivors, Member.verify, self._version)
        pairs = list(zip(before, after, strict=True))
        return Round(
            end - start, [b.sent - a.sent for a, b in pairs], [b.received - a.received for a, b in pairs]
        )

    def kill(self, place: int) -> None:
        for child in [child for child, at in self._generators.items() if at == place]:
            child.kill()
            del self._generators[child]

    def add(self, place: int) -> None:
        gather(self._add(place))

    def extra_memory(self) -> tuple[int, int]:
        """The peak of the trainer, and of the generator, that needed most."""
        return max(ask(self._trainers, Member.weigh)), max(ask(list(self._generators), Member.weigh))

    def _add(self, place: int) -> list[Child]:
        self._groups += 1
        first = self._workload.trainers
        ranks = [self._seat(self.hosts[place], first + rank) for rank in range(self._workload.generators)]
        self._generators |= dict.fromkeys(ranks, place)
        return ranks

    def _seat(self, host: Host, index: int) -> Child:
        load, groups = self._workload, len(self._places)
        threads = max(1, cores() // max(load.trainers, load.generators * groups))
        seat = Seat(
            load,
            self._method,
            self._truth,
            self._folder,
            host.path,
            host.ip,
            self._meeting,
            index,
            self._groups,
            groups,
            threads,
        )
        name = f"trainer {index}" if seat.is_trainer else f"generator {seat.group}.{index - load.trainers}"
        return self._start(name, Member, seat)

    def _start(self, name: str, function: Callable[..., object], *args: object) -> Child:
        child = self._supervisor.start(name, function, *args)
        self._stack.callback(child.kill)
        return child
