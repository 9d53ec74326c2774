"""A job's control traffic at scale: many members without tensors, on a real coordinator.

A quarter of the members are trainer ranks, and the rest are groups of 8. They run the product's own membership, team
connections, agreement and tracking. Only the data is left out: a fetch ends at once.
See docs/benchmarks-features.md.
"""

import argparse
import contextlib
import json
import math
import multiprocessing
import resource
import statistics
import sys
import time
from collections import Counter as Counts

import anyio
import psutil

from resilience._agreement.messages import Order, Outcome, Phase, Status
from resilience._agreement.rank import Rank
from resilience._agreement.trainer import Counter, Published, Tally
from resilience._membership import JobService, transactions
from resilience._membership.member import Membership, new_id
from resilience._membership.records import TRAINER, Holding, MemberRecord
from resilience._membership.roster import Roster
from resilience._membership.store import embedded
from resilience._membership.team import Team
from rl_bridge._publisher.tracking import Tracking
from rl_bridge.blocking import Coordinator
from transport._link import wire
from transport._link.connection import LEASE, Connection
from transport._runtime.io_thread import IoThread

GROUP = 8
DIGEST = bytes(16)
PATIENCE = 90  # seconds for one step
GROWTH = 1.25  # of the messages for each member and version, from the smallest size to the largest
counts = Counts()


def count_traffic():
    """Every connection is dialled by a member, so both directions are counted at that end."""
    dial, apply, renewals = Connection.dial, Roster.apply, embedded.EmbeddedStore.renew

    def note(kind, size):
        counts[f"{kind} messages"] += 1
        counts[f"{kind} bytes"] += size

    async def counted_dial(address, service, *args):
        connection = await dial(address, service, *args)
        kind = {JobService.COORDINATOR: "store", JobService.TEAM: "team"}.get(service, "probe")
        post, feed = connection.post_frame, connection._frames.feed

        def counted_post(frame):
            note("idle" if frame == wire.HEARTBEAT else kind, len(frame))
            post(frame)

        def counted_feed(data):
            for body in feed(data):
                note(kind, len(wire.HEARTBEAT) + len(body))
                yield body

        connection.post_frame, connection._frames.feed = counted_post, counted_feed
        return connection

    def move(message):
        counts["store messages"] -= 1
        counts["store bytes"] -= (size := len(wire.frame(message)))
        note("renewal", size)

    async def counted_renew(self, lease):
        move(embedded._Renew(lease))
        alive = await renewals(self, lease)
        move(embedded._Reply(1))
        return alive

    def counted_apply(self, changes):
        counts["records"] += len(changes.records)  # one message may carry many, which would hide their growth
        apply(self, changes)

    Connection.dial, Roster.apply, embedded.EmbeddedStore.renew = counted_dial, counted_apply, counted_renew


class Simulated:
    def __init__(self, url, me, status, order):
        self.membership = Membership(url, b"", LEASE, me, None)
        self.membership.on_change, self.membership.duty = self.react, self.announce
        self.team = Team(self.membership, status, order, self.react)
        self.changed = self.membership.changed

    def react(self):
        if (view := self.membership.view) and not view.active:
            view = None
        if view != self.team.view:
            self.team.enter(view)
            self.enter(view)
        self.step()
        self.changed.notify()

    async def until(self, condition):
        await self.changed.until(lambda: condition() or self.membership.error)
        self.membership.check()


class Trainer(Simulated):
    def __init__(self, url, me):
        super().__init__(url, me, Published, Tally)
        self.tracking = Tracking(self.membership, None)
        self.counter, self.held = None, ()

    def enter(self, view):
        self.counter = Counter(view) if self.team.leading else None

    def step(self):
        if self.team.view:
            self.tracking.adopt(self.team.view)
            self.team.report(Published(self.held))
        if self.counter:
            self.team.announce(self.counter.decide(time.monotonic(), self.team.statuses))
        self.tracking.observe()

    def announce(self):
        head = self.counter and self.counter.head
        return head and transactions.announce(self.membership.roster, TRAINER, self.team.view, head)

    async def join(self, groups):
        await self.membership.join()
        await self.until(lambda: self.team.order and len(self.tracking.groups.live) == groups)

    async def version(self, number, groups):
        ticket = self.tracking.begin(number)
        self.held = (*self.held[-1:], (number, DIGEST))
        self.react()
        await self.tracking.wait(ticket, groups, None)
        if ticket.delivery.dropped:
            raise RuntimeError(f"dropped: {ticket.delivery.dropped}")


class Generator(Simulated):
    def __init__(self, url, me):
        super().__init__(url, me, Status, Order)
        self.rank = Rank(self.membership.me)
        self.membership.may_grow = lambda: self.rank.may_grow

    def enter(self, view):
        self.rank.enter(view)

    def step(self):
        membership, team, follower = self.membership, self.team, self.rank.follower
        while team.view:
            team.report(follower.status)
            now, writing = time.monotonic(), membership.writing_view
            if order := self.rank.lead(now, membership.roster, team.statuses, writing_view=writing):
                team.announce(order)
            if team.order is None or team.order is follower.order:
                break
            follower.hear(team.order)
            if team.order.phase is Phase.FETCH:
                follower.fetched(team.order.round, None)

    def announce(self):
        view, progress = self.rank.view, self.rank.progress
        return progress and transactions.announce(self.membership.roster, self.rank.me.team, view, progress)

    async def join(self, groups):
        await self.membership.join()
        await self.until(lambda: self.team.order)

    async def version(self, number, groups):
        follower = self.rank.follower
        follower.ask(number)
        self.react()
        offer = await self.changed.until(lambda: follower.answer() or self.membership.error)
        self.membership.check()
        follower.settle(offer, Outcome.APPLIED, holding=Holding(self.rank.me.id, offer.stamp, DIGEST))
        self.react()


def host(pipe, url, seats):
    """One process's share of the members. It answers each command with its counts and its members' faults."""
    count_traffic()
    engine, members, faults = IoThread.acquire(), [], {}
    for team, rank, size in seats:
        members.append(
            (Trainer if team == TRAINER else Generator)(url, MemberRecord(new_id(), team, rank, size))
        )

    async def one(member, command, args):
        try:
            with anyio.fail_after(PATIENCE):
                await getattr(member, command)(*args)
            member.membership.check()
        except Exception as error:
            faults.setdefault(member.membership.me.label, repr(error))

    async def everyone(command, *args):
        async with anyio.create_task_group() as group:
            for member in members if command != "count" else ():
                group.start_soon(one, member, command, args)
        for member in members:
            if member.membership.error or member.membership.me.settling:
                faults.setdefault(
                    member.membership.me.label, repr(member.membership.error or "lost its lease")
                )
        return counts.copy(), faults

    while True:
        pipe.send(engine.call_blocking(lambda command=pipe.recv(): everyone(*command)))  # noqa: B008


def coordinate(pipe):
    with Coordinator() as coordinator:
        pipe.send(coordinator.url)
        pipe.recv()


@contextlib.contextmanager
def processes():
    context, started = multiprocessing.get_context("fork"), []

    def start(function, *args):
        ours, theirs = context.Pipe()
        started.append(context.Process(target=function, args=(theirs, *args), daemon=True))
        started[-1].start()
        theirs.close()
        return ours, psutil.Process(started[-1].pid)

    try:
        yield start
    finally:
        for process in reversed(started):
            process.kill()
        for process in started:
            process.join()


def measure(size, versions, hosts, hold):
    trainers = size // 4
    groups = (size - trainers) // GROUP
    seats = [(TRAINER, rank, trainers) for rank in range(trainers)]
    seats += [(f"gen-{group}", rank, GROUP) for group in range(groups) for rank in range(GROUP)]
    with processes() as start:
        pipe, coordinator = start(coordinate)
        url = pipe.recv()
        pipes, workers = zip(*(start(host, url, seats[at::hosts]) for at in range(hosts)), strict=True)
        faults = {}

        def cpu(*watched):
            return sum(sum(process.cpu_times()[:2]) for process in watched)

        def run(*command):
            started, total = time.monotonic(), Counts()
            for pipe in pipes:
                pipe.send(command)
            for pipe in pipes:
                counted, found = pipe.recv()
                total.update(counted)
                faults.update(found)
            return time.monotonic() - started, total

        def quiet():
            """The counts, once the last step's messages have all arrived."""
            last = None
            while True:
                time.sleep(0.05 + size / 2000)
                total = run("count")[1]
                if faults or last == (last := (total["records"], total["team messages"])):
                    return total

        joining = run("join", groups)[0]
        joining_cpu = cpu(coordinator, *workers)
        first = math.nan if faults else run("version", 0, groups)[0]
        before = quiet()
        started, spent = time.monotonic(), cpu(coordinator)
        times = [run("version", number + 1, groups)[0] for number in range(versions) if not faults]
        after = quiet()
        elapsed, spent = time.monotonic() - started, cpu(coordinator) - spent
        time.sleep(hold)  # a lease that the load has cost would end now
        run("count")
    after.subtract(before)
    each = {name: value / versions for name, value in after.items()}
    return {
        "members": len(seats),
        "join s": joining,
        "join CPU s": joining_cpu,
        "first s": first,
        "version s": statistics.median(times or [math.nan]),
        "busy s": statistics.mean(times or [math.nan]),
        **{name: each.get(name, 0) for name in ("store messages", "team messages", "records")},
        "store KiB": each.get("store bytes", 0) / 1024,
        "team KiB": each.get("team bytes", 0) / 1024,
        "renewals/s": after["renewal messages"] / 2 / elapsed,
        "heartbeats/s": after["idle messages"] / elapsed,
        "coordinator CPU": spent / elapsed,
        "faults": faults,
    }


def misses(rows):
    for row in rows:
        for member, fault in list(row["faults"].items())[:3]:
            yield f"at {row['members']} members, {member}: {fault}"
    for names in ("store messages", "team messages"), ("records", "team messages"):
        small, large = (sum(row[name] for name in names) / row["members"] for row in (rows[0], rows[-1]))
        if large > GROWTH * small:
            yield f"{' and '.join(names)} for each member and version grow from {small:.1f} to {large:.1f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="*", type=int, default=[128, 256, 512, 1024], help="multiples of 32")
    parser.add_argument("--versions", type=int, default=5)
    parser.add_argument("--hosts", type=int, default=4, help="processes that share the members")
    parser.add_argument("--hold", type=float, default=LEASE, help="seconds to watch for drops at the end")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    if any(size < 32 or size % 32 for size in options.sizes) or min(options.versions, options.hosts) < 1:
        parser.error("sizes must be multiples of 32, and --versions and --hosts at least 1")
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    rows = []
    for size in sorted(options.sizes):
        rows.append(row := measure(size, options.versions, options.hosts, options.hold))
        shown = row | {"faults": len(row["faults"])}
        if options.json:
            print(json.dumps(row), flush=True)
            continue
        if len(rows) == 1:
            print("  ".join(shown))
        cells = (f"{v:>{len(name)},.{2 if 0 < v < 100 else 0}f}" for name, v in shown.items())
        print("  ".join(cells), flush=True)
    if missed := list(misses(rows)):
        sys.exit("\n".join(missed))


if __name__ == "__main__":
    main()
