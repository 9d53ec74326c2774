"""An engine's own fused and padded tensors, against the same ones built from the full tensors."""

import pytest
import torch

from resilience import LayoutError, split
from rl_bridge import models
from tests.rl_bridge.sync.test_exact import job

from . import tiny

QKV = [f"model.layers.0.self_attn.{letter}_proj" for letter in "qkv"]


@pytest.mark.parametrize("degree", [2, 4, 7])
@pytest.mark.parametrize("kind", ["weight", "bias"])
def test_fused_qkv_and_gate_up(url, kind, degree):
    model = tiny.model("llama-biases", num_key_value_heads=2)
    full, expected, tensors, ranks = model.state_dict(), [], [], []
    qkv = [f"{name}.{kind}" for name in QKV]
    gate_up = [f"model.layers.0.mlp.{name}_proj.{kind}" for name in ("gate", "up")]
    for rank, (heads, mlp) in enumerate(zip(split(6, degree), split(37, degree), strict=True)):
        kv = sorted({head // 3 for head in heads})
        units = zip(qkv, [list(heads), kv, kv], strict=True)
        expected.append(torch.cat([full[n].unflatten(0, (-1, 4))[mine].flatten(0, 1) for n, mine in units]))
        expected.append(torch.cat([full[n][mlp.start : mlp.stop] for n in gate_up]))
        tensors += [torch.zeros_like(tensor) for tensor in expected[-2:]]
        layout = models.layout(model.config, rank, degree)
        ranks.append(models.fused(tensors[-2], qkv, layout) | models.fused(tensors[-1], gate_up, layout))
    with job(url, ranks) as sync:
        sync(model)
    assert all(map(torch.equal, tensors, expected))


@pytest.mark.parametrize("degree", [1, 2, 3, 4, 12])  # From 4 on, ranks outnumber the groups and cut them.
@pytest.mark.parametrize("kind", ["weight", "bias"])
def test_megatrons_interleaved_qkv_both_ways(url, kind, degree):
    model = tiny.model("llama-biases", num_key_value_heads=3)
    names = [f"{name}.{kind}" for name in QKV]
    full = {name: model.state_dict()[name] for name in names}
    groups = torch.cat([tensor.unflatten(0, (3, -1)) for tensor in full.values()], dim=1)
    held = (
        [t.flatten(0, 1) for t in groups.chunk(degree)] if degree <= 3 else groups.flatten(0, 1).chunk(degree)
    )
    wanted, plain = torch.zeros_like(groups), {name: torch.zeros_like(t) for name, t in full.items()}
    ranks = [models.interleaved_qkv(wanted[r], names, model.config, r, 3) for r in range(3)]
    with job(url, [plain, *ranks], trainers=degree) as sync:
        sync(*(models.interleaved_qkv(t, names, model.config, r, degree) for r, t in enumerate(held)))
    assert all(torch.equal(plain[name], full[name]) for name in names)
    assert torch.equal(wanted, groups)


def test_padding_is_neither_sent_nor_written(url):
    padded, wanted = torch.randn(64, 3), torch.full((96, 3), 7.0)  # The last of three ranks has only padding.
    ranks = [{"w": models.padded_vocab(t, 53, rank, 3)} for rank, t in enumerate(wanted.chunk(3))]
    with job(url, ranks, trainers=8) as sync:
        sent = sync(*({"w": models.padded_vocab(t, 53, rank, 8)} for rank, t in enumerate(padded.chunk(8))))
    assert sent == padded[:53].nbytes
    assert torch.equal(wanted[:53], padded[:53])
    assert (wanted[53:] == 7).all()


def test_bad_input_names_its_cause():
    config, names = tiny.config("llama"), [f"{name}.weight" for name in QKV]
    layout, tensor = models.layout(config, 0, 2), torch.zeros(20, 24)
    for call, message in [
        (lambda: models.fused(tensor[1:], names, layout), r"do not add up to \(19, 24\)"),
        (lambda: models.fused(tensor, names, layout, dim=2), "along dimension 2"),
        (lambda: models.fused(tensor[:, 1:], names, layout), r"shape \(12, 23\)"),
        (lambda: models.fused(tensor, ["q"], layout), "has no 'q'"),
        (lambda: models.fused(tensor, names[0], layout), "list of different"),
        (lambda: layout.shards({names[0]: tensor}), r"part of \(24, 24\) is \(12, 24\)"),
        (lambda: models.interleaved_qkv(tensor, names, config, 0, 1), "40 of the 40 interleaved rows"),
        (lambda: models.interleaved_qkv(tensor, names[:2], config, 0, 2), "three names"),
        (lambda: models.padded_vocab(tensor, 53, 0, 2), "cannot hold a vocabulary of 53"),
        (lambda: models.padded_vocab(tensor, 53, 3, 3), "rank 3 is not in a group of 3"),
    ]:
        with pytest.raises(LayoutError, match=message):
            call()
