"""The order of events, and what the user sees of them."""

import time

import torch
from rich.console import Console
from rich.filesize import decimal

from ... import blocking
from ..procs import Supervisor
from .checkpoint import find
from .cluster import Check, Cluster, Timing
from .messages import Generate, Job
from .progress import Bar, hardware
from .task import Sums
from .trainer import TRAINERS

_ROW = "{:>4} {:>3} {:>7} {:>10} {:>9} {:>9} {:>13} {:>12}"


def run(supervisor: Supervisor, console: Console, model: str, tp: int, steps: int) -> None:
    started = time.monotonic()
    folder, tokenizer = find(model)
    task, gpus = Sums(tokenizer), torch.cuda.device_count()
    console.print(
        f"{model} in float32 on {hardware(gpus)}: {TRAINERS} FSDP2 trainers, a generator at TP {tp}\n"
    )

    def regrouped(what: str, seconds: float) -> None:
        console.print(
            f"     {what}: at TP {cluster.degree} after {seconds:.2f} s, "
            f"logits error {cluster.check().error:.1e}",
            style="yellow",
        )

    with Bar(console, steps) as bar, blocking.Coordinator("127.0.0.1:0") as coordinator:
        cluster = Cluster(supervisor, Job(coordinator.url, folder, gpus), tp, task.probe)
        header = "step", "TP", "reward", "sent", "sync", "stall", "logits moved", "logits error"
        console.print(_ROW.format(*header), style="bold")
        bar.doing("sending the first weights", 0)
        console.print(_row(0, tp, None, cluster.sync(), cluster.check()))

        victim, kill_after, replace_after = tp // 2, max(1, steps // 3), max(1, 2 * steps // 3)
        for step in range(1, steps + 1):
            bar.doing(f"step {step}: generating", step - 1)
            cluster.generate(Generate(step))
            bar.doing(f"step {step}: training", step - 1)
            reward = cluster.train()
            bar.doing(f"step {step}: syncing and checking", step - 1)
            console.print(_row(step, cluster.degree, reward, cluster.sync(), cluster.check()))
            if tp > 1 and step == kill_after:
                bar.doing("killing a generator rank", step)
                regrouped(f"SIGKILL to rank {victim}", cluster.kill(victim, Generate(step)))
            if tp > 1 and step == replace_after:
                bar.doing("starting a replacement", step)
                regrouped(f"a new rank {victim} joins", cluster.replace(victim))
        bar.doing("stopping", steps)
        cluster.stop()
    console.print(
        f"\nEvery check passed in {time.monotonic() - started:.0f} s: "
        "the generator's logits match the unsharded model's.",
        style="green",
    )


def _row(step: int, tp: int, reward: float | None, timing: Timing, check: Check) -> str:
    return _ROW.format(
        step,
        tp,
        "-" if reward is None else f"{reward:.2f}",
        decimal(timing.bytes_sent),
        f"{timing.seconds * 1e3:.0f} ms",
        f"{timing.stall * 1e3:.0f} ms",
        "-" if check.moved is None else f"{check.moved:.1e}",
        f"{check.error:.1e}",
    )
