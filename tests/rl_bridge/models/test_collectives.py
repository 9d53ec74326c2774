import threading

import psutil
import pytest
import torch
from torch.distributed import FileStore, HashStore

from rl_bridge import models
from tests.procs import until


def idle_rank(parent, path, rank, world_size):
    group = models.Collectives(FileStore(path, world_size), rank, world_size)
    parent.send(group.all_reduce(torch.ones(1)).item())
    parent.recv()


@pytest.fixture
def trio_of_ranks(spawn, tmp_path):
    path = str(tmp_path / "store")
    others = [spawn(idle_rank, path, rank, 3) for rank in (1, 2)]
    with models.Collectives(FileStore(path, 3), 0, 3) as group:
        assert [group.all_reduce(torch.ones(1)).item(), *(other.recv() for other in others)] == [3, 3, 3]
        yield group, others


def test_abort_frees_a_rank_that_waits_for_a_frozen_one(trio_of_ranks):
    group, others = trio_of_ranks
    others[0].freeze()
    threading.Timer(0.1, group.abort).start()
    for _ in range(2):
        with pytest.raises(models.CollectiveError, match=r"rank 0 of 3 .* aborted"):
            group.all_reduce(torch.ones(1))


def test_dead_ranks_are_an_error(trio_of_ranks):
    group, others = trio_of_ranks
    for other in others:
        other.kill()
    with pytest.raises(models.CollectiveError, match="a collective failed"):
        group.all_reduce(torch.ones(1))


def test_a_group_that_never_forms_is_aborted_or_names_the_missing_rank():
    group = models.Collectives(HashStore(), 0, 2)
    threading.Timer(0.05, group.abort).start()
    with pytest.raises(models.CollectiveError, match="aborted"):
        group.all_reduce(torch.ones(1))
    with pytest.raises(models.CollectiveError, match=r"ranks \[0, 2\] did not join"):
        models.Collectives(HashStore(), 1, 3, timeout=0.05).all_reduce(torch.ones(1))


def form_many_groups(parent):
    process = psutil.Process()

    def form():
        store = HashStore()
        with models.Collectives(store, 0, 2) as first, models.Collectives(store, 1, 2) as second:
            thread = threading.Thread(target=second.all_reduce, args=(torch.ones(1),))
            thread.start()
            assert first.all_reduce(torch.ones(1)).item() == 2
            thread.join()
            assert {c.laddr.ip for c in process.net_connections("tcp")} == {"127.0.0.1"}
        return first, second

    before = process.num_fds(), process.num_threads()
    kept = [form() for _ in range(5)]
    until(lambda: (process.num_fds(), process.num_threads()) == before, timeout=10)
    return len(kept)


def test_groups_stay_on_loopback_and_abort_frees_their_sockets_and_threads(spawn):
    assert spawn(form_many_groups).recv() == 5
