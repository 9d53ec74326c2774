"""GRPO with TRL, whose weights reach a vLLM server through rl-bridge. The reward is for short answers.

python examples/grpo_trl.py                                        # starts its own server, on the last GPU
accelerate launch examples/grpo_trl.py --server http://127.0.0.1:8000   # several ranks, and your server
"""

import argparse
import contextlib
import os
import subprocess

import torch
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

import rl_bridge.trl

parser = argparse.ArgumentParser()
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--server", help="the URL of a vLLM server that is running already")
parser.add_argument("--steps", type=int, default=30)
args = parser.parse_args()


def short(completions, **_):
    return [-len(text) / 100 for text in completions]


@contextlib.contextmanager
def own_server():
    if not torch.cuda.is_available():
        parser.error("vLLM needs a GPU, and there is none here: give --server")
    gpus = os.environ.get("CUDA_VISIBLE_DEVICES", str(torch.cuda.device_count() - 1))
    command = ["vllm", "serve", args.model, "--host=127.0.0.1", "--port=8000", "--gpu-memory-utilization=0.3"]
    command += ["--logprobs-mode=processed_logprobs", '--weight-transfer-config={"backend": "rl_bridge"}']
    settings = {
        "VLLM_SERVER_DEV_MODE": "1",
        "VLLM_NO_USAGE_STATS": "1",
        "CUDA_VISIBLE_DEVICES": gpus.split(",")[-1],
    }
    with subprocess.Popen(command, env=os.environ | settings) as server:
        try:
            yield "http://127.0.0.1:8000"
        finally:
            server.terminate()


with contextlib.nullcontext(args.server) if args.server else own_server() as server:
    config = GRPOConfig(
        output_dir="grpo-short",
        use_vllm=True,
        vllm_mode="server",
        vllm_server_base_url=server,
        max_steps=args.steps,
        max_completion_length=24,
        learning_rate=2e-5,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        bf16=torch.cuda.is_available(),
    )
    prompts = Dataset.from_list([{"prompt": f"What is {a} plus {b}?"} for a in range(10) for b in range(10)])
    trainer = rl_bridge.trl.synced(GRPOTrainer)(args.model, short, config, prompts)
    trainer.train()
