"""`rl-bridge demo --ntp` as a user runs it, on a tiny random model."""

import os
import re
import shutil
import signal
import string
from pydoc_data.topics import topics

import psutil
import pytest
import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file
from typer.testing import CliRunner

from rl_bridge._tools.cli import app
from rl_bridge._tools.demo.job import DemoError
from rl_bridge._tools.demo.ntp import charts, story
from rl_bridge._tools.demo.ntp.rank import Script, Stepped
from rl_bridge._tools.procs import ChildError
from tests.rl_bridge.models import tiny

ROW = re.compile(r"^ +\d+ +(\d+\|\d+) +(\d+\|\d+) +([\d.]+) ", re.MULTILINE)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("model")
    vocabulary = {character: index for index, character in enumerate(string.ascii_lowercase + " 1+=?")}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], unk_token="?"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(path)
    tiny.model("llama", vocab_size=len(vocabulary)).save_pretrained(path)
    return path


def single_process_losses(folder, steps):
    text = " ".join(topics["objects"].replace("*", "").split()[:500])
    script = Script(1, steps, transformers.AutoTokenizer.from_pretrained(folder).encode(text))
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    for tokens in map(script.batch, range(steps)):
        optimizer.zero_grad()
        (loss := model(tokens, labels=tokens).loss).backward()
        optimizer.step()
        yield loss.item()


def test_it_loses_a_rank_and_keeps_the_losses_of_a_single_process(demo, folder):
    process = demo("--ntp", "--steps", "6")
    output, errors = process.communicate()
    assert (process.returncode, errors) == (0, ""), output
    degrees, samples, losses = zip(*ROW.findall(output), strict=True)
    assert degrees == ("3|3", "3|3", "3|2", "3|2", "3|3", "3|3")
    assert samples == ("4|4", "4|4", "5|3", "5|3", "4|4", "4|4")
    assert list(map(float, losses)) == pytest.approx(list(single_process_losses(folder, 6)), abs=1e-4)
    assert re.search(r"SIGKILL to rank 1 of replica 1.*a new rank 1.*loss.*check passed", output, re.DOTALL)
    lost = {cause: float(share) for cause, share in re.findall(r"\n  (\w+) +[\d.]+ s +([\d.]+)%", output)}
    assert {"startup", "interrupted", "recovery", "reduced"} <= lost.keys()
    assert float(re.search(r"goodput ([\d.]+)%", output)[1]) + sum(lost.values()) == pytest.approx(100, abs=1)


def test_ctrl_c_leaves_no_process_behind(demo):
    process = demo("--ntp", "--steps", "100000", "--tp", "2")
    assert any(ROW.match(line) for line in process.stdout), process.stderr.read()
    family = psutil.Process(process.pid).children(recursive=True)
    assert len(family) == 5
    os.killpg(process.pid, signal.SIGINT)  # As a terminal does.
    assert process.wait(30) == 130
    assert not [member for member in family if member.is_running()]
    assert "Traceback" not in process.stderr.read()


def test_at_tp_1_the_whole_replica_is_lost_and_comes_back(tell, folder, capsys):
    tell(story, folder, 1, 3)
    assert [row[:2] for row in ROW.findall(capsys.readouterr().out)] == [("1|0", "8|0")] * 2 + [
        ("1|1", "4|4")
    ]


def test_a_recovery_that_goes_wrong_fails_the_check(tell, folder):
    with pytest.raises(DemoError, match=r"the check failed: .* the replicas differ in \d+ tensors"):
        tell(story, folder, 2, 3, fault="forgetful")


def test_damaged_weights_are_explained(tell, folder, tmp_path):
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    tensors, path = load_file(folder / "model.safetensors"), tmp_path / "model.safetensors"
    save_file({name: t for name, t in tensors.items() if name != "model.norm.weight"}, path)
    with pytest.raises(ChildError, match=r"DemoError: cannot load the weights .*model\.norm\.weight"):
        tell(story, tmp_path, 1, 3)


def test_unusable_models_are_refused_before_any_rank_starts(tell, folder, tmp_path):
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    tiny.config("mixtral").save_pretrained(tmp_path)
    with pytest.raises(DemoError, match="only llama, mistral, qwen2, qwen3, not 'mixtral'"):
        tell(story, tmp_path, 2, 3)
    if not torch.cuda.device_count():
        tiny.config("llama", intermediate_size=1 << 20, hidden_size=3 << 17).save_pretrained(tmp_path)
        with pytest.raises(DemoError, match=r"takes at least [\d.]+ TB of memory"):
            tell(story, tmp_path, 2, 3)


def test_too_few_steps_are_a_usage_error():
    result = CliRunner().invoke(app, ["demo", "--ntp", "--steps", "2"])
    assert result.exit_code == 2
    assert "at least 3" in result.stderr


@pytest.mark.parametrize("steps", [3, 61, 1000])
def test_the_curve_fits_a_terminal_and_marks_the_reduced_steps(steps):
    history = [Stepped(9 - 9 * i / steps, (2, 2 - (i == 0)), 4, 1, 0, None) for i in range(steps)]
    lines = charts.curve(history, (2, 2)).splitlines()
    assert max(map(len, lines)) < 80
    marks = sorted((m.start(), row, m[0]) for row, s in enumerate(lines[1:]) for m in re.finditer(r"[*o]", s))
    assert [mark for *_, mark in marks] == ["o"] + ["*"] * (min(steps, 60) - 1)
    assert (rows := [row for _, row, _ in marks]) == sorted(rows)
    assert (rows[0], rows[-1]) == (0, 9)
