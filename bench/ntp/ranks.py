"""The processes of the benchmark. Times are on the monotonic clock, which they all share."""

import signal
import time

import msgspec
import torch
from safetensors.torch import load_file, save_file
from torch._C._distributed_c10d import FileStore, PrefixStore

from resilience import ntp
from resilience.ntp import _units
from resilience.ntp._gradients import BucketEvent, GradientSync
from resilience.ntp._groups import ProcessGroups
from resilience.ntp._state import TrainingState
from rl_bridge import models
from rl_bridge._tools.procs import Parent

from .workload import Workload

_LEASE = 60  # Only a closed connection tells of a death, however busy the cores are.


class Seat(msgspec.Struct):
    degrees: tuple[int, ...]
    replica: int
    rank: int

    def file(self, folder: str) -> str:
        return f"{folder}/{self.replica}-{self.rank}.safetensors"


class Stepped(msgspec.Struct):
    ended: float
    seat: Seat
    index: int
    samples: tuple[int, int]
    loss: float  # of its own replica's samples
    timeline: list[BucketEvent]


class Rank:
    def __init__(self, parent: Parent, url: str, workload: Workload, seat: Seat) -> None:
        self._parent, self._workload, self._seat = parent, workload, seat
        trainer = ntp.Trainer(
            url,
            models.splits(workload.config()),
            workload.build,
            degrees=seat.degrees,
            replica=seat.replica,
            rank=seat.rank,
            batch=workload.batch,
            device=workload.claim(seat.degrees, seat.replica, seat.rank),
            bucket_bytes=workload.bucket_bytes,
            lease=_LEASE,
        )
        self._trainer = parent.enter(trainer)

    def step(self, overlap: bool = True) -> Stepped:
        trainer = self._trainer
        trainer._overlap = overlap  # so that both ways are timed in the same processes
        trainer.step(self._compute)
        ended, (index, samples, loss) = time.monotonic(), self._last
        self._seat = Seat(trainer.degrees, self._seat.replica, trainer.place.rank)
        # The gradient events are many, and only the last is of use.
        events = trainer._sync.timeline
        timeline = [e for e in events if e.what != "gradient"]
        timeline += [e for e in events if e.what == "gradient"][-1:]
        return Stepped(ended, self._seat, index, (samples.start, samples.stop), loss.item(), timeline)

    def stall(self) -> None:
        """Take a step, but stop for good half-way through backward, and answer from there."""

        def hook(_: torch.Tensor) -> None:
            self._parent.send(None)
            signal.pause()

        layers = self._trainer.model.model.layers
        layers[len(layers) // 2].input_layernorm.weight.register_hook(hook)
        self.step()

    def save(self, folder: str) -> None:
        save_file(_contents(self._trainer.model, self._trainer.optimizer), self._seat.file(folder))

    def _compute(self, step: ntp.Step) -> None:
        step.backward(loss := self._workload.loss(step.model, step.index, step.samples, step.place.device))
        self._last = step.index, step.samples, loss.detach()


def relaunch(parent: Parent, workload: Workload, folder: str, meeting: str, steps: list[Stepped]) -> None:
    """The peer, which repeats `steps`. It has no coordinator and no commit, and its groups form while it loads."""
    degrees, replica, rank = msgspec.structs.astuple(seat := steps[0].seat)
    device, store = workload.claim(degrees, replica, rank), FileStore(meeting, sum(degrees))
    groups = ProcessGroups(
        lambda name: PrefixStore(name, store), degrees, replica, rank, device, "127.0.0.1", 300
    )
    position, cuts = _units.Seat(max(degrees), degrees[replica], rank), models.splits(workload.config())
    state = TrainingState(
        workload.build, ntp.Place(replica, position, _units.cuts(cuts), groups.model, initial=False)
    )
    stored = load_file(seat.file(folder), str(device))  # On the CPU it is mapped, and nothing is copied.
    for name, parameter in state.model.named_parameters():
        parameter.data = stored[name]
        state.optimizer.state[parameter] = {
            k: stored[f"{name}:{k}"] for k in ("step", "exp_avg", "exp_avg_sq")
        }
    groups.connect()
    sync = GradientSync(
        state.gradients(), state.distinct, position, min(degrees), groups, workload.bucket_bytes
    )
    for step in steps:
        loss = workload.loss(state.model, step.index, slice(*step.samples), device)
        sync.backward(loss, len(range(*step.samples)) / workload.batch, overlap=True)
        state.optimizer.step()
        state.model.zero_grad()
        value = loss.item()  # which waits for the device
        parent.send((time.monotonic(), value))
        parent.recv()  # Going on would take the cores from those that are still being timed.


def _contents(model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> dict[str, torch.Tensor]:
    tensors = {}
    for name, parameter in model.named_parameters():
        tensors[name] = parameter.detach()
        tensors |= {f"{name}:{key}": value for key, value in optimizer.state[parameter].items()}
    return tensors
