"""One FSDP2 trainer rank."""

import socket
import time
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import TCPStore
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from ... import blocking
from ..procs import Parent
from .checkpoint import load_model
from .messages import PATIENCE, Job, Probe, Publish, Published, Stop, Train, inbox_of

TRAINERS = 2
_LEARNING_RATE = 1e-5


def train(parent: Parent, job: Job, rank: int, port: int) -> None:
    device = job.device(rank)
    if rank == 0:  # Left to itself, the store would listen on every interface.
        listener = socket.create_server(("127.0.0.1", 0))
        port = listener.getsockname()[1]
        parent.send(port)
        store = TCPStore("127.0.0.1", port, is_master=True, master_listen_fd=listener.detach())
    else:
        store = TCPStore("127.0.0.1", port)
    backend = "nccl" if job.gpus >= TRAINERS else "gloo"  # NCCL refuses ranks that share a GPU.
    dist.init_process_group(backend, store=store, rank=rank, world_size=TRAINERS)

    model = load_model(job.folder)
    mesh = init_device_mesh(device.type, (TRAINERS,))
    for module in [*model.model.layers, model]:
        fully_shard(module, mesh=mesh, reshard_after_forward=False)
    optimizer = torch.optim.AdamW(model.parameters(), lr=_LEARNING_RATE, weight_decay=0, fused=True)

    with (
        blocking.Publisher(job.url, rank=rank, world_size=TRAINERS) as publisher,
        blocking.Inbox(job.url, inbox_of(rank)) as inbox,
    ):
        parent.send(None)
        while True:
            match parent.recv(Train | Publish | Probe | Stop):
                case Train(version):
                    rollouts = inbox.get(min_version=version, timeout=PATIENCE).tensors
                    _loss(model, rollouts, device).backward()
                    optimizer.step()
                    optimizer.zero_grad()
                    if job.gpus:
                        torch.cuda.synchronize()  # Or the step's tail would be timed as the stall.
                    parent.send(rollouts["rewards"].mean().item())
                case Publish(version):
                    started = time.monotonic()
                    update = publisher.publish(model, version=version)
                    stall = time.monotonic() - started
                    parent.send(Published(started, stall, update.wait().bytes_sent))
                case Probe(tokens):
                    # FSDP gathers each layer whole, so this is transformers' own unsharded computation.
                    with torch.no_grad():
                        logits = model(torch.tensor([tokens], device=device), use_cache=False).logits
                    parent.send(logits.cpu().numpy().tobytes())
                case Stop():
                    return


def _loss(model: Any, rollouts: dict[str, torch.Tensor], device: torch.device) -> torch.Tensor:
    """REINFORCE: each sampled token's log-probability, weighted by its rollout's advantage."""
    batch, weight = rollouts["tokens"].to(device), rollouts["advantages"].to(device)
    first = int(rollouts["prompt_lengths"].min())
    logits = model(batch[:, :-1], use_cache=False, logits_to_keep=batch.shape[1] - first).logits
    chosen: torch.Tensor = logits.log_softmax(-1).gather(-1, batch[:, first:, None])[..., 0]
    return -(chosen * weight[:, first:]).sum() / len(batch)
