"""The model and the samples. Only their shapes matter to the time, so their values are random."""

from typing import Any

import msgspec
import torch
from transformers import AutoConfig, PreTrainedConfig

from resilience import ntp
from rl_bridge import models
from rl_bridge._tools.bench.harness import share_cores
from rl_bridge._tools.ranks import take_gpu

# Llama 3 8B at 1/16 of its width, with half its layers and so half its vocabulary: the same shares of the bytes.
NARROW_LLAMA = {
    "model_type": "llama",
    "num_hidden_layers": 32 // 2,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "hidden_size": 4096 // 16,
    "intermediate_size": 14336 // 16,
    "vocab_size": 128256 // 16 // 2,
    "tie_word_embeddings": False,
}


class Workload(msgspec.Struct):
    settings: dict[str, Any]  # config.json
    tp: int
    tokens: int  # in a sample
    bucket_bytes: int
    gpus: int

    @property
    def batch(self) -> int:
        """Two samples for each rank of the unequal replicas, so that it divides evenly in every job."""
        return 2 * (2 * self.tp - 1)

    def config(self) -> PreTrainedConfig:
        return AutoConfig.for_model(**self.settings)

    def sizes(self) -> dict[str, int]:
        """The bytes of each distinct tensor."""
        layout = models.layout(self.config())
        return {n: 4 * torch.Size(part.shape).numel() for n, part in layout.items() if n not in layout.tied}

    def claim(self, degrees: tuple[int, ...], replica: int, rank: int) -> torch.device:
        """This process's share of the cores, which is the same in every job, and its device."""
        share_cores(2 * self.tp)
        return take_gpu(sum(degrees[:replica]) + rank) if self.gpus else torch.device("cpu")

    def build(self, place: ntp.Place) -> tuple[Any, torch.optim.Optimizer]:
        config = self.config()
        if not place.initial:
            model = models.trainable(config, place)
        else:
            ones = {name: torch.ones(()).expand(part.shape) for name, part in models.layout(config).items()}
            model = models.trainable(config, place, ones)
            torch.manual_seed(place.rank)
            for parameter in model.parameters():
                if parameter.ndim > 1:
                    parameter.data.normal_(std=0.02)
        return model, torch.optim.AdamW(model.parameters(), lr=1e-3, fused=True)

    def loss(self, model: Any, index: int, samples: slice, device: torch.device) -> torch.Tensor:
        shape, seeded = (self.batch, self.tokens), torch.Generator().manual_seed(index)
        tokens = torch.randint(model.config.vocab_size, shape, generator=seeded)[samples].to(device)
        return model(input_ids=tokens, labels=tokens, use_cache=False).loss
