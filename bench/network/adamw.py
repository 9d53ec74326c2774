"""Real policy-gradient steps, taken once and kept as the bf16 elements that each one changed."""

import os
from pathlib import Path

import numpy as np
import torch
import xxhash
from safetensors.torch import save_file

from rl_bridge._tools.bench.sync.workload import DTYPE, Workload
from rl_bridge._tools.procs import Parent

LEARNING_RATE = 1e-6
STEPS = 12


def cache_file(workload: Workload) -> Path:
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    key = xxhash.xxh3_64_hexdigest(f"{workload.folder} {LEARNING_RATE} {STEPS}".encode())
    return home / "rl-bridge" / f"adamw-{key}.safetensors"


def digest(bits: torch.Tensor) -> torch.Tensor:
    return torch.tensor(list(xxhash.xxh3_128_digest(bits.numpy().data)), dtype=torch.uint8)


def train(parent: Parent, workload: Workload) -> None:
    """REINFORCE on the demo's task, with fresh samples at each step and fp32 master weights."""
    from rl_bridge._tools.demo.checkpoint import find, load_model
    from rl_bridge._tools.demo.task import NEW_TOKENS, Sums, batch
    from rl_bridge._tools.demo.trainer import _loss

    folder, tokenizer = find(workload.name)
    model, task = load_model(folder), Sums(tokenizer)
    optimizer = torch.optim.AdamW(model.parameters(), lr=LEARNING_RATE, fused=True)

    def published() -> torch.Tensor:
        weights = model.state_dict()
        return torch.cat([weights[e.name].to(DTYPE).flatten() for e in workload.entries]).view(torch.int16)

    steps, before = {}, published()
    for step in range(STEPS):
        torch.manual_seed(step)
        tokens, cache, sampled = torch.tensor(task.prompts), None, []
        with torch.no_grad():
            for _ in range(NEW_TOKENS):
                output = model(tokens, cache=cache, use_cache=True, logits_to_keep=1)
                tokens, cache = output.logits[:, -1].softmax(-1).multinomial(1), output.cache
                sampled.append(tokens)
        rollouts = task.score(torch.cat(sampled, 1).tolist())
        if not any(rollout.advantage for rollout in rollouts):
            raise ValueError(f"every sample of step {step} has the same reward, so there is no gradient")
        _loss(model, batch(rollouts), torch.device("cpu")).backward()
        optimizer.step()
        optimizer.zero_grad()

        after = published()
        changed = torch.from_numpy(np.flatnonzero(after.numpy() != before.numpy()))
        steps |= {f"{step}.at": changed, f"{step}.bits": after[changed], f"{step}.digest": digest(after)}
        before = after

    path = cache_file(workload)
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(f".{os.getpid()}")
    save_file(steps, partial)
    partial.replace(path)
