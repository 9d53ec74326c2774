"""Times the pause of a push beside the engine's own reload of the same weights from tmpfs.

It measures whichever of vLLM and SGLang is installed, on a CPU. After `make test-engines`:
tests/engines/run.sh .venv-vllm/bin/python -m bench engines
"""

import importlib.util
import multiprocessing
import os
import statistics
import tempfile
import time
from collections import defaultdict

import httpx
import torch

from bench import harness
from rl_bridge._tools.bench.report import Row
from rl_bridge.blocking import Coordinator, Publisher
from transport._runtime import inject

ENVIRONMENT = "vllm"


def own_reload(engine: str, path: str) -> list[tuple[str, object]]:
    """In the same kind of pause as a push's, so that requests in flight survive it."""
    if engine == "vllm":
        reload = {"method": "reload_weights", "kwargs": {"weights_path": path}}
        return [("/pause?mode=keep&clear_cache=true", {}), ("/collective_rpc", reload), ("/resume", {})]
    return [
        ("/pause_generation", {"mode": "retract"}),
        ("/update_weights_from_disk", {"model_path": path}),
        ("/continue_generation", {"torch_empty_cache": False}),
    ]


def measure(tp: int, threads: int, rounds: int) -> tuple[str, dict[str, list[float]]]:
    """Milliseconds in each round, from the call that pauses to the return of the call that resumes."""
    from tests.engines import rig

    multiprocessing.set_forkserver_preload([f"tests.engines.cpu.preload_{rig.ENGINE}"])
    times, marks = defaultdict(list), {}
    models = [rig.build(rig.SMOL, seed).to(torch.bfloat16) for seed in (1, 2)]
    headers = {"Authorization": f"Bearer {getattr(rig.launcher, 'KEY', 'none')}"}

    def marking(point: str):
        return lambda _: marks.update({point: time.perf_counter()})

    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        for index, model in enumerate(models):
            model.save_pretrained(f"{folder}/{index}")
        server = rig.Server(f"{folder}/0", tp=tp, dtype="bfloat16", env={"OMP_NUM_THREADS": str(threads)})
        try:
            with (
                httpx.Client(
                    base_url=server.ready().url, headers=headers, trust_env=False, timeout=60
                ) as client,
                Coordinator("127.0.0.1:0") as coordinator,
                Publisher(coordinator.url, linger=0) as publisher,
                rig.Replicas(server.url) as replicas,
                inject("replica.pausing", marking("pausing")),
                inject("replica.paused", marking("paused")),
                inject("replica.resumed", marking("resumed")),
            ):
                for index in range(rounds + 3):
                    replicas.push(publisher.publish(models[index % 2], index + 1))
                    times["push"].append(marks["resumed"] - marks["pausing"])
                    times["pause call"].append(marks["paused"] - marks["pausing"])
                    time.sleep(0.2)
                    started = time.perf_counter()
                    for route, body in own_reload(rig.ENGINE, f"{folder}/{1 - index % 2}"):
                        client.post(route, json=body).raise_for_status()
                    times["reload"].append(time.perf_counter() - started)
        finally:
            server.kill()
    torch.set_num_threads(threads * tp)
    pairs = [list(model.state_dict().values())[:-1] for model in models]  # the last is the tied head
    for _ in range(rounds + 3):
        started = time.perf_counter()
        torch._foreach_copy_(*pairs)
        times["copy"].append(time.perf_counter() - started)
    return rig.ENGINE, {name: [1000 * seconds for seconds in values[3:]] for name, values in times.items()}


def main() -> None:
    parser = harness.parser("bench engines", __doc__, ["pause"])
    parser.add_argument("--tp", type=int, choices=(1, 3), default=1)
    parser.add_argument("--threads", type=int, help="of each worker; by default they share out the cores")
    parser.add_argument("--rounds", type=int, default=9, help="after three that are not counted")
    args, heading = parser.parse_args(), "SmolLM2-135M in bf16, with the trainer on the same host"
    if not any(map(importlib.util.find_spec, ("vllm", "sglang"))):
        rows = [Row("pause", None, "ms", "neither vLLM nor SGLang is installed here")]
        return harness.conclude(heading, rows, {}, as_json=args.json)
    threads = args.threads or max(1, len(os.sched_getaffinity(0)) // args.tp)
    engine, runs = measure(args.tp, threads, args.rounds)
    median = {name: statistics.median(values) for name, values in runs.items()}
    rows = [
        Row(
            "pause of a push", median["push"], "ms", f"{median['pause call']:.0f} ms in the call that pauses"
        ),
        Row(f"pause of {engine}'s own reload", median["reload"], "ms", "from safetensors on tmpfs"),
        Row("one copy of the weights", median["copy"], "ms", "between warm tensors, on as many threads"),
        Row("reload over push", median["reload"] / median["push"], "times", "medians", target=5),
    ]
    return harness.conclude(
        f"{heading}; {engine} at TP {args.tp}, {threads} threads each", rows, runs, as_json=args.json
    )


if __name__ == "__main__":
    torch.set_num_threads(1)
    main()
