"""Time unequal replicas beside uniform ones, and a recovery beside a relaunch. Exit with 1 if a target is missed."""

import argparse
import math

import torch
from transformers import AutoConfig

from bench import harness
from rl_bridge import models
from rl_bridge._tools.procs import Supervisor

from .measure import ENVIRONMENT
from .rows import ROWS, Training
from .workload import NARROW_LLAMA, Workload

_PRELOAD = ["bench.ntp.ranks", "transformers.models.llama.modeling_llama"]


def main(arguments: list[str] | None = None) -> None:
    parser = harness.parser("bench.ntp", __doc__, ROWS)
    parser.add_argument("--model", help="a Hugging Face name or a folder; only its config.json is read")
    parser.add_argument("--tp", type=int, default=4, help="the full degree")
    parser.add_argument("--tokens", type=int, default=32, help="in a sample")
    parser.add_argument("--bucket-mib", type=float, help="1 for the built-in model, and otherwise 25")
    parser.add_argument("--rounds", type=int, default=7, help="timed steps for each job, after a warm-up")
    parser.add_argument("--kills", type=int, default=3, help="timed recoveries, each beside a relaunch")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    args = parser.parse_args(arguments)
    workload = _workload(parser, args)
    with Supervisor(_PRELOAD, ENVIRONMENT) as supervisor:
        bench = Training(supervisor, args.rounds, workload=workload, kills=args.kills)
        rows = harness.measured(ROWS, args.only, bench)
    sizes = workload.sizes()
    total = sum(sizes.values())
    heading = (
        f"{args.model or 'Llama 3 8B scaled down'}: {total / 1e6:,.1f} MB of float32, "
        f"{sizes['model.embed_tokens.weight'] / total:.0%} of it in the embedding, on {args.device}\n"
        f"{workload.batch} samples of {workload.tokens} tokens, buckets of {workload.bucket_bytes / 2**20:.3g} MiB; "
        f"medians of {args.rounds} rounds and of {args.kills} kills"
    )
    harness.conclude(heading, rows, bench.runs, as_json=args.json)


def _workload(parser: argparse.ArgumentParser, args: argparse.Namespace) -> Workload:
    for name, least in ("tp", 2), ("tokens", 2), ("rounds", 1), ("kills", 1):
        if getattr(args, name) < least:
            parser.error(f"--{name} must be at least {least}")
    mib = (25 if args.model else 1) if args.bucket_mib is None else args.bucket_mib
    if not 0 < mib < math.inf:
        parser.error("--bucket-mib must be above 0")
    gpus = torch.cuda.device_count() if args.device == "cuda" else 0
    if args.device == "cuda" and not gpus:
        parser.error("--device cuda needs a GPU that torch can use, and there is none")
    settings = NARROW_LLAMA
    if args.model:
        try:
            models.splits(config := AutoConfig.from_pretrained(args.model, trust_remote_code=False))
        except Exception as error:  # The hub and transformers each have errors of their own.
            parser.error(f"cannot use the model {args.model!r}: {error}")
        settings = config.to_dict()
    return Workload(settings, args.tp, args.tokens, math.ceil(mib * 2**20), gpus)


if __name__ == "__main__":
    main()
