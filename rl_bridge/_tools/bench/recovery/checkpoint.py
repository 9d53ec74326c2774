"""The model on disk: what the relaunch loads, and what every method's weights are compared with."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import msgspec
import torch
from safetensors import safe_open
from transformers import AutoConfig, PreTrainedConfig

from resilience._layout import whole

from .... import Shard, models
from ..sync.rank import mask
from ..sync.workload import DTYPE


class Checkpoint(msgspec.Struct):
    settings: str  # config.json
    files: dict[str, str]  # By tensor. The second name of a tied tensor is left out.

    def config(self) -> PreTrainedConfig:
        config: PreTrainedConfig = AutoConfig.for_model(**msgspec.json.decode(self.settings))
        return config

    def load(self, shards: Mapping[str, Shard]) -> None:
        for _, tensor, stored in self._slices(shards):
            tensor.copy_(stored)

    def verify(self, shards: Mapping[str, Shard], version: int) -> None:
        for name, tensor, stored in self._slices(shards):
            if not torch.equal(tensor.view(torch.int16), stored.to(DTYPE).view(torch.int16) ^ mask(version)):
                raise ValueError(f"version {version} of {name}{shards[name].box} differs from the checkpoint")

    def lacked(self, before: tuple[int, int], after: tuple[int, int]) -> int:
        """The bytes that a rank needs `after` and did not have `before`. Each is a rank and a world size."""
        old, new = (models.layout(self.config(), *seat) for seat in (before, after))
        count = 0
        for name in self.files:
            needed = torch.zeros(new[name].global_shape, dtype=torch.bool)
            for layout, value in (new, True), (old, False):
                needed[layout[name].box.slices(whole(needed.shape))] = value
            count += int(needed.count_nonzero())
        return count * DTYPE.itemsize

    def _slices(self, shards: Mapping[str, Shard]) -> Iterator[tuple[str, torch.Tensor, torch.Tensor]]:
        """The files are mapped, so only the pages of each slice are read."""
        with contextlib.ExitStack() as stack:
            opened: dict[str, Any] = {
                path: stack.enter_context(safe_open(path, "pt")) for path in set(self.files.values())
            }
            for name, path in self.files.items():
                if (shard := shards[name]).tensor.numel():
                    box = shard.box.slices(whole(shard.global_shape))
                    yield name, shard.tensor, opened[path].get_slice(name)[box]
