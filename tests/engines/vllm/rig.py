"""vLLM servers and FSDP2 trainers, as processes."""

import contextlib
import json
import os
import signal
import socket
import urllib.error
import urllib.request
import uuid

import torch
import transformers
from torch.distributed.fsdp import fully_shard

from rl_bridge.blocking import Publisher
from rl_bridge.vllm import Replicas
from tests.procs import Child, until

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


def mistral(**changes):
    """vLLM has a class of its own for this one, and runs a Llama through transformers' modules."""
    return transformers.MistralConfig(**SIZES | {"num_key_value_heads": 3, "sliding_window": None} | changes)


def build(config, seed):
    """The same model in any process. Norms and biases are random too, or a missed one would not show."""
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    generator = torch.Generator().manual_seed(seed)
    for parameter in model.parameters():
        parameter.detach().normal_(generator=generator)
    return model


def checkpoint(folder, config, seed):
    path = folder / f"checkpoint-{seed}"
    if not path.exists():
        build(config, seed).to(torch.bfloat16).save_pretrained(path)
    return str(path)


def _serve(parent, arguments):
    from . import without_gpu

    os.setsid()
    without_gpu.serve(arguments)


class Server:
    """`vllm serve`, on the weights in `model`."""

    def __init__(self, model, *flags, tp=1, port=None, env=None, backend="rl_bridge"):
        if port is None:
            with socket.create_server(("127.0.0.1", 0)) as free:
                port = free.getsockname()[1]
        self.port, self.url = port, f"http://127.0.0.1:{port}"
        arguments = f"""--host 127.0.0.1 --port {port} --tensor-parallel-size {tp} --dtype bfloat16
            --distributed-executor-backend mp --skip-tokenizer-init --enforce-eager --no-async-scheduling
            --enable-prompt-tokens-details --disable-uvicorn-access-log --max-model-len 256 --block-size 32"""
        transfer = ["--weight-transfer-config", json.dumps({"backend": backend})]
        env = {"VLLM_CPU_OMP_THREADS_BIND": "nobind"} | (env or {})  # or each worker wants a NUMA node
        self._child = Child(_serve, [model, *arguments.split(), *transfer, *flags], env=env)

    def ready(self):
        def answers():
            if self._child.join(0.1) is not None:
                raise RuntimeError(f"vllm serve has ended: {self._child.recv()}")
            with contextlib.suppress(OSError):
                return self.call("/weight_info")

        until(answers, 150)
        return self

    def call(self, route, body=None):
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(self.url + route, data, {"Content-Type": "application/json"})
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=60) as answer:
            return json.load(answer)

    def workers(self, method, *args):
        return self.call("/collective_rpc", {"method": method, "args": args})["results"]

    def differences(self, path):
        ranks = self.workers("compare", path)
        assert all(rank["count"] for rank in ranks)
        return sorted({name for rank in ranks for name in rank["different"]})

    def fetched(self):
        return [status["bytes_fetched"] for status in self.workers("rl_bridge_status", "0", "0")]

    def cached_tokens(self):
        """How much of one fixed prompt is served from the prefix cache."""
        request = {"prompt": list(range(2, 102)), "max_tokens": 1}
        usage = self.call("/v1/completions", request)["usage"]
        return (usage["prompt_tokens_details"] or {}).get("cached_tokens", 0)

    @property
    def version(self):
        return self.call("/weight_info")["weight_version"]

    @property
    def paused(self):
        return self.call("/is_paused")["is_paused"]

    def signal(self, number):
        os.killpg(self._child.pid, number)

    def kill(self):
        if self._child.join(0) is None:
            with contextlib.suppress(ProcessLookupError):
                self.signal(signal.SIGKILL)
            self._child.kill()


def sharded(config, seed):
    model = build(config, seed)
    mesh = torch.distributed.init_device_mesh("cpu", (torch.distributed.get_world_size(),))
    for module in list(model.modules()):
        if type(module).__name__ in model._no_split_modules:
            fully_shard(module, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def _train(parent, url, meeting, rank, config, servers, options):
    torch.distributed.init_process_group("gloo", init_method=meeting, rank=rank, world_size=2)
    replicas = Replicas(servers, **options)
    with Publisher(url, rank=rank, world_size=2, dtype=torch.bfloat16) as publisher:
        while True:
            version, seed = parent.recv()
            if seed is not None:
                update = publisher.publish(sharded(config, seed), version)
            parent.send(replicas.push(update, timeout=60) if rank == 0 else None)


class Trainer:
    """Two FSDP2 ranks that hold float32 and publish bfloat16."""

    def __init__(self, spawn, url, folder, config, *servers, **options):
        meeting, urls = f"file://{folder}/{uuid.uuid4()}", [server.url for server in servers]
        self.ranks = [spawn(_train, url, meeting, rank, config, urls, options) for rank in range(2)]

    def push(self, version=None, seed=None):
        """Without arguments, it pushes the last version again."""
        for rank in self.ranks:
            rank.send((version, seed))
        return [rank.recv(120) for rank in self.ranks][0]  # noqa: RUF015

    def kill(self):
        for rank in self.ranks:
            rank.kill()
