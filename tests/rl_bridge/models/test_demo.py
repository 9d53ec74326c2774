"""`rl-bridge demo` as a user runs it, on a tiny random model."""

import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import tokenizers
import transformers
from safetensors.torch import load_file, save_file
from typer.testing import CliRunner

from rl_bridge._tools.cli import app
from rl_bridge._tools.demo import checkpoint as _checkpoint
from rl_bridge._tools.demo import story as _story
from rl_bridge._tools.demo.generator import Generator
from rl_bridge._tools.demo.job import DemoError
from rl_bridge._tools.demo.task import reward

from . import tiny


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


@pytest.fixture
def demo(folder):
    started = []

    def start(*arguments):
        command = [Path(sys.executable).with_name("rl-bridge"), "demo", "--model", folder, *arguments]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        started.append(subprocess.Popen(command, text=True, start_new_session=True, **pipes))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.communicate()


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


class Stale(Generator):
    """A generator that goes on answering from the first version."""

    first = None

    def logits(self, tokens: list[int]) -> bytes:
        self.first = self.first or super().logits(tokens)
        return self.first


def test_weights_that_are_one_step_old_fail_the_check(folder, monkeypatch):
    monkeypatch.setattr(_story, "Generator", Stale)
    result = CliRunner().invoke(app, ["demo", "--model", str(folder), "--tp", "1", "--steps", "1"])
    assert result.exit_code == 1
    assert "the logits check failed at version 1, TP 1" in result.stderr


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
        _checkpoint.find(str(tmp_path / "model"))


def test_damaged_weights_are_explained(folder, tmp_path):
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    tensors, path = load_file(folder / "model.safetensors"), tmp_path / "model.safetensors"
    del tensors["model.norm.weight"]
    save_file(tensors, path)
    with pytest.raises(DemoError, match=r"such as model\.norm\.weight"):
        _checkpoint.load_model(str(tmp_path))
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(DemoError, match="cannot load the weights"):
        _checkpoint.load_model(str(tmp_path))


def test_a_bad_model_is_explained(tmp_path):
    transformers.T5Config().save_pretrained(tmp_path)
    for model, message in [(tmp_path / "absent", "no such folder"), (tmp_path, "'t5'"), ("a/b/c", "'a/b/c'")]:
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
