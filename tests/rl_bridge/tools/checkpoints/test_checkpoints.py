"""`rl-bridge publish` and `rl-bridge pull`, checked with the safetensors library."""

import contextlib
import io
import json
import os
import signal
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

from rl_bridge._tools.cli import main
from rl_bridge.blocking import Publisher, Subscriber
from tests.procs import times_out_saying
from tests.rl_bridge.actors import everyone, full

INDEX = "model.safetensors.index.json"


def command(parent, *arguments):
    """Sends each line of output as it comes, and returns the exit status and stderr."""

    class Lines(io.StringIO):
        def write(self, text):
            if text.strip():
                parent.send(text.strip())
            return len(text)

    sys.argv = ["rl-bridge", *map(str, arguments)]
    with contextlib.redirect_stdout(Lines()), contextlib.redirect_stderr(io.StringIO()) as errors:
        try:
            main()
        except SystemExit as exit:
            return exit.code, errors.getvalue()
    return None


def pull_in_vain(spawn, folder, url, timeout):
    status, errors = spawn(command, "pull", folder, "--url", url, "--timeout", timeout).recv()
    assert status == 1
    raise TimeoutError(errors)


@pytest.fixture
def tensors():
    torch.manual_seed(0)
    return {
        "model.embed_tokens.weight": torch.randn(9, 4).bfloat16(),
        "flags": torch.rand(3) < 0.5,
        "steps": torch.tensor(7),
        "fp8": torch.randn(5).to(torch.float8_e4m3fn),
        "fnuz": torch.randn(5).to(torch.float8_e4m3fnuz),
        "none": torch.zeros(0, 2),
    }


@pytest.fixture
def folder(tmp_path, tensors):
    (folder := tmp_path / "in").mkdir()
    files = {name: f"model-0000{index % 2 + 1}-of-00002.safetensors" for index, name in enumerate(tensors)}
    for file in set(files.values()):
        save_file({name: t for name, t in tensors.items() if files[name] == file}, folder / file)
    (folder / INDEX).write_text(json.dumps({"weight_map": files}))
    (folder / "config.json").write_text('{"tie_word_embeddings": true}')
    return folder


def same(got, expected):
    def described(tensors):
        return {n: (t.dtype, t.shape, t.reshape(-1).view(torch.uint8).tolist()) for n, t in tensors.items()}

    return described(got) == described(expected)


@pytest.mark.parametrize("mode", ["--snapshot", "--no-snapshot"])
def test_a_checkpoint_of_several_files_goes_through_a_job_and_back(spawn, tmp_path, folder, tensors, mode):
    publisher = spawn(command, "publish", folder, "--version", 12, mode)
    url, head = publisher.recv(), torch.zeros(9, 4).bfloat16()
    with Subscriber(url, {"lm_head.weight": head}, group="last stage") as subscriber:
        assert subscriber.sync(timeout=20) == 12
    assert torch.equal(head, tensors["model.embed_tokens.weight"])
    puller = spawn(command, "pull", tmp_path / "out", "--url", url)
    version, (status, bar) = puller.recv(), puller.recv()
    assert (version, status) == ("12", 0)
    assert "100%" in bar
    assert bar.endswith("\n")  # in a log of both streams, the version has a line of its own
    assert same(load_file(tmp_path / "out/model.safetensors"), tensors)
    os.kill(publisher.pid, signal.SIGTERM)
    status, errors = publisher.recv()
    assert (status, "group 'last stage': has it" in errors) == (0, True)


def test_one_file_with_a_prefix_is_served_until_a_group_has_it(spawn, url, tmp_path):
    save_file({"weight": torch.ones(2)}, tmp_path / "any.safetensors")
    publisher = spawn(command, "publish", tmp_path, "--url", url, "--prefix", "net.", "--groups", 1)
    with Subscriber(url, {"net.weight": torch.zeros(2)}) as subscriber:
        subscriber.sync(timeout=30)
    assert subscriber.weights["net.weight"].tolist() == [1, 1]
    assert (publisher.recv(), publisher.recv()[0]) == (url, 0)


@pytest.mark.parametrize("file", ["model-00002-of-00002.safetensors", INDEX])
@pytest.mark.parametrize("damage", ["missing", "cut", "empty"])
def test_a_damaged_file_is_named(spawn, folder, file, damage):
    content = (folder / file).read_bytes()
    (folder / file).unlink()
    if damage != "missing":
        (folder / file).write_bytes(content[:-3] if damage == "cut" else b"")
    status, errors = spawn(command, "publish", folder).recv()
    assert (status, errors.count("\n")) == (1, 1)
    assert f"{folder / file} is {'missing' if damage == 'missing' else 'cut off'}" in errors


@pytest.mark.parametrize("trainer_lives", [True, False])
def test_pull_joins_shards_from_trainers_or_from_generators(spawn, cluster, tmp_path, trainer_lives):
    trainers, ranks = cluster.trainers(3), cluster.group("g", 2)
    everyone(trainers, "publish", 4)
    everyone(ranks, "sync")
    trainers[0].wait()
    for trainer in [] if trainer_lives else trainers:
        trainer.kill()
    puller = spawn(command, "pull", tmp_path, "--url", cluster.url)
    assert (puller.recv(), puller.recv()[0]) == ("4", 0)
    assert same(load_file(tmp_path / "model.safetensors"), full(4))


def test_pull_over_a_sharded_checkpoint_leaves_every_loader_the_new_version(spawn, url, folder, tensors):
    save_file({"unrelated": torch.ones(1)}, folder / "value_head.safetensors")
    (folder / "pytorch_model.bin").write_text("older still")
    (folder / f"{INDEX}.old").write_text("the user's own")
    before = {path.read_bytes() for path in folder.iterdir()}
    with Publisher(url) as publisher:
        for version in 1, 2:
            new = tensors | {"model.embed_tokens.weight": torch.randn(9, 4), "fp8_scale": torch.rand(1)}
            publisher.publish(new, version)
            puller = spawn(command, "pull", folder, "--url", url, "--dtype", "bfloat16")
            assert (puller.recv(), puller.recv()[0]) == (str(version), 0)
    new["model.embed_tokens.weight"] = new["model.embed_tokens.weight"].bfloat16()
    assert same(load_file(folder / "model.safetensors"), new | {"none": new["none"].bfloat16()})
    assert json.loads((folder / INDEX).read_text())["weight_map"] == dict.fromkeys(new, "model.safetensors")
    loadable = {path.name for path in folder.iterdir() if path.suffix in (".safetensors", ".bin")}
    assert loadable == {"model.safetensors", "value_head.safetensors"}
    assert before <= {path.read_bytes() for path in folder.iterdir()}
    assert len(list(folder.iterdir())) == len(before) + 2


def test_pull_does_not_pass_off_one_stage_as_the_model(spawn, url, tmp_path):
    with Publisher(url, rank=0, world_size=2) as first:
        with Publisher(url, rank=1, world_size=2) as second, Subscriber(url, {"a": torch.zeros(1)}) as probe:
            first.publish({"a": torch.ones(1)}, 1)
            second.publish({"b": torch.ones(1)}, 1)
            probe.sync(timeout=20)
        times_out_saying("holds all of 'b'", pull_in_vain, spawn, tmp_path, url, timeout=0.5)
        puller = spawn(command, "pull", tmp_path, "--url", url, "--partial")
        assert (puller.recv(), puller.recv()[0]) == ("1", 0)
    assert list(load_file(tmp_path / "model.safetensors")) == ["a"]


@pytest.mark.parametrize("victim", ["trainer", "pull"])
def test_a_pull_that_is_cut_off_leaves_the_old_checkpoint_and_nothing_else(spawn, cluster, tmp_path, victim):
    (tmp_path / "model.safetensors").write_text("old")
    (trainer,) = cluster.trainers(backend="tcp", mib=16, lease=30)
    trainer.publish(1)
    trainer.each_chunk("slow", after=6, seconds=30)
    puller = spawn(command, "pull", tmp_path, "--url", cluster.url)
    trainer.midway()
    (trainer if victim == "trainer" else puller).kill()
    if victim == "trainer":
        status, errors = puller.recv()
        assert (status, "trainer rank 0" in errors) == (1, True)
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == {"model.safetensors": "old"}


def test_pull_from_a_job_without_a_version_says_so(spawn, url, tmp_path):
    times_out_saying("no live member holds", pull_in_vain, spawn, tmp_path, url, timeout=0.5)
    assert not list(tmp_path.iterdir())
