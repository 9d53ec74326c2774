"""Time a TRL trainer's sync to a real vLLM server, beside TRL's own gather and send of each parameter over Gloo."""

import datetime
import functools
import multiprocessing
import statistics
import tempfile
import time

import torch
import torch.distributed as dist
import transformers
from huggingface_hub import snapshot_download

from bench import harness
from rl_bridge._tools.bench.report import Row
from rl_bridge._tools.procs import Supervisor
from tests.engines import rig
from tests.frameworks import trl_ranks

ENVIRONMENT = "trl"
_PRELOAD = "tests.frameworks.preload_trl"
_ROUNDS = 7  # after a warm-up. Each negates the weights, so the last leaves those of the checkpoint.


def _pair(folder, rank):
    return dist.ProcessGroupGloo(dist.FileStore(f"{folder}/pair", 2), rank, 2, datetime.timedelta(minutes=5))


def _receive(parent, model, folder):
    """Straight into the parameters: TRL's real receiver also answers HTTP and runs vLLM's loader."""
    torch.set_num_threads(1)
    expected = list(
        transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.bfloat16).parameters()
    )
    weights, pair = [torch.zeros_like(parameter) for parameter in expected], _pair(folder, 1)
    for number in range(_ROUNDS + 1):
        for tensor in weights:
            pair.broadcast(tensor, 0).wait()
        pair.barrier().wait()
        assert all(
            torch.equal(got, want if number % 2 else -want)
            for got, want in zip(weights, expected, strict=True)
        )
        pair.barrier().wait()


def _rank(parent, model, server, folder):
    torch.set_num_threads(1)
    trainer = trl_ranks.trainer_for(model, server, folder, "fsdp2", model_init_kwargs={"dtype": "bfloat16"})
    generation, first = trainer.vllm_generation, trainer.accelerator.is_main_process
    trainer.model_wrapped = trainer.accelerator.prepare(
        trainer.model, torch.optim.SGD(trainer.model.parameters())
    )[0]
    pair, times = _pair(folder, 0) if first else None, {"rl-bridge": [], "TRL": []}

    def own_way():
        for _, tensor in generation._iter_named_params():
            if first:
                pair.broadcast(tensor, 0).wait()
        if first:
            pair.barrier().wait()

    for _ in range(_ROUNDS + 1):
        with torch.no_grad():
            torch._foreach_neg_(list(trainer.model.parameters()))
            for name, sync in ("rl-bridge", generation.sync_weights), ("TRL", own_way):
                dist.barrier()
                started = time.perf_counter()
                sync()
                times[name].append(time.perf_counter() - started)
        if first:
            pair.barrier().wait()
            parent.send("check the server")
            parent.recv()
    dist.barrier()
    return times


def main():
    args = harness.parser("bench.trl_sync", __doc__, ["sync"]).parse_args()
    multiprocessing.set_forkserver_preload([_PRELOAD])  # for the server, which the tests' rig starts
    model = snapshot_download(rig.SMOL, local_files_only=True, allow_patterns=["*.json", "model.safetensors"])
    server = rig.Server(model, trl_ranks.IN_PLACE, dtype="bfloat16", generates=True)
    try:
        with tempfile.TemporaryDirectory() as folder, Supervisor([_PRELOAD]) as supervisor:
            receiver = supervisor.start("the receiver", _receive, model, folder)
            start = functools.partial(supervisor.start, "a trainer rank")
            ranks = trl_ranks.start(start, _rank, model, server.ready().url, folder)
            for number in range(_ROUNDS + 1):
                ranks[0].recv()
                if number >= _ROUNDS - 1:
                    assert bool(server.differences(model)) == (number < _ROUNDS)
                ranks[0].send("go on")
            times = ranks[0].recv()
            receiver.recv()
    finally:
        server.kill()
    ours, theirs = (statistics.median(rounds[1:]) for rounds in times.values())
    detail = f"{ours * 1e3:.0f} ms, against {theirs * 1e3:.0f} ms"
    row = Row("faster than TRL's gather and send", theirs / ours, "times", detail, target=8)
    harness.conclude(
        f"{rig.SMOL} in bf16, from 2 FSDP2 ranks to vLLM at TP 1", [row], times, as_json=args.json
    )


if __name__ == "__main__":
    from bench import trl_sync  # child processes import their functions by name

    trl_sync.main()
