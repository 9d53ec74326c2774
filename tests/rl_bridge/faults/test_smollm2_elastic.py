"""SmolLM2 at TP 8, 7, 5 and 8 again, as real processes, against transformers' unsharded model."""

import torch
import transformers
from safetensors.torch import load_file, save_file

from rl_bridge import blocking, models
from tests.rl_bridge.models.tiny import SMOL


def generate(parent, url, rank, folder, tokens):
    config, groups = transformers.AutoConfig.from_pretrained(folder), []

    def build(view):
        for group in groups:
            group.abort()
        groups.append(models.Collectives(view.store, view.rank, view.world_size))
        generator = models.Generator(config, groups[-1])
        for shard in generator.values():
            shard.tensor.fill_(torch.nan)  # freed memory may hold the right values by chance
        return generator

    with blocking.Subscriber(url, build, group="g", rank=rank, world_size=8, lease=60) as subscriber:
        while True:
            world_size, version = parent.recv()
            while (subscriber.world_size, subscriber.version) != (world_size, version):
                subscriber.sync(timeout=120)
            reference = load_file(f"{folder}/{version}.safetensors")
            wrong, boxes = [], {}
            for name, shard in subscriber.weights.items():
                spans = zip(shard.offset, shard.tensor.shape, strict=True)
                boxes[name] = [(start, start + length) for start, length in spans]
                full = reference[name.replace("lm_head", "model.embed_tokens")]
                expected = full[tuple(slice(*span) for span in boxes[name])].float()
                if not torch.equal(shard.tensor.view(torch.int32), expected.view(torch.int32)):
                    wrong.append(name)
            logits = subscriber.weights.logits([tokens])[0]
            parent.send((subscriber.rank, wrong, boxes, logits.numpy().tobytes()))


def test_every_shard_is_exact_and_the_logits_match_at_8_7_5_and_8_ranks(url, spawn, tmp_path):
    with blocking.Publisher(url, lease=60, linger=0) as publisher:
        model = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
        model.requires_grad_(False).config.save_pretrained(tmp_path)
        tokens = transformers.AutoTokenizer.from_pretrained(SMOL).encode("The capital of France is")

        def start(*ranks):
            return [spawn(generate, url, r, str(tmp_path), tokens) for r in ranks]

        def publish(version):
            weights = {name: tensor.bfloat16() for name, tensor in model.named_parameters()}
            for name, tensor in model.named_parameters():
                tensor.copy_(weights[name])
            save_file(weights, tmp_path / f"{version}.safetensors")
            publisher.publish(weights | {"lm_head.weight": weights["model.embed_tokens.weight"]}, version)
            return model(torch.tensor([tokens])).logits[0]

        def check(ranks, version, expected):
            for rank in ranks:
                rank.send((len(ranks), version))
            numbers, wrong, boxes, logits = zip(*(rank.recv(timeout=150) for rank in ranks), strict=True)
            assert numbers == tuple(range(len(ranks)))
            assert wrong == ([],) * len(ranks)
            for name, tensor in model.state_dict().items():
                covered = torch.zeros(tensor.shape, dtype=torch.bool)
                for of_rank in boxes:
                    covered[tuple(slice(*span) for span in of_rank[name])] = True
                assert covered.numpy().all(), name
            assert len(set(logits)) == 1
            theirs = torch.frombuffer(bytearray(logits[0]), dtype=torch.float32).view_as(expected)
            torch.testing.assert_close(theirs, expected, atol=1e-3, rtol=0)

        ranks = start(*range(8))
        first = publish(1)
        check(ranks, 1, first)
        ranks.pop(3).kill()
        check(ranks, 1, first)
        for doomed in ranks.pop(5), ranks.pop(0):  # ranks 6 and 0 of the eight
            doomed.kill()
        check(ranks, 1, first)

        for tensor in model.parameters():
            tensor.mul_(1.02)
        second = publish(2)
        assert (second - first).abs().max() > 0.1
        for number, replacement in zip((0, 3, 6), start(0, 3, 6), strict=True):
            ranks.insert(number, replacement)
        check(ranks, 2, second)
