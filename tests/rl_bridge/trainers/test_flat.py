"""DeepSpeed and FSDP1 on three ranks, with shapes that do not divide."""

import math

import torch
from hypothesis import given
from hypothesis import strategies as st

from rl_bridge._weights.flat import flat_boxes
from tests.ranks import gloo_ranks


@given(st.lists(st.integers(1, 5), max_size=4), st.data())
def test_a_flat_range_is_a_few_boxes_in_order(shape, data):
    size = math.prod(shape)
    start, stop = sorted(data.draw(st.integers(0, size)) for _ in "ab")
    full, boxes = torch.arange(size).view(shape), flat_boxes(tuple(shape), start, stop)
    parts = [full[tuple(slice(o, o + n) for o, n in zip(b.offset, b.shape, strict=True))] for b in boxes]
    assert [number for part in parts for number in part.flatten().tolist()] == list(range(start, stop))
    assert len(boxes) <= max(2 * len(shape) - 1, 1)


def test_deepspeed_and_fsdp1(tmp_path):
    """One test, so that one worker imports DeepSpeed and starts the ranks."""
    env = {"DS_ACCELERATOR": "cpu", "TORCHDYNAMO_DISABLE": "1"}  # or each rank loads the compiler for Muon
    with gloo_ranks("tests.rl_bridge.trainers.flat_ranks", 3, tmp_path / "store", **env) as run:
        for trainer in "zero-1", "zero-2", "zero-3", "fsdp1", "fsdp1-orig", "fsdp1-mixed":
            assert run("synced", trainer, "llama") == [21] * 3
        # With LoRA. PEFT's forward pass fails on packed experts under FSDP1.
        for trainer, variant in ("zero-3", "qwen3_moe"), ("fsdp2", "qwen3_moe"), ("fsdp1-orig", "llama"):
            run("synced", trainer, variant, True)
        for trainer in "zero-3", "fsdp1-orig":
            run("synced", trainer, "llama", False, True)
            run("as_a_reference_model", trainer)
        for trainer in "fsdp1", "fsdp2":
            run("vision_language", trainer)
        assert sum(run("replaced_data")) == 40
        run("refusals")
