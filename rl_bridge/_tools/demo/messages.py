"""What the demo tells its trainers and generators, and what they answer.

A generator whose process group broke answers with the reason, as a string.
"""

import msgspec
import torch

PATIENCE = 1800  # Seconds for one answer. A failure is seen at once, so this only bounds a hang.


class DemoError(Exception):
    """The demo cannot go on, for a reason that the message gives in full."""


class Job(msgspec.Struct):
    url: str
    folder: str
    gpus: int

    def device(self, process: int) -> torch.device:
        """Takes the GPUs in turn. They are shared once each has a process."""
        if not self.gpus:
            return torch.device("cpu")
        device = torch.device("cuda", process % self.gpus)
        torch.cuda.set_device(device)
        return device


def inbox_of(trainer: int) -> str:
    return f"rollouts-{trainer}"


class Train(msgspec.Struct, tag=True):
    """Take a step on the rollouts of this version. Answered with their mean reward."""

    version: int


class Publish(msgspec.Struct, tag=True):
    version: int


class Published(msgspec.Struct):
    started: float  # On the monotonic clock, which all processes of one machine share.
    stall: float
    bytes_sent: int


class Generate(msgspec.Struct, tag=True):
    """Answered with the completions. The group's first rank also scores them, and sends them to the trainers."""

    seed: int


class Sync(msgspec.Struct, tag=True):
    """Answered with the time of the apply, once a group of this size holds this version."""

    version: int
    world_size: int


class Probe(msgspec.Struct, tag=True):
    """Answered with the logits for these tokens, as float32 bytes."""

    tokens: list[int]


class Stop(msgspec.Struct, tag=True):
    pass
