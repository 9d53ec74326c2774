"""Generators pass on what they receive, and carry on when the one before them fails."""

import pytest

from resilience import Box
from resilience._layout.layout import Entry, ShardLayout
from resilience._layout.planner import everything, plan
from resilience._membership.records import MemberRecord
from resilience._transfer.relay import Chain, Stop
from resilience._transfer.wanted import Wanted
from tests.procs import until
from tests.rl_bridge.actors import everyone, full

OPTIONS = {"backend": "tcp", "mib": 24, "lease": 60}
MODEL = sum(tensor.nbytes for tensor in full(0, 24).values())


def test_the_trainer_sends_one_copy_to_replicas_that_read_at_once(cluster):
    trainers = cluster.trainers(2, **OPTIONS)
    ranks = [rank for name in "abc" for rank in cluster.group(name, 2, **OPTIONS)]
    everyone(ranks, "stay_with_relays")
    for version in 1, 2:
        everyone(trainers, "publish", version)
        assert everyone(ranks, "sync") == [version] * 6
        assert all(everyone(ranks, "holds", version))
        assert sum(report.bytes_sent for report in everyone(trainers, "wait")) < 1.2 * MODEL


def test_a_relay_serves_pieces_before_it_has_them_all(cluster, tmp_path):
    (trainer,) = cluster.trainers(**OPTIONS)
    first, second = (cluster.group(name, **OPTIONS)[0] for name in "ab")
    trainer.each_chunk("slow", after=13, until_exists=tmp_path / "go")
    trainer.publish(1)
    first.start("sync")
    trainer.midway()
    second.each_chunk("slow", after=6)
    second.stay_with_relays()
    second.start("sync")
    second.midway()  # while the trainer is stuck half way
    (tmp_path / "go").touch()
    assert [first.result(), second.result()] == [1, 1]
    assert second.holds(1)
    assert first.statistics().bytes_sent > MODEL / 4


@pytest.mark.parametrize("fault", ["die", "freeze", "slow", "cut"])
def test_readers_carry_on_when_their_relay_fails(cluster, fault):
    (trainer,) = cluster.trainers(**OPTIONS)
    relay, *readers = (cluster.group(name, **OPTIONS)[0] for name in "abc")
    trainer.publish(1)
    relay.sync()
    relay.each_chunk(fault, after=10, seconds=20 * (fault == "slow"))
    assert everyone(readers, "sync") == [1, 1]  # long before the lease of 60 s
    relay.midway()
    assert all(everyone(readers, "holds", 1))
    assert [statistics.bytes_fetched for statistics in everyone(readers, "statistics")] == [MODEL] * 2


def test_a_relay_that_moves_on_gives_nobody_its_next_version(cluster, tmp_path):
    (trainer,) = cluster.trainers(**OPTIONS)
    relay, reader = (cluster.group(name, **OPTIONS)[0] for name in "ab")
    trainer.publish(1)
    relay.sync()
    reader.each_chunk("slow", after=2, until_exists=tmp_path / "go")
    reader.start("sync")
    reader.midway()
    trainer.publish(2)
    assert relay.sync() == 2
    (tmp_path / "go").touch()
    assert reader.holds(reader.result())


def test_a_generator_that_does_not_serve_is_not_asked(cluster):
    (trainer,) = cluster.trainers(**OPTIONS)
    private, other = cluster.group("a", serve=False, **OPTIONS)[0], cluster.group("b", **OPTIONS)[0]
    trainer.publish(1)
    assert [private.sync(), other.sync()] == [1, 1]
    until(lambda: trainer.statistics().bytes_sent == 2 * MODEL)
    assert private.statistics().bytes_sent == 0


def test_referrals_form_a_chain_across_hosts_and_stay_on_a_host_where_they_can():
    shape = (1 << 13, 1 << 10)
    held = ShardLayout([Entry("w", "int32", shape, (Box((0, 0), shape),))])

    def stop(name, host, rows=shape[0]):
        layout = ShardLayout([Entry("w", "int32", shape, (Box((0, 0), (rows, shape[1])),))])
        uses = plan(layout, everything(layout), {"t": held}, cast=True).reads["t"]
        alive[name] = MemberRecord(name, name, 0, 1, host=host)
        return Stop(alive[name], b"intake", Wanted([use.piece for use in uses], held), None)

    def join(*arguments, failed=-1, **options):
        referral = chain.join(
            stop(*arguments, **options), failed, MemberRecord("t", "", 0, 1, host="0"), alive
        )
        return referral and [leg.member for leg in referral.legs]

    chain, alive = Chain(), {}
    assert [join("a", "1"), join("b", "2"), join("c", "3"), join("d", "1")] == [None, ["a"], ["b"], ["a"]]
    assert join("half", "2", rows=shape[0] // 2) == ["b"]
    assert join("beside the trainer", "0") is None
    assert [join("c", "3", failed=0), join("b", "2", failed=0)] == [None, ["c"]]
