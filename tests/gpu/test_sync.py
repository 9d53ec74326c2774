"""Publishers and subscribers over the GPU backends."""

import pytest
import torch

from rl_bridge import Shard, blocking

from . import rigs

everywhere = pytest.mark.parametrize("case", rigs.cases("nccl", "cuda_ipc"))
ROWS, COLUMNS = 600, 1000
VERSIONS = [(1, 0), (2, 1), (3, 0)]  # A, B, A


@pytest.fixture
def url():
    with blocking.Coordinator("127.0.0.1:0") as coordinator:
        yield coordinator.url


def _model(seed):
    generator = torch.Generator().manual_seed(seed)
    return {name: torch.rand(ROWS, COLUMNS, generator=generator) for name in ("cast", "plain")}


def _late(case, work):
    """Queue work on the caller's stream, behind something slow."""
    if case.device == "cuda":
        torch.cuda._sleep(200_000_000)
        work()
    else:
        from .standins import cuda

        cuda.callers_stream.queued.append(work)


def _train(parent, case, url, rank, size, place):
    rows = slice(rank * ROWS // size, (rank + 1) * ROWS // size)
    local = {name: torch.zeros(ROWS // size, COLUMNS, device=case.device) for name in _model(0)}
    weights = {name: Shard(tensor, (ROWS, COLUMNS), (rows.start, 0)) for name, tensor in local.items()}
    options = {"rank": rank, "world_size": size, "backend": case.backend, "snapshot_device": place}
    with blocking.Publisher(url, **options) as publisher:
        while order := parent.recv():
            version, seed = order
            new = [tensor[rows].to(case.device) for tensor in _model(seed).values()]
            _late(
                case, lambda new=new: torch._foreach_copy_(list(local.values()), new)
            )  # the optimiser's step
            update = publisher.publish(weights, version)
            for tensor in local.values():
                tensor.fill_(-1)
            report = update.wait(timeout=60)
            parent.send((report.delivered, list(report.dropped)))


def _generate(parent, case, url, group, rank, size, place):
    columns = slice(rank * COLUMNS // size, (rank + 1) * COLUMNS // size)
    local = {
        "cast": torch.zeros(ROWS, COLUMNS // size, dtype=torch.bfloat16, device=case.device),
        "plain": torch.zeros(COLUMNS // size, ROWS, device=case.device).T,
    }
    weights = {name: Shard(tensor, (ROWS, COLUMNS), (0, columns.start)) for name, tensor in local.items()}
    options = {"rank": rank, "world_size": size, "backend": case.backend, "staging_device": place}
    with blocking.Subscriber(url, weights, group=group, **options) as subscriber:
        parent.send("joined")
        while order := parent.recv():
            version, seed = order
            staged = subscriber.fetch(min_version=version, timeout=60)
            _late(case, lambda: torch._foreach_zero_(list(local.values())))  # must not land after the apply
            assert staged.apply() == version
            # Nothing waits here: the last copy must have landed by the time that `apply` returns.
            got = {name: tensor.cpu().clone() for name, tensor in local.items()}
            for name, tensor in _model(seed).items():
                assert torch.equal(got[name], tensor[:, columns].to(got[name].dtype)), name
            assert _drained(case)
            parent.send("exact")


def _drained(case):
    if case.device == "cuda":
        return True
    from .standins import cuda

    return not cuda.callers_stream.queued


def _sync(trainers, generators, order):
    for member in trainers + generators:
        member.send(order)
    assert [generator.recv() for generator in generators] == ["exact"] * len(generators)
    return [trainer.recv() for trainer in trainers]


def _finish(members):
    for member in members:
        member.send(None)
    for member in members:
        member.recv()
        assert member.join() == 0


def _reshard(spawn, case, url, place):
    generators = [rigs.start(spawn, case, _generate, url, "g", rank, 2, place) for rank in range(2)]
    trainers = [rigs.start(spawn, case, _train, url, rank, 2, place) for rank in range(2)]
    assert [generator.recv() for generator in generators] == ["joined"] * 2
    for order in VERSIONS:
        assert _sync(trainers, generators, order) == [(["g"], [])] * 2
    _finish(trainers + generators)


@everywhere
def test_resharded_weights_are_exact_although_the_callers_streams_run_late(spawn, case, url):
    _reshard(spawn, case, url, None)


@pytest.mark.parametrize("case", [case for case in rigs.cases("nccl", "cuda_ipc") if case.marks])
def test_snapshots_and_staging_may_be_in_pinned_host_memory(spawn, case, url):
    _reshard(spawn, case, url, "cpu")


@everywhere
def test_a_generator_that_has_gone_back_to_decoding_does_not_hold_up_the_next(spawn, case, url):
    generators = [rigs.start(spawn, case, _generate, url, group, 0, 1, None) for group in "abc"]
    trainer = rigs.start(spawn, case, _train, url, 0, 1, None)
    assert [generator.recv() for generator in generators] == ["joined"] * 3
    for order in VERSIONS[:2]:
        trainer.send(order)
        assert [generator.ask(order, timeout=30) for generator in generators] == ["exact"] * 3
        assert trainer.recv() == (["a", "b", "c"], [])


@everywhere
def test_a_killed_generator_and_a_killed_trainer_cost_only_their_own_links(spawn, case, url):
    survivor, victim = (rigs.start(spawn, case, _generate, url, group, 0, 1, None) for group in "ab")
    trainer = rigs.start(spawn, case, _train, url, 0, 1, None)
    assert [survivor.recv(), victim.recv()] == ["joined"] * 2
    assert _sync([trainer], [survivor, victim], (1, 0)) == [(["a", "b"], [])]
    victim.kill()
    assert _sync([trainer], [survivor], (2, 1))[0][0] == ["a"]
    trainer.kill()
    trainer = rigs.start(spawn, case, _train, url, 0, 1, None)
    assert _sync([trainer], [survivor], (3, 0))[0][0] == ["a"]
    _finish([trainer, survivor])


def _count_calls(parent, case, url, trains, tensors):
    """What this process asks of the GPU for each version, of which a few elements change."""
    from .standins import cuda, nccl

    generator, rounds = torch.Generator().manual_seed(0), []
    full = torch.rand(tensors, 4096 // tensors, 512, generator=generator)
    local = full if trains else torch.zeros_like(full[..., :256])
    weights = {str(name): Shard(tensor, full.shape[1:], (0, 0)) for name, tensor in enumerate(local)}
    if trains:
        member = blocking.Publisher(url, backend=case.backend, delta=case.backend == "nccl")
    else:
        member = blocking.Subscriber(url, weights, group="g", backend=case.backend)
    with member:
        for version in range(6):
            full.view(-1)[version::1001] += 1
            if trains:
                member.wait_for(timeout=60)
                member.publish(weights, version).wait(timeout=60)
            else:
                member.sync(min_version=version, timeout=60)
                assert torch.equal(local, full[..., :256])
            rounds.append((cuda.calls[:], sum(cuda.to_host), len(nccl.log)))
    return rounds[-3], rounds[-1]


@pytest.mark.parametrize("backend", ["cuda_ipc", "nccl"])
def test_a_steady_sync_takes_a_few_launches_and_never_waits_for_the_whole_gpu(spawn, url, backend):
    """Over nccl it travels as deltas, whose checksums must not bring the weights to the host."""
    from .standins import cuda

    ends = [rigs.start(spawn, rigs.standin(backend), _count_calls, url, trains, 256) for trains in (1, 0)]
    for end in ends:
        (calls_before, bytes_before, nccl_before), (calls, nbytes, nccl) = end.recv()
        steady = calls[len(calls_before) :]  # two versions
        assert not cuda.WAITS_FOR_THE_WHOLE_GPU & set(steady)
        assert len(steady) <= 40, steady
        assert nbytes - bytes_before < 1 << 18
        assert nccl - nccl_before <= 4
