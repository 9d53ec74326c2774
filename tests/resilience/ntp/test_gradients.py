"""Replicas of different degrees give the gradients of one process."""

import pytest

from tests.resilience.ntp.rig import BATCH, Run, assert_matches, start

WIDE = (("num_attention_heads", 12), ("num_key_value_heads", 4), ("head_dim", 4), ("pad_token_id", 50))


@pytest.mark.parametrize(
    "run",
    [
        Run((4, 3), 2, options={"bucket_bytes": 1500}),
        Run((8, 7), 2, changes=WIDE),
        Run((1, 4, 2), 2, "llama-biases", clip=0.05, options={"overlap": False}),
        Run((7, 2), 2, "qwen3", options={"bucket_bytes": 1 << 20}),  # more ranks than heads
        Run((4, 1), 2, "llama-narrow", options={"bucket_bytes": 1}),
        Run((2, 2), 2, "mistral"),
        Run((3,), 2, "qwen2", clip=0.05),
    ],
    ids=lambda run: f"{run.variant}-{run.degrees}",
)
def test_gradients_are_those_of_a_single_process(spawn, url, run):
    results = [child.recv(120) for child in start(spawn, url, run).values()]
    assert_matches(run, results)
    assert {result.attempts for result in results} == {run.steps}


def test_a_reduced_replica_takes_fewer_samples_and_the_batch_may_shrink(spawn, url):
    run = Run((3, 1), 2, options={"shrink_batch": True})
    results = [child.recv() for child in start(spawn, url, run).values()]
    whole, reduced = results[0].samples[0], results[-1].samples[0]
    assert (whole, reduced) == (slice(0, 4), slice(4, 5))
    assert reduced.stop < BATCH
    assert_matches(run, results, [reduced.stop] * run.steps)
