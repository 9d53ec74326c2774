"""Servers of whichever engine is installed, and FSDP2 trainers, as processes."""

import contextlib
import importlib
import importlib.util
import json
import os
import signal
import socket
import uuid

import httpx
import pytest
import safetensors.torch
import torch
import transformers
from torch.distributed.fsdp import fully_shard

from rl_bridge._engines import LOOK
from rl_bridge.blocking import Publisher
from tests.procs import Child, until

ENGINE = "vllm" if importlib.util.find_spec("vllm") else "sglang"
launcher = importlib.import_module(f"tests.engines.cpu.serve_{ENGINE}")
Replicas = importlib.import_module(f"rl_bridge.{ENGINE}").Replicas
GENERATES = getattr(launcher, "GENERATES", True)
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LEASE = {"lease": 20}  # several servers share a few cores

# Heads and widths that TP 3 divides. The vocabulary is padded, and two trainers split it unevenly.
SIZES = {
    "vocab_size": 331,
    "hidden_size": 192,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "max_position_embeddings": 256,
    "bos_token_id": 0,
    "eos_token_id": 0,
}


def llama(**changes):
    return transformers.LlamaConfig(**SIZES | {"num_key_value_heads": 3} | changes)


def moe(**changes):
    experts = {
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 64,
        "norm_topk_prob": True,
    }
    return transformers.Qwen3MoeConfig(
        **SIZES | experts | {"num_key_value_heads": 2, "head_dim": 32} | changes
    )


def wide():
    """Each of two ranks holds whole FP8 blocks. SGLang's Llama would pass over their scales."""
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 2, "num_key_value_heads": 2}
    return transformers.Qwen3Config(**SIZES | sizes, architectures=["Qwen3ForCausalLM"])


def deepseek():
    """With latent attention, and without experts."""
    latent = {
        "q_lora_rank": 32,
        "kv_lora_rank": 512,
        "qk_rope_head_dim": 64,
        "qk_nope_head_dim": 16,
        "v_head_dim": 16,
    }
    yarn = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 2.0, "original_max_position_embeddings": 128}
    more = {"first_k_dense_replace": 2, "moe_layer_freq": 1, "num_key_value_heads": 6}
    return transformers.DeepseekV3Config(
        **SIZES, **latent, **more, rope_parameters=yarn | {"mscale": 1.0, "mscale_all_dim": 1.0}
    )


def build(config, seed):
    """The same model in any process. Norms and biases are random too, or a missed one would not show."""
    generator = torch.Generator().manual_seed(seed)
    if isinstance(config, str):
        model = transformers.AutoModelForCausalLM.from_pretrained(config, dtype=torch.float32)
        for parameter in model.parameters():
            parameter.detach().mul_(1 + 0.05 * seed * torch.randn(parameter.shape[-1], generator=generator))
        return model
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    for name, parameter in model.named_parameters():
        parameter.detach().normal_(float("norm" in name), 0.1, generator=generator)
    return model.eval()


def checkpoint(folder, config, seed):
    path = folder / f"checkpoint-{seed}"
    if not path.exists():
        build(config, seed).save_pretrained(path)
    return str(path)


def save(path, config, weights):
    """A checkpoint that transformers has no class for."""
    config.architectures = config.architectures or ["LlamaForCausalLM"]
    config.save_pretrained(path)
    safetensors.torch.save_file(weights, path / "model.safetensors")
    return str(path)


def fp8_checkpoint(folder, config, seed):
    """Quantised here by the published formula, and not by the publisher."""
    weights = build(config, seed).state_dict()
    for name in [name for name in weights if "_proj" in name]:
        blocks = weights[name].unflatten(1, (-1, 128)).unflatten(0, (-1, 128))
        scale = 448 / blocks.abs().amax((1, 3), keepdim=True)
        weights[name] = (blocks * scale).clamp(-448, 448).to(torch.float8_e4m3fn).flatten(2).flatten(0, 1)
        weights[f"{name}_scale_inv"] = 1 / scale[:, 0, :, 0]
    quantisation = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
    return save(
        folder / f"fp8-{seed}", type(config)(**config.to_dict(), quantization_config=quantisation), weights
    )


def with_mtp(seed):
    """MiMo is a Qwen2 with a layer that predicts a second token. Returns its config and its tensors."""
    config = transformers.Qwen2Config(**SIZES, num_key_value_heads=3, num_nextn_predict_layers=1)
    weights, other, width = (
        build(config, seed).state_dict(),
        build(config, seed + 100).state_dict(),
        config.hidden_size,
    )
    layer = {name.removeprefix("model.layers.0."): w for name, w in other.items() if "layers.0." in name}
    for index, norm in enumerate(["token_layernorm", "hidden_layernorm", "final_layernorm"]):
        layer[f"{norm}.weight"] = other["model.norm.weight"] + index
    layer["input_proj.weight"] = other["lm_head.weight"][:width].repeat(1, 2)
    config.architectures = ["MiMoForCausalLM"]
    return config, weights | {f"model.mtp_layers.0.{name}": w for name, w in layer.items()}


@torch.no_grad()
def greedy(model, prompt, count):
    """transformers' tokens, and something that equals their log-probabilities."""
    tokens, scores = list(prompt), []
    for _ in range(count):
        score, token = model(torch.tensor([tokens])).logits[0, -1].log_softmax(-1).max(-1)
        tokens.append(int(token))
        scores.append(float(score))
    return tokens[len(prompt) :], pytest.approx(scores, abs=2e-3)


def _serve(parent, arguments, options):
    os.setsid()
    torch.set_num_threads(int(os.environ["OMP_NUM_THREADS"]))  # which was read before the fork
    launcher.serve(arguments, **options)


class _Server:
    def __init__(self, model, *flags, tp=1, port=None, env=None, dtype="float32", **options):
        if port is None:
            with socket.create_server(("127.0.0.1", 0)) as free:
                port = free.getsockname()[1]
        self.port, self.url = port, f"http://127.0.0.1:{port}"
        common = (
            f"--port {port} --tensor-parallel-size {tp} --dtype {dtype} --skip-tokenizer-init {self.FLAGS}"
        )
        self._child = Child(_serve, [model, *common.split(), *flags], options, env=env)

    def ready(self):
        def answers():
            if self._child.join(0.2) is not None:
                raise RuntimeError(f"the server has ended: {self._child.recv()}")
            with contextlib.suppress(httpx.TransportError):
                return self.call(self.READY)

        until(answers, 400)
        return self

    def call(self, route, body=None, headers=None):
        headers = {"Authorization": f"Bearer {getattr(launcher, 'KEY', 'none')}"} | (headers or {})
        method = "GET" if body is None else "POST"
        with httpx.Client(verify=False, trust_env=False, timeout=400) as client:
            answer = client.request(method, self.url + route, json=body, headers=headers)
        assert answer.status_code == 200, answer.text
        return answer.json() if answer.content else None

    def fetched(self):
        return [json.loads(status)["bytes_fetched"] for status in self.statuses()]

    def writes(self):
        return min(json.loads(status)["writes"] for status in self.statuses())

    def signal(self, number):
        os.killpg(self._child.pid, number)

    def kill(self):
        with contextlib.suppress(ProcessLookupError):
            self.signal(signal.SIGKILL)
        self._child.kill()


class Vllm(_Server):
    FLAGS, READY = "--enable-prompt-tokens-details --disable-uvicorn-access-log", "/version"
    LONG_ANSWER = 12

    def decoding(self):
        """Whether a request is running, and has a token."""
        metrics = httpx.get(f"{self.url}/metrics", verify=False, trust_env=False).text.splitlines()
        return any(m.startswith("vllm:num_requests_running") and m.endswith(" 1.0") for m in metrics)

    def workers(self, method, *args):
        return self.call("/collective_rpc", {"method": method, "args": args})["results"]

    def statuses(self):
        return self.workers("rl_bridge", LOOK)

    def differences(self, *args):
        ranks = self.workers("compare", *args)
        assert all(rank["count"] for rank in ranks)
        return sorted({name for rank in ranks for name in rank["different"]})

    def _complete(self, prompt, count, engine=None, **more):
        headers = {} if engine is None else {"X-data-parallel-rank": str(engine)}
        greedily = {"temperature": 0, "ignore_eos": True, "return_token_ids": True}
        return self.call(
            "/v1/completions", {"prompt": prompt, "max_tokens": count} | greedily | more, headers
        )

    def generate(self, prompt, count, engine=None):
        (choice,) = self._complete(prompt, count, engine, logprobs=0, return_tokens_as_token_ids=True)[
            "choices"
        ]
        return choice["token_ids"], choice["logprobs"]["token_logprobs"]

    def cached_tokens(self, prompt):
        return (self._complete(prompt, 1)["usage"]["prompt_tokens_details"] or {}).get("cached_tokens", 0)

    @property
    def version(self):
        return self.call("/weight_info")["weight_version"]

    @property
    def paused(self):
        return self.call("/is_paused")["is_paused"]

    def pause(self):
        self.call("/pause?mode=keep&clear_cache=false", {})

    def resume(self):
        self.call("/resume", {})

    def discard(self):
        self.call("/sleep?level=2", {})

    def wake(self, *tags):
        self.call("/wake_up?" + "&".join(f"tags={tag}" for tag in tags), {})


class Sglang(_Server):
    FLAGS, READY = "", "/model_info"
    LONG_ANSWER = 240

    def decoding(self):
        return any(load["num_running_reqs"] for load in self.call("/v1/loads")["loads"])

    def _look(self):
        return self.call("/weights_checker", {"action": f"rl_bridge {LOOK}"})["message"].split(" | ")

    def statuses(self):
        return self._look()[1:]

    def _complete(self, prompt, count, **more):
        greedily = {"temperature": 0, "ignore_eos": True, "max_new_tokens": count}
        return self.call("/generate", {"input_ids": prompt, "sampling_params": greedily} | more)["meta_info"]

    def generate(self, prompt, count, engine=None):
        scored = self._complete(prompt, count, routed_dp_rank=engine, return_logprob=True)[
            "output_token_logprobs"
        ]
        return [token for _, token, _ in scored], [score for score, _, _ in scored]

    def cached_tokens(self, prompt):
        return self._complete(prompt, 1)["cached_tokens"]

    @property
    def version(self):
        return self.call("/model_info")["weight_version"]

    @property
    def paused(self):
        return self._look()[0] == "paused"

    def pause(self):
        self.call("/pause_generation", {"mode": "in_place"})

    def resume(self):
        self.call("/continue_generation", {})

    def discard(self):
        """Without a GPU, SGLang releases nothing. So its own checker spoils the weights."""
        self.call("/weights_checker", {"action": "reset_tensors"})
        self.call("/release_memory_occupation", {})

    def wake(self, *tags):
        self.call("/resume_memory_occupation", {"tags": list(tags)})


Server = {"vllm": Vllm, "sglang": Sglang}[ENGINE]


def sharded(config, seed):
    model = build(config, seed)
    mesh = torch.distributed.init_device_mesh("cpu", (torch.distributed.get_world_size(),))
    for module in list(model.modules()):
        if type(module).__name__ in model._no_split_modules:
            fully_shard(module, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def _train(parent, url, meeting, rank, config, servers, options):
    torch.distributed.init_process_group("gloo", init_method=meeting, rank=rank, world_size=2)
    replicas = Replicas(servers, subscriber=LEASE, **options)
    with Publisher(url, rank=rank, world_size=2, **LEASE) as publisher:
        while True:
            version, seed = parent.recv(), parent.recv()
            update = publisher.publish(sharded(config, seed), version)
            parent.send(replicas.push(update, timeout=120) if rank == 0 else None)


class Trainer:
    """Two FSDP2 ranks."""

    def __init__(self, spawn, url, folder, config, *servers, **options):
        meeting, urls = f"file://{folder}/{uuid.uuid4()}", [server.url for server in servers]
        self.ranks = [spawn(_train, url, meeting, rank, config, urls, options) for rank in range(2)]

    def push(self, version, seed):
        for rank in self.ranks:
            rank.send(version)
            rank.send(seed)
        return [rank.recv(240) for rank in self.ranks][0]  # noqa: RUF015

    def kill(self):
        for rank in self.ranks:
            rank.kill()


def own_slices(config, tp):
    """Bytes for each rank, from the model's sizes alone. Both engines pad a vocabulary to a multiple of 64."""
    parameters = dict(build(config, 0).named_parameters())  # a tied one appears once
    tables = [p for name, p in parameters.items() if "embed_tokens" in name or "lm_head" in name]
    split = sum(p.numel() for name, p in parameters.items() if "_proj" in name)
    whole = sum(p.numel() for name, p in parameters.items() if "norm" in name or name.endswith("gate.weight"))
    vocabulary, width = tables[0].shape
    share = -(-vocabulary // 64) * 64 // tp
    rows = [min(share, vocabulary - rank * share) for rank in range(tp)]
    return [4 * (split // tp + whole + len(tables) * count * width) for count in rows]
