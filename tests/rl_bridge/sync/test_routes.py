"""A sync does no Python for each piece, and blames neither side for the other's limits."""

import contextlib
import resource
import sys
import threading
import time
from types import SimpleNamespace

import psutil
import pytest
import torch

from resilience._transfer.delta_policy import DeltaChoice
from rl_bridge import Shard
from rl_bridge._tools.bench.memory import footprint, release_free_memory
from rl_bridge.blocking import Publisher, Subscriber
from tests.procs import times_out_saying
from tests.rl_bridge.actors import MIB, blank, full, holds
from transport import PeerLost
from transport._runtime import inject


def _count_calls(parent, url, options, staging):
    """In one steady sync of 1 MiB from rows to columns, on all threads, for 64 tensors and for 1,024."""
    calls, counts = [0], []

    def count(frame, event, argument):
        calls[0] += event.endswith("call")

    threading.setprofile(count)
    for tensors in 64, 1024:
        bits = torch.zeros(tensors, (1 << 15) // tensors, 16, dtype=torch.int16)
        got = [torch.ones_like(tensor[:, 8:]) for tensor in bits]
        source = {str(index): tensor for index, tensor in enumerate(bits)}
        target = {str(index): Shard(tensor, bits.shape[1:], (0, 8)) for index, tensor in enumerate(got)}
        with Subscriber(url, target, staging=staging) as subscriber, Publisher(url, **options) as publisher:
            rounds = []
            for version in range(5):
                bits.view(-1)[9::400] = version
                calls[0] = 0
                sys.setprofile(count)
                update = publisher.publish(source, version=version)
                subscriber.sync(version, timeout=30)
                update.wait(30)
                sys.setprofile(None)
                rounds.append(calls[0])
                assert torch.equal(torch.stack(got), bits[..., 8:])
        counts.append(min(rounds))
    return counts


@pytest.mark.parametrize(
    ("options", "staging"),
    [
        ({"backend": "shm"}, True),
        ({"backend": "tcp", "delta": True}, True),
        ({"backend": "tcp", "snapshot": False}, False),
    ],
    ids=["mapped", "deltas", "low memory"],
)
def test_a_steady_sync_makes_no_call_for_each_tensor(spawn, url, options, staging):
    few, many = spawn(_count_calls, url, options, staging).recv()
    assert many - few < 1024 - 64


def test_a_dict_that_has_changed_since_the_last_sync_is_looked_at_again(url):
    source, target = {"a": torch.rand(4, 4), "b": torch.rand(4, 4)}, {n: torch.zeros(4, 4) for n in "ab"}
    changes = [
        lambda: None,
        lambda: source.update(a=source["b"], b=source["a"]),
        lambda: source["a"].t_(),
        lambda: source.update(b=source["a"]),
        lambda: source.update(b=torch.rand(4, 4).double()),
        lambda: target.update(a=torch.zeros(4, 4)),
        lambda: target["b"].t_(),
        lambda: target["b"].set_(torch.zeros(4, 4)),
    ]
    with Subscriber(url, target) as subscriber, Publisher(url) as publisher:
        for version, change in enumerate(once for one in changes for once in (one, changes[0])):
            change()
            source["a"].add_(1)
            publisher.publish(source, version=version)
            subscriber.sync(version, timeout=20)
            assert all(torch.equal(target[name], source[name].float()) for name in "ab")


def test_a_caller_that_holds_the_gil_gets_exact_weights_in_a_few_long_calls(url):
    source, target, patched = full(1, 72), blank(mib=72), []
    with Subscriber(url, target) as subscriber, Publisher(url, backend="tcp", delta=True) as publisher:
        for version, step in enumerate([1, 1, *[997] * 30]):
            if max(patched, default=0) > 16 * MIB:
                break  # on a crowded machine, this thread may not get to run whenever it could
            source["rows"].view(-1)[::step] += 1
            publisher.publish(source, version=version)
            fetch = threading.Thread(target=lambda: subscriber.sync(timeout=60))
            with inject("delta.received", lambda data: patched.append(len(data))):
                fetch.start()
                while version and fetch.is_alive():
                    pass
                fetch.join()
            assert torch.equal(target["rows"].tensor, source["rows"])
    assert max(patched) > 16 * MIB


def test_live_weights_that_are_swapped_out_during_a_copy_and_back_are_not_sent(url):
    source, target = full(1), blank()
    swap = source["rows"].data.neg_
    with Subscriber(url, target) as subscriber, Publisher(url, snapshot=False) as publisher:
        publisher.publish(source, version=1)
        with inject("live.copying", swap), inject("live.copied", swap):
            times_out_saying("changed", subscriber.sync)
        assert (target["rows"].tensor == -1).all()
        publisher.publish(source, version=2)
        assert (subscriber.sync(timeout=20), holds(target, 1)) == (2, True)


def test_a_delta_of_very_many_tensors_leaves_the_heartbeats_alone(url):
    source, target = torch.zeros(40_000, 64), torch.ones(40_000, 64)
    ours, theirs = ({str(i): row for i, row in enumerate(rows)} for rows in (source, target))
    options = {"backend": "tcp", "lease": 5}
    with (
        Subscriber(url, theirs, group="g", **options) as subscriber,
        Publisher(url, delta=True, **options) as publisher,
    ):
        for version in 1, 2:
            source[:, 3] = version
            update = publisher.publish(ours, version=version)
            assert (subscriber.sync(timeout=60), torch.equal(source, target)) == (version, True)
        assert (update.wait(20).delivered, update.wait().bytes_sent < source.nbytes / 20) == (["g"], True)


def _sync_without_room(parent, url):
    weights = blank(mib=160)
    with Subscriber(url, weights, backend="tcp") as subscriber:
        limits = resource.getrlimit(resource.RLIMIT_AS)
        with inject("staging.allocating", lambda: resource.setrlimit(resource.RLIMIT_AS, room())):

            def room():
                return psutil.Process().memory_info().vms + 100 * MIB, limits[1]

            with pytest.raises(MemoryError, match=r"staging needs 160 MiB on cpu.*staging=False"):
                subscriber.sync(timeout=20)
        resource.setrlimit(resource.RLIMIT_AS, limits)
        assert (weights["rows"].tensor == -1).all()
        parent.send("refused")
        return subscriber.sync(2, timeout=30), holds(weights, 1, mib=160)


def test_staging_that_does_not_fit_is_a_local_error_at_once(spawn, url):
    with Publisher(url) as publisher:
        publisher.publish(source := full(1, 160), version=1)
        generator = spawn(_sync_without_room, url)
        assert generator.recv() == "refused"
        publisher.publish(source, version=2)
        assert generator.recv() == (2, True)


def test_a_snapshot_that_does_not_fit_is_an_error_and_not_a_kill(url, monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=4 * MIB))
    with Publisher(url) as publisher:
        with pytest.raises(MemoryError, match=r"a snapshot needs 8 MiB on cpu.*snapshot=False"):
            publisher.publish(full(1, 8), version=1)
        assert publisher.publish(full(1), version=1).version == 1


def test_a_trainer_that_pauses_in_a_read_does_not_make_its_reader_slow(cluster):
    options = {"backend": "tcp", "mib": 8}
    (trainer,) = cluster.trainers(min_rate=64 * MIB, lease=3, **options)
    (generator,) = cluster.group("g", **options)
    for version in 1, 2, 3:  # each pause is within the lease, and together they are beyond it
        trainer.each_chunk("freeze", after=2)
        trainer.publish(version)
        generator.start("sync")
        trainer.midway()
        trainer.child.wait_until_frozen()
        time.sleep(1.1)
        trainer.thaw()
        assert (generator.result(), trainer.wait().delivered) == (version, ["g"])


@pytest.mark.parametrize("staging", [True, False])
def test_memory_that_a_failed_read_may_still_write_is_never_used_again(url, staging):
    abandoned, target = [], blank()

    def one_sided(payload):
        if len(abandoned) < version - 1:
            payload.buffer.abandoned = True
            abandoned.append(payload.buffer)
            raise PeerLost("a read that cannot be cancelled")

    with (
        inject("tcp.receiving", one_sided),
        inject("copies.starting", lambda: [buffer.tensor.fill_(7) for buffer in abandoned]),
        Subscriber(url, target, staging=staging) as subscriber,
        Publisher(url, backend="tcp", delta=False) as publisher,
    ):
        for version in 1, 2, 3:
            publisher.publish(full(version), version=version)
            with contextlib.suppress(PeerLost):  # without staging, the caller has to try again
                subscriber.sync(version, timeout=20)
            assert (subscriber.sync(version, timeout=20), holds(target, version)) == (version, True)
    assert len(abandoned) == 2


def test_auto_stays_dense_where_deltas_take_longer(url):
    source, target, sent = full(1, 1), blank(mib=1), []
    with Subscriber(url, target) as subscriber, Publisher(url, backend="tcp") as publisher:
        for version in range(8):
            source["rows"][version] += 1
            update = publisher.publish(source, version=version)
            with inject("delta.received", lambda _: time.sleep(0.5)):
                subscriber.sync(timeout=20)
            sent.append(update.wait(20).bytes_sent)
    assert (sent[1] < MIB / 50, set(sent[4:])) == (True, {sent[0]})


@pytest.mark.parametrize(("before", "after"), [(0.05, 3.0), (3.0, 0.05), (0.9, 1.2)])
def test_auto_follows_a_change_in_which_way_is_faster_at_little_cost(before, after):
    choice, spent = DeltaChoice(), 1.0
    choice.timed(1.0, deltas=False, saved=False)
    for delta in [before] * 2000 + [after] * 2000:
        spent += (seconds := delta if choice.deltas else 1.0)
        choice.timed(seconds, deltas=choice.deltas, saved=choice.deltas)
    assert spent < 1.1 * 2000 * (min(before, 1) + min(after, 1))


def test_a_slow_first_read_does_not_keep_auto_on_deltas_that_save_nothing():
    choice, ways = DeltaChoice(), []
    for _ in range(2):
        choice.timed(3.0, deltas=False, saved=False)
    for _ in range(100):
        ways.append(choice.deltas)
        choice.timed(1.2 if choice.deltas else 1.0, deltas=choice.deltas, saved=False)
    assert 0 < sum(ways) <= 12


def test_two_slow_deltas_do_not_undo_a_clear_choice():
    choice = DeltaChoice()
    choice.timed(1.0, deltas=False, saved=False)
    for seconds in 0.1, 0.1, 0.3, 0.3, 0.1:
        choice.timed(seconds, deltas=True, saved=True)
        assert choice.deltas


def _memory_kept_after_busy_syncs(parent, url):
    bits, got = torch.zeros(8192, 8192, dtype=torch.int16), torch.ones(8192, 4096, dtype=torch.int16)
    with (
        Subscriber(url, {"w": Shard(got, bits.shape, (0, 4096))}, backend="tcp", lease=60) as subscriber,
        Publisher(url, backend="tcp", delta=True, lease=60) as publisher,
    ):

        def sync(version, every):
            bits.view(-1)[::every] = version
            update = publisher.publish({"w": bits}, version)
            subscriber.sync(version, timeout=60)
            update.wait(60)
            assert torch.equal(got, bits[:, 4096:])
            release_free_memory()
            return footprint().private

        sys.setswitchinterval(60)  # no wait for the GIL is that long, so nobody seems busy
        before = sync(1, 1)
        sys.setswitchinterval(1e-4)  # and every one is longer than this
        return [sync(2, 1) - before, sync(3, 4001) - before]


def test_a_busy_caller_gets_exact_weights_and_its_large_buffers_are_not_kept(url, spawn):
    assert max(spawn(_memory_kept_after_busy_syncs, url).recv()) < 20 * MIB
