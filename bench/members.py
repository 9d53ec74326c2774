"""A job's control traffic at scale: many members without tensors, on a real coordinator.

A quarter of the members are trainer ranks, and the rest are groups of 8. They run the product's own membership, team
connections, agreement and tracking. Only the data is left out: a fetch ends at once.
See docs/benchmarks-features.md.
"""

import functools
import resource
import statistics
import time
from collections import Counter as Counts

import anyio
import psutil
from rich.table import Column, Table

from bench import harness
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
from rl_bridge._tools.bench.harness import Bench
from rl_bridge._tools.bench.report import Row
from rl_bridge._tools.procs import Supervisor, ask, gather
from rl_bridge.blocking import Coordinator
from transport._link import wire
from transport._link.connection import LEASE, Connection
from transport._runtime import IoThread, together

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


class Host:
    """One process's share of the members."""

    def __init__(self, parent, url, seats):
        count_traffic()
        self.io = IoThread.acquire()
        self.members = [
            (Trainer if team == TRAINER else Generator)(url, MemberRecord(new_id(), team, rank, size))
            for team, rank, size in seats
        ]

    def run(self, command, *args):
        """Every member takes this step at once."""

        async def one(member):
            try:
                with anyio.fail_after(PATIENCE):
                    await getattr(member, command)(*args)
            except Exception as error:
                raise RuntimeError(f"{member.membership.me.label}: {error!r}") from error

        self.io.call_blocking(lambda: together(functools.partial(one, member) for member in self.members))

    def count(self):
        """The traffic so far, if no member has been dropped."""

        async def look():
            for membership in (member.membership for member in self.members):
                if membership.error or membership.me.settling:
                    raise RuntimeError(f"{membership.me.label}: {membership.error or 'lost its lease'}")
            return dict(counts)

        return self.io.call_blocking(look)


def coordinate(parent):
    with Coordinator() as coordinator:
        parent.send(coordinator.url)
        parent.recv()


def measure(supervisor, size, options):
    trainers = size // 4
    groups = (size - trainers) // GROUP
    seats = [(TRAINER, rank, trainers) for rank in range(trainers)]
    seats += [(f"gen-{group}", rank, GROUP) for group in range(groups) for rank in range(GROUP)]

    def cpu(*children):
        return sum(sum(psutil.Process(child.pid).cpu_times()[:2]) for child in children)

    def timed(*command):
        started = time.monotonic()
        ask(hosts, Host.run, *command)
        return time.monotonic() - started

    def quiet():
        """The counts, once the last step's messages have all arrived."""
        last = None
        while True:
            time.sleep(0.05 + size / 2000)
            total = sum(map(Counts, ask(hosts, Host.count)), Counts())
            if last == (last := (total["records"], total["team messages"])):
                return total

    try:
        coordinator = supervisor.start("the coordinator", coordinate)
        url, step = coordinator.recv(), options.hosts
        gather(hosts := [supervisor.start(f"host {at}", Host, url, seats[at::step]) for at in range(step)])
        joining, joining_cpu = timed("join", groups), cpu(coordinator, *hosts)
        first, before = timed("version", 0, groups), quiet()
        started, spent = time.monotonic(), cpu(coordinator)
        times = [timed("version", number + 1, groups) for number in range(options.versions)]
        traffic = quiet() - before
        elapsed, spent = time.monotonic() - started, cpu(coordinator) - spent
        time.sleep(options.hold)  # a lease that the load has cost would end now
        ask(hosts, Host.count)
    finally:
        supervisor.kill_all()
    return {
        "join s": joining,
        "join CPU s": joining_cpu,
        "first s": first,
        "version s": statistics.median(times),
        "busy s": statistics.mean(times),
        **{name: traffic[name] / len(times) for name in ("store messages", "team messages", "records")},
        "store KiB": traffic["store bytes"] / len(times) / 1024,
        "team KiB": traffic["team bytes"] / len(times) / 1024,
        "renewals/s": traffic["renewal messages"] / 2 / elapsed,
        "heartbeats/s": traffic["idle messages"] / elapsed,
        "coordinator CPU": spent / elapsed,
    }


def growth(options, bench):
    """A member that is dropped fails the whole row."""
    for size in (sizes := sorted(options.sizes)):
        bench.runs[size] = measure(bench.supervisor, size, options)
    for names in ("store messages", "team messages"), ("records", "team messages"):
        small, large = (
            sum(bench.runs[size][name] for name in names) / size for size in (sizes[0], sizes[-1])
        )
        title = f"{' and '.join(names)} for each member and version, at {sizes[-1]:,} against {sizes[0]:,}"
        yield Row(title, large / small, "times", f"{large:.1f} against {small:.1f}", "at most", GROWTH)


def table(runs):
    made = Table(
        "Members", *(Column(f"{size:,}", justify="right") for size in runs), box=None, pad_edge=False
    )
    for name in next(iter(runs.values()), ()):
        made.add_row(name, *(f"{run[name]:,.{2 if run[name] < 100 else 0}f}" for run in runs.values()))
    return made


def main():
    parser = harness.parser("bench members", __doc__, ["growth"])
    parser.add_argument("sizes", nargs="*", type=int, default=[128, 256, 512, 1024], help="multiples of 32")
    parser.add_argument("--versions", type=int, default=5)
    parser.add_argument("--hosts", type=int, default=4, help="processes that share the members")
    parser.add_argument("--hold", type=float, default=LEASE, help="seconds to watch for drops at the end")
    options = parser.parse_args()
    if any(size < 32 or size % 32 for size in options.sizes) or min(options.versions, options.hosts) < 1:
        parser.error("sizes must be multiples of 32, and --versions and --hosts at least 1")
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with Supervisor([__name__]) as supervisor:
        bench = Bench(supervisor)
        rows = harness.measured({"growth": functools.partial(growth, options)}, options.only, bench)
    heading = f"Members in {options.hosts} processes; messages, records and KiB are for one version"
    harness.conclude(heading, rows, bench.runs, table(bench.runs), as_json=options.json)


if __name__ == "__main__":
    from bench import members  # child processes import their functions by name

    members.main()
