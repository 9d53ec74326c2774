"""TRL's real trainers against a real vLLM server that generates the rollouts, all on a CPU."""

import functools
import multiprocessing
import os
import runpy
import statistics
import sys

import pytest
import torch
import transformers

from tests import ROOT
from tests.engines import rig

from . import trl_ranks

multiprocessing.set_forkserver_preload(["tests.frameworks.preload_trl"])
FLAGS = "--logprobs-mode=processed_logprobs", "--max-num-seqs=16", trl_ranks.IN_PLACE
CLOSE = 1e-3


class Served:
    def __init__(self, folder):
        self.model = trl_ranks.save_model(folder)
        self.start(None)

    def start(self, port):
        self.server = rig.Server(self.model, *FLAGS, port=port, generates=True).ready()


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    made = Served(tmp_path_factory.mktemp("model"))
    yield made
    made.server.kill()


@pytest.fixture
def train(spawn, served, tmp_path):
    def start(kind, options, **more):
        function = functools.partial(trl_ranks.train, **more)
        return trl_ranks.start(spawn, function, served.model, served.server.url, tmp_path, kind, options)

    return start


def result(ranks):
    first, _ = (rank.recv(500) for rank in ranks)
    return first


def test_the_reward_rises_under_fsdp2_through_restarts_of_the_server(train, served):
    ranks = train("fsdp2", {"max_steps": 12}, pause_at=6)
    # The worst moment: after the sync, so that the new server would answer from its start-up checkpoint.
    assert ranks[0].recv(500) == "about to ask for rollouts"
    served.server.kill()
    served.start(served.server.port)
    ranks[0].send("go on")
    # The likeliest moment: during a training step, so that the next sync finds no server.
    assert ranks[0].recv(500) == "about to sync"
    served.server.kill()
    ranks[0].send("go on")
    served.start(served.server.port)
    rewards, differences = result(ranks)
    print(rewards, differences)
    assert len(differences) == 12
    assert max(differences) < CLOSE
    assert statistics.mean(rewards[-3:]) > statistics.mean(rewards[:3]) + 0.3


def test_the_log_probabilities_differ_without_the_sync(train):
    _, differences = result(train("ddp", {"max_steps": 3}, sync=False))
    assert differences[0] < CLOSE
    assert min(differences[1:]) > 50 * CLOSE


@pytest.mark.parametrize(
    ("kind", "lora"), [("fsdp1", False), ("zero3", False), ("fsdp2", True), ("zero3", True)]
)
def test_other_trainers_keep_the_server_exact(train, kind, lora):
    _, differences = result(train(kind, {"max_steps": 3, "lora": lora}))
    assert len(differences) == 3
    assert max(differences) < CLOSE


def test_a_resumed_run_takes_the_server_back_to_its_checkpoint(train, tmp_path):
    result(train("ddp", {"max_steps": 3, "save_strategy": "steps", "save_steps": 1}))
    _, differences = result(train("ddp", {"max_steps": 3}, resume=str(tmp_path / "checkpoint-1")))
    assert len(differences) == 3
    assert max(differences) < CLOSE


def test_rloo(train, served, tmp_path):
    result(train("ddp", {"max_steps": 2, "algorithm": "RLOO", "save_strategy": "steps", "save_steps": 1}))
    last_synced = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "checkpoint-1", dtype=torch.float32
    )
    assert served.server.generate([3, 4], 1) == rig.greedy(last_synced, [3, 4], 1)


def run_example(parent, folder, *arguments):
    sys.argv = ["grpo_trl.py", *arguments]
    os.chdir(folder)
    return runpy.run_path(ROOT / "examples/grpo_trl.py")["trainer"].state.global_step


def test_the_example(spawn, served, tmp_path):
    writes = served.server.writes()
    arguments = f"--model={served.model}", f"--server={served.server.url}", "--steps=2"
    assert spawn(run_example, tmp_path, *arguments, env=trl_ranks.ENVIRONMENT).recv(500) == 2
    assert served.server.writes() == writes + 2


def without_a_hook(parent):
    import trl
    from trl.generation.vllm_generation import VLLMGeneration

    import rl_bridge.trl

    del VLLMGeneration.sync_weights
    rl_bridge.trl.synced(trl.GRPOTrainer)


def test_a_missing_hook_is_named_with_the_version(spawn):
    with pytest.raises(ImportError, match=r"VLLMGeneration\.sync_weights.*trl \d+\.\d+"):
        spawn(without_a_hook).recv(200)
