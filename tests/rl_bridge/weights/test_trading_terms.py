"""What trainer ranks trade for FP8 and LoRA, while ranks come and go. Ranks 0 and 1 share a block."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import anyio
import pytest
import torch

from rl_bridge import fp8_destinations
from rl_bridge.blocking import Publisher, Subscriber
from tests.procs import until
from tests.rl_bridge.weights.test_fp8 import rows, together
from transport import PeerLost
from transport._runtime import inject

FULL = torch.arange(256 * 8.0).view(256, 8)
SHARES = [rows(FULL, 0, 64), rows(FULL, 64, 128), rows(FULL, 128, 256)]


class Trainer:
    def __init__(self, url, stack):
        self.url, self._exits = url, [stack.enter_context(contextlib.ExitStack()) for _ in SHARES]
        self.ranks = [self._enter(rank) for rank in range(len(SHARES))]

    def _enter(self, rank):
        publisher = Publisher(self.url, rank=rank, world_size=len(SHARES), fp8=True, linger=0, lease=30)
        return self._exits[rank].enter_context(publisher)

    def terms(self):
        return {publisher._inner._front.core.exchange.board.term for publisher in self.ranks}

    def restart(self, rank):
        """Returns whether the term is still the same."""
        before = self.terms()
        self._exits[rank].close()
        until(lambda: self.ranks[rank - 1]._inner._front.core.exchange.board.term is None)
        self.ranks[rank] = self._enter(rank)
        until(lambda: len(terms := self.terms()) == 1 and None not in terms)
        return self.terms() == before

    def attempt(self, rank, version):
        """A call that posts this rank's maxima, and then gives up waiting for the other's."""

        def posted():
            with pytest.raises(TimeoutError) as late:
                self.ranks[rank].publish(SHARES[rank], version, timeout=0.1)
            return "have not reached it" in str(late.value)

        until(posted)

    def assert_delivered(self, version):
        target = fp8_destinations({"w": FULL})
        with Subscriber(self.url, target, lease=30, linger=0) as subscriber:
            until(lambda: subscriber.sync(timeout=30) == version)
        scales = 448 / FULL.view(2, -1).amax(1, keepdim=True)
        values = (FULL.view(2, -1) * scales).to(torch.float8_e4m3fn).view_as(FULL)
        assert torch.equal(target["w"].tensor.float(), values.float())
        assert torch.equal(target["w_scale_inv"].tensor, 1 / scales)


@pytest.fixture
def trainer(url):
    with contextlib.ExitStack() as stack:
        yield Trainer(url, stack)


@pytest.fixture
def resumed(trainer):
    """A run without a version yet. Its term goes on when one of the older ranks is replaced."""

    def resume(newcomer):
        together(trainer.ranks, SHARES, 1)
        trainer.assert_delivered(1)
        assert not trainer.restart(newcomer)
        return trainer

    return resume


@pytest.mark.parametrize("point", ["copies.starting", "exchange.closing", "transform.computing"])
def test_a_call_from_an_earlier_run_fails_and_leaves_nothing_in_the_next(resumed, point):
    trainer, reached, released = resumed(2), threading.Event(), threading.Event()

    def wait():
        if not reached.is_set():
            reached.set()
            assert released.wait(60)

    async def wait_shielded():
        with anyio.CancelScope(shield=True):
            await anyio.to_thread.run_sync(wait)

    with inject(point, wait_shielded if point == "exchange.closing" else wait), ThreadPoolExecutor() as pool:
        call = pool.submit(trainer.ranks[0].publish, SHARES[0], 9, timeout=20)
        try:
            assert reached.wait(30)
            assert not trainer.restart(2)
        finally:
            released.set()
        with pytest.raises(PeerLost, match="the trainer has changed"):
            call.result()
    together(trainer.ranks, SHARES, 2)
    trainer.assert_delivered(2)


def test_a_failed_attempt_at_version_0_is_given_up_like_any_other(trainer):
    trainer.attempt(1, 0)
    trainer.attempt(1, 1)
    with pytest.raises(PeerLost, match="rank 1 has gone past version 0"):
        trainer.ranks[0].publish(SHARES[0], 0, timeout=20)


def test_posts_outlast_a_pause_in_the_term(resumed):
    trainer = resumed(1)
    trainer.attempt(1, 2)
    assert trainer.restart(2)
    for rank in range(3):  # one by one, so rank 0 has only what rank 1 posted before the pause
        trainer.ranks[rank].publish(SHARES[rank], 2, timeout=20)
    trainer.assert_delivered(2)


def test_a_rank_that_is_replaced_within_a_term_is_no_longer_asked(resumed):
    trainer = resumed(2)
    together(trainer.ranks[:2], SHARES[:2], 2)
    assert trainer.restart(1)
    together(trainer.ranks, SHARES, 3)
    trainer.assert_delivered(3)


def test_a_block_is_never_scaled_by_a_rank_and_by_its_replacement(resumed):
    trainer = resumed(2)
    together(trainer.ranks[:2], [SHARES[0], rows(FULL * 3, 64, 128)], 2)
    assert trainer.restart(1)
    with pytest.raises(PeerLost, match="rank 0 has computed version 2 with a rank that is gone"):
        trainer.ranks[1].publish(SHARES[1], 2, timeout=20)
