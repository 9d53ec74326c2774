"""Keeps one job training through random faults, and compares it with a single process.

python -m tests.resilience.ntp.soak --kills 60 --seed 0
"""

import argparse
import contextlib
import gc
import itertools
import logging
import os
import random
import signal
import time

import torch

from rl_bridge.blocking import Coordinator
from tests.chaos.leaks import usage
from tests.procs import Child, until
from transport._runtime import inject

from . import mlp

DEGREES, LEASE = (3, 2, 2), 5
WITNESS = 0, 0  # never harmed, so that a leak has time to show
# Places in a recovery, and how often a rank may pass each in one.
RECOVERY = {"regrouping.posted": 1, "meeting.key_found": 6, "regrouping.filling": 1, "regrouping.ready": 1}


def die_at(point, passes):
    count = itertools.count(1)
    return inject(point, lambda *_: next(count) == passes and os.kill(os.getpid(), signal.SIGKILL))


def train(parent, url, replica, rank):
    """Reports each step, and when asked what it holds."""
    gc.freeze()  # or measuring would stall this rank for as long as a lease
    logging.basicConfig(format=f"%(asctime)s {replica}.{rank} %(message)s")
    logging.getLogger("resilience").setLevel(logging.INFO)
    options = {"degrees": DEGREES, "replica": replica, "rank": rank, "lease": LEASE, "bucket_bytes": 200}
    with mlp.trainer_for(url, **options) as trainer, contextlib.ExitStack() as traps:
        while True:
            match parent.poll() and parent.recv():
                case "usage":
                    parent.send(usage())
                case point, passes:
                    traps.enter_context(die_at(point, passes))
            loss = trainer.step(mlp.compute)
            parent.send((trainer.steps - 1, loss, trainer.degrees))


class Soak:
    def __init__(self, url):
        self.url, self.ranks, self.losses, self.last, self.usages = url, {}, {}, {}, []
        self.away = set()
        for replica, degree in enumerate(DEGREES):
            for rank in range(degree):
                self.start((replica, rank))

    def start(self, seat):
        self.ranks[seat], self.last[seat] = Child(train, self.url, *seat), None

    def listen(self, seats=None):
        for seat in seats or self.ranks:
            while self.ranks[seat]._pipe.poll():
                if hasattr(report := self.ranks[seat].recv(), "threads"):
                    self.usages.append(report)
                    continue
                step, loss, _ = report
                if self.last[seat] and self.last[seat][0] != step - 1:
                    assert seat in self.away, (seat, self.last[seat], step)
                    self.away.remove(seat)
                self.losses.setdefault(step, []).append(loss)
                self.last[seat] = report

    def wait(self, seconds, but=()):
        end = time.monotonic() + seconds
        until(lambda: self.listen(self.ranks.keys() - but) or time.monotonic() > end, seconds + 30)

    def heal(self):
        """Return once every rank has done a new step at the full degrees."""
        self.listen()
        newest = max(self.losses, default=0)
        until(
            lambda: self.listen() or all(r and r[0] > newest and r[2] == DEGREES for r in self.last.values()),
            120,
        )

    def is_lean(self):
        """Whether the witness holds what it did at first. A group that was stuck takes 100 s to end."""
        self.ranks[WITNESS].send("usage")
        self.wait(1)
        return not self.usages[-1].exceeds(self.usages[0], (4, 4, 16, 2000))

    def harm(self, seat, chance):
        child, kind = self.ranks[seat], chance.choices(["kill", "pause", "freeze"], [7, 1, 1])[0]
        if kind != "kill":
            child.freeze()
            self.wait(1.5 * LEASE if kind == "freeze" else chance.uniform(0, LEASE / 4))
            child.thaw()
        if kind == "freeze":
            self.away.add(seat)  # It joins again by itself, and may skip steps once.
        if kind == "kill":
            self.replace([seat], chance)
        return kind

    def replace(self, seats, chance):
        for seat in seats:
            self.ranks[seat].kill()
            with contextlib.suppress(EOFError, OSError):
                self.listen([seat])
        self.wait(chance.choice([0, 0.02, 0.3]) * chance.random(), but=seats)
        for seat in seats:
            self.start(seat)

    def kill_twice(self, first, second, chance):
        """The second rank dies in the recovery from the first one's death, or else when that is over."""
        self.heal()
        resharding = first[0] == second[0]  # Otherwise the second rank keeps the state that it has.
        point = chance.choice([point for point in RECOVERY if resharding or point != "regrouping.filling"])
        self.ranks[second].send((point, chance.randint(1, RECOVERY[point])))
        self.wait(0.2, but=[second])
        self.ranks[first].kill()
        end = time.monotonic() + 3
        while (missed := self.ranks[second].join(0) is None) and time.monotonic() < end:
            self.wait(0.02, but=[first, second])
        self.replace([first, second], chance)
        return f"kill {first}, and {second} {'later' if missed else f'at {point}'}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=60, help="how many faults")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    chance, faults = random.Random(arguments.seed), itertools.count(1)
    torch.set_num_threads(1)
    with contextlib.ExitStack() as store:
        soak = Soak(url := store.enter_context(Coordinator()).url)
        try:
            done = 0
            while done < arguments.kills:
                soak.heal()
                soak.ranks[WITNESS].send("usage")
                whole = chance.randrange(len(DEGREES))  # It keeps a copy of all until the job has healed.
                for _ in range(chance.randint(1, 4)):
                    soak.wait(chance.choice([0.02, 0.2, 1]) * chance.random())
                    seats = [s for s in soak.ranks if s[0] != whole and s != WITNESS]
                    if (draw := chance.random()) > 0.6:
                        what = soak.kill_twice(*chance.sample(seats, 2), chance)
                    elif draw < 0.1:
                        store.close()
                        soak.wait(chance.random())
                        store.enter_context(Coordinator(url.rpartition("://")[2]))
                        what = "an empty store"
                        soak.wait(1)
                    else:
                        seat = chance.choice(seats)
                        what = f"{soak.harm(seat, chance)} {seat}"
                    print(f"fault {(done := next(faults))} near step {max(soak.losses)}: {what}", flush=True)
            soak.heal()
            until(soak.is_lean, 120)
        except EOFError:
            ended = {
                seat: code for seat, child in soak.ranks.items() if (code := child.join(0.1)) is not None
            }
            raise AssertionError(f"a rank has died unasked; the exit codes are {ended}") from None
        finally:
            for child in soak.ranks.values():
                child.kill()
    for step, expected in enumerate(mlp.reference_losses(range(max(soak.losses) + 1))):
        assert all(abs(loss / expected - 1) < 1e-9 for loss in soak.losses[step]), (step, expected)
    first, most, last = soak.usages[0], max(soak.usages), soak.usages[-1]
    print(f"{len(soak.losses)} steps match. The witness held {first}, at most {most}, and at last {last}")


if __name__ == "__main__":
    main()
