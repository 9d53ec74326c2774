"""FSDP2 trainers into servers that generate, against transformers."""

import pytest
import transformers

from tests.engines.rig import SMOL, build, checkpoint, greedy, llama, moe, own_slices

MODELS = {"smol": SMOL, "llama": llama(), "moe": moe()}


@pytest.mark.parametrize(("name", "tp"), [("llama", 3), ("moe", 1), ("moe", 2), ("smol", 1), ("smol", 3)])
def test_tokens_and_scores_follow_the_trainer_there_and_back(tmp_path, serve, train, name, tp):
    config = MODELS[name]
    server = serve(SMOL if name == "smol" else checkpoint(tmp_path, config, 0), tp=tp)
    trainer, prompt = train(config, server), [5, 17, 200, 9]
    if name == "smol":
        prompt = transformers.AutoTokenizer.from_pretrained(SMOL).encode("The capital of France is")
    expected = {seed: greedy(build(config, seed), prompt, 3) for seed in (1, 2)}
    slices = own_slices(config, tp)
    server.ready()
    assert expected[1][1].expected != expected[2][1]

    for version, seed in enumerate([1, 2, 1], 1):
        report = trainer.push(version, seed)
        assert (report.delivered, report.dropped) == ([server.url], {})
        assert server.generate(prompt, 3) == expected[seed]
        assert server.fetched() == [version * nbytes for nbytes in slices]
        assert (server.version, server.paused) == (str(version), False)


def test_a_data_parallel_server_is_one_group(tmp_path, serve, train):
    config = llama(tie_word_embeddings=True)
    server = serve(checkpoint(tmp_path, config, 0), "--data-parallel-size", "2")
    trainer = train(config, server)
    server.ready()
    for version in 1, 2:
        assert trainer.push(version, version).delivered == [server.url]
        assert server.fetched() == [version * own_slices(config, 1)[0]] * 2
        for engine in 0, 1:
            assert server.generate([5, 17], 2, engine) == greedy(build(config, version), [5, 17], 2)
