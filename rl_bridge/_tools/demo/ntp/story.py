"""The order of events, and what the user sees of them."""

import math
import time
from pydoc_data.topics import topics

import psutil
import torch
from rich.console import Console
from rich.filesize import decimal
from transformers import AutoConfig

from .... import models
from ...procs import Child, Supervisor, gather
from ..checkpoint import find
from ..job import DemoError, running
from .charts import curve, goodput
from .rank import BATCH, REPLICAS, Digests, Script, Stepped, train

_ROW = "{:>4} {:>7} {:>8} {:>8} {:>9} {:>8}"
_WORDS = 500
_COPIES = 5  # in a replica: the weights, their gradients, the buckets and AdamW's two moments


def run(supervisor: Supervisor, console: Console, model: str, tp: int, steps: int) -> None:
    started = time.monotonic()
    folder, tokenizer = find(model)
    config = AutoConfig.from_pretrained(folder)
    if not torch.cuda.device_count():
        _check_room(models.layout(config))
    # The start of the data model, from the language reference that comes with Python.
    text = tokenizer.encode(" ".join(topics["objects"].replace("*", "").split()[:_WORDS]))
    if len(text) < 2 or max(text) >= config.vocab_size:
        raise DemoError(f"the tokenizer of {model!r} cannot encode English within the model's vocabulary")
    script, victim = Script(tp, steps, text), (REPLICAS - 1, tp // 2)
    history: list[Stepped] = []
    with running(console, model, folder, f"{REPLICAS} replicas at TP {tp}, with AdamW", steps) as (
        job,
        screen,
    ):

        def start(seat: tuple[int, int], *, doomed: bool) -> Child:
            return supervisor.start(_name(seat), train, job, script, *seat, doomed)

        seats = [(replica, rank) for replica in range(REPLICAS) for rank in range(tp)]
        ranks = {seat: start(seat, doomed=seat == victim) for seat in seats}
        console.print(_ROW.format("step", "TP", "samples", "loss", "time", "goodput"), style="bold")
        for step in range(1, steps + 1):
            if step == script.kill_at:
                ranks[victim].recv()
                killed = time.monotonic()
                ranks[victim].kill()
                screen.note(f"SIGKILL to {_name(victim)}, in the backward pass of step {step}")
            if step + 1 == script.whole_at:
                ranks[victim] = start(victim, doomed=False)
                screen.note(f"a new {_name(victim)} starts, and joins after step {step}")
            history.append(last := ranks[0, 0].recv(Stepped))
            console.print(_row(step, last))
            if not math.isfinite(last.loss):
                raise DemoError(f"the loss of step {step} is {last.loss}: check the model's weights")
            if step == script.kill_at:
                screen.note(
                    f"step {step} was run again, and ended {last.ended - killed:.2f} s after the kill"
                )
            screen.doing(f"step {step + 1}" if step < steps else "comparing the replicas", step)
        held = gather(list(ranks.values()), tuple[int, Digests])

    console.print(f"\n{curve(history, (tp,) * REPLICAS)}\n\n{goodput(history[-1].goodput)}\n")
    if history[-1].degrees != (tp,) * REPLICAS:
        raise DemoError(f"the replacement did not restore TP {tp}: the degrees are {history[-1].degrees}")
    _check_alike(dict(held[:tp]), dict(held[tp:]))
    console.print(
        f"The check passed in {time.monotonic() - started:.0f} s: "
        "both replicas hold the same weights and AdamW state, bit for bit.",
        style="green",
    )


def _name(seat: tuple[int, int]) -> str:
    return f"rank {seat[1]} of replica {seat[0]}"


def _row(step: int, report: Stepped) -> str:
    return _ROW.format(
        step,
        "|".join(map(str, report.degrees)),
        f"{report.samples}|{BATCH - report.samples}",
        f"{report.loss:.4f}",
        f"{report.seconds:.2f} s",
        f"{report.goodput.fraction:.0%}",
    )


def _check_room(layout: models.Layout) -> None:
    """Refusing beats waking the kernel's out-of-memory killer."""
    elements = sum(math.prod(part.shape) for name, part in layout.items() if name not in layout.tied)
    needed = REPLICAS * _COPIES * elements * torch.float32.itemsize
    if needed > (available := psutil.virtual_memory().available):
        raise DemoError(
            f"training {REPLICAS} replicas of this model takes at least {decimal(needed)} of memory, and "
            f"{decimal(available)} is available: choose a smaller --model"
        )


def _check_alike(healthy: dict[int, Digests], mended: dict[int, Digests]) -> None:
    for rank, ours in healthy.items():
        theirs = mended[rank]
        if odd := [name for name in ours | theirs if ours.get(name) != theirs.get(name)]:
            raise DemoError(
                f"the check failed: at rank {rank} the replicas differ in {len(odd)} tensors, such as {odd[0]}"
            )
