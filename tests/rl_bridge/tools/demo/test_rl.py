"""`rl-bridge demo` as a user runs it, on a tiny random model."""

import os
import re
import shutil
import signal
import sys

import psutil
import pytest
import tokenizers
import transformers
from safetensors.torch import load_file, save_file
from typer.testing import CliRunner

from rl_bridge._tools.cli import app
from rl_bridge._tools.demo import checkpoint, story
from rl_bridge._tools.demo.job import DemoError
from rl_bridge._tools.demo.task import reward
from tests.rl_bridge.models import tiny


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("model")
    vocabulary = {character: index for index, character in enumerate("0123456789 +=?")}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], unk_token="?"))
    tokenizer.decoder = tokenizers.decoders.Fuse()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(path)
    transformers.set_seed(0)
    config = tiny.config("llama", vocab_size=len(vocabulary))
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(path)
    return path


def test_it_trains_loses_a_rank_and_takes_a_replacement(demo):
    process = demo("--steps", "3")
    output, errors = process.communicate()
    assert (process.returncode, errors) == (0, ""), output
    rows = [line.split() for line in output.splitlines() if re.match(r" +\d+ +\d+ ", line)]
    assert [row[:2] for row in rows] == [["0", "3"], ["1", "3"], ["2", "2"], ["3", "3"]]
    for row in rows[1:]:
        moved, error = map(float, row[-2:])
        assert moved > 100 * error
        assert float(row[3]) > 0
    assert re.search(r"SIGKILL to rank 1: at TP 2.*a new rank 1 joins: at TP 3.*passed", output, re.DOTALL)


def test_sigterm_leaves_no_process_behind(demo):
    """Ctrl-C is tried on the same command with --ntp."""
    process = demo("--steps", "1000", "--tp", "2")
    assert any(re.match(r" +1 +2 ", line) for line in process.stdout), process.stderr.read()
    family = psutil.Process(process.pid).children(recursive=True)
    assert len(family) == 5
    os.killpg(process.pid, signal.SIGTERM)
    assert process.wait(30) == 128 + signal.SIGTERM
    assert not [member for member in family if member.is_running()]
    assert "Traceback" not in process.stderr.read()


def test_weights_that_are_one_step_old_fail_the_check(tell, folder):
    with pytest.raises(DemoError, match="the logits check failed at version 1, TP 1"):
        tell(story, folder, 1, 1, fault="stale")


@pytest.mark.parametrize(
    ("remove", "message"),
    [
        ("config.json", "no config.json"),
        ("*.safetensors", "no safetensors"),
        ("tokenizer*", "tokenizer is missing"),
    ],
)
def test_an_incomplete_folder_is_explained(folder, tmp_path, remove, message):
    shutil.copytree(folder, tmp_path / "model", ignore=shutil.ignore_patterns(remove))
    with pytest.raises(DemoError, match=message):
        checkpoint.find(str(tmp_path / "model"))


def test_damaged_weights_are_explained(folder, tmp_path):
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    tensors, path = load_file(folder / "model.safetensors"), tmp_path / "model.safetensors"
    del tensors["model.norm.weight"]
    save_file(tensors, path)
    with pytest.raises(DemoError, match=r"such as model\.norm\.weight"):
        checkpoint.load_model(str(tmp_path))
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(DemoError, match="cannot load the weights"):
        checkpoint.load_model(str(tmp_path))


def test_a_bad_model_is_explained(tmp_path):
    transformers.T5Config().save_pretrained(tmp_path)
    for model, message in [
        (tmp_path / "absent", "no file or folder"),
        (tmp_path, "'t5'"),
        ("a/b/c", "'a/b/c'"),
    ]:
        result = CliRunner().invoke(app, ["demo", "--model", str(model)])
        assert result.exit_code == 1
        assert message in result.stderr
        assert "--model takes" in result.stderr


def test_missing_transformers_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    result = CliRunner().invoke(app, ["demo"])
    assert result.exit_code == 1
    assert "pip install '.[models]'" in result.stderr


def test_the_reward():
    assert [reward(text, 43) for text in [" 43.", "44", " 431", "x 43", ""]] == [1, 0.25, 0.25 / 388, 0, 0]
