"""The measurements behind the rows. Each is made once in a call, however many rows use it."""

import contextlib
import time
from collections.abc import Sequence

from rl_bridge._tools.bench.sync.workload import Workload
from rl_bridge._tools.procs import Supervisor

from . import adamw, truth
from .cluster import Cluster, Round
from .member import TIMEOUT, Method

DENSE, DELTA_AUTO = Method(publisher={"delta": False}), Method(publisher={"delta": "auto"})
SIX = (1, 2, 3, 4, 5, 6)
WARM_UP = 3  # Enough for plans to be made and for every reused buffer to have been touched.


class Runs:
    def __init__(self, supervisor: Supervisor, workload: Workload, full: truth.Truth, rounds: int) -> None:
        self.workload, self.rounds = workload, rounds
        self.made: dict[str, list[Round]] = {}
        self._supervisor, self._truth = supervisor, full

    def of(
        self,
        methods: dict[str, Method],
        places: Sequence[int] = (1,),
        change: truth.Change = truth.everything,
        *,
        workload: Workload | None = None,
        warm_up: int = WARM_UP,
        rounds: int | None = None,
    ) -> list[list[Round]]:
        """The methods take turns on each version, and at going first. The first version is the checkpoint."""
        if new := {name: list[Round]() for name in methods if name not in self.made}:
            self._truth.reset()
            with contextlib.ExitStack() as stack:
                clusters = [stack.enter_context(self._cluster(methods[n], places, workload)) for n in new]
                for step in range(-1, warm_up + (rounds or self.rounds) - 1):
                    if step >= 0:
                        change(self._truth.bits, step)
                    turns = list(zip(new.values(), clusters, strict=True))
                    for results, cluster in turns if step % 2 else reversed(turns):
                        results.append(cluster.sync())
            self.made |= {name: results[warm_up:] for name, results in new.items()}
        return [self.made[name] for name in methods]

    def dense_to_one(self) -> list[Round]:
        return self.of({"dense to 1": DENSE})[0]

    def dense_to_six(self) -> list[Round]:
        return self.of({"dense to 6": DENSE}, SIX)[0]

    def dense_to_two_hosts(self) -> list[Round]:
        return self.of({"dense to 2 hosts of 3": DENSE}, (1, 1, 1, 2, 2, 2))[0]

    def replay(self) -> truth.Replay:
        if not adamw.cache_file(self.workload).exists():
            trainer = self._supervisor.start("the AdamW steps", adamw.train, self.workload)
            trainer.recv(timeout=1800)
            trainer.join()
        return truth.Replay(self.workload)

    def with_a_relay_killed(self) -> tuple[list[Round], list[int]]:
        """Also the bytes that each victim had relayed. A new generator takes its place before the next round."""
        rounds, relayed, victims = [], [], []

        def kill_the_busiest() -> None:
            deadline = time.monotonic() + TIMEOUT
            while time.monotonic() < deadline:
                now = [host.counters() for host in cluster.hosts]
                if max(now[at].received - before[at].received for at in SIX) >= self.workload.nbytes / 2:
                    sent, victim = max((now[at].sent - before[at].sent, at) for at in SIX)
                    cluster.kill(victim)
                    relayed.append(sent)
                    victims.append(victim)
                    return
                time.sleep(0.02)
            raise TimeoutError("no generator received half of the model")

        with self._cluster(DENSE, SIX) as cluster:
            for step in range(WARM_UP + 2 * self.rounds - 1):
                truth.everything(self._truth.bits, step)
                if step >= WARM_UP and (step - WARM_UP) % 2 == 0:
                    before = [host.counters() for host in cluster.hosts]
                    rounds.append(cluster.sync(kill_the_busiest))
                    cluster.add(victims[-1])
                else:
                    cluster.sync()
        self.made["dense to 6, a relay killed"] = rounds
        return rounds, relayed

    def _cluster(self, method: Method, places: Sequence[int], workload: Workload | None = None) -> Cluster:
        return Cluster(self._supervisor, workload or self.workload, self._truth.path, method, places)
