"""A small tensor-parallel generator for any degree."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch._C._distributed_c10d import HashStore

from resilience._collectives import Collectives
from resilience._layout import Shard

from ._layout import layout
from ._modules import check_decodable, tensor_parallel

if TYPE_CHECKING:
    from transformers import PreTrainedConfig


class Generator(Mapping[str, Shard]):
    """One rank of a tensor-parallel dense Llama-family model, and the shards that a `Subscriber` fills.

    Its weights are uninitialised until then. All ranks make the same calls in the same order, and get the
    same results. Without a `group` it holds the whole model on the CPU.
    """

    def __init__(
        self,
        config: "PreTrainedConfig",
        group: Collectives | None = None,
        *,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        check_decodable(config)
        self.config = config
        self.group = Collectives(HashStore(), 0, 1) if group is None else group
        self.layout = layout(config, self.group.rank, self.group.world_size)
        self._shards: dict[str, Shard] = self.layout.allocate(dtype, self.group.device)
        tensors = {name: nn.Parameter(s.tensor, requires_grad=False) for name, s in self._shards.items()}
        heads, vocab = self.layout.units["heads"], self.layout.units["vocab"]
        self._model = tensor_parallel(config, tensors, heads, vocab, self.group.all_reduce).eval()
        self._vocab = slice(vocab.start, vocab.stop)

    def __getitem__(self, name: str) -> Shard:
        return self._shards[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._shards)

    def __len__(self) -> int:
        return len(self._shards)

    @torch.no_grad()
    def logits(self, prompts: Sequence[Sequence[int]]) -> list[torch.Tensor]:
        """For each list of token ids, its float32 logits on the CPU, of shape (tokens, vocabulary)."""
        tokens, mask = self._pad(prompts)
        logits = torch.zeros(*tokens.shape, self.config.vocab_size, device=tokens.device)
        logits[..., self._vocab] = self._model.lm_head(self._hidden(tokens, mask, None))
        logits = self.group.all_reduce(logits).cpu()
        self.group.check()
        return [rows[-len(prompt) :] for rows, prompt in zip(logits, prompts, strict=True)]

    @torch.no_grad()
    def generate(
        self,
        prompts: Sequence[Sequence[int]],
        max_new_tokens: int,
        *,
        temperature: float = 1.0,
        stop: Collection[int] = (),
        seed: int | None = None,
    ) -> list[list[int]]:
        """The new tokens for each prompt, up to and including the first that is in `stop`.

        A temperature of 0 is greedy. One `seed` draws the same noise at every degree.
        """
        from transformers import DynamicCache

        if max_new_tokens < 0 or not 0 <= temperature < math.inf:
            raise ValueError(
                f"max_new_tokens ({max_new_tokens}) and temperature ({temperature}) "
                "must be finite and at least 0"
            )
        tokens, mask = self._pad(prompts)
        random = None if seed is None else torch.Generator(tokens.device).manual_seed(seed)
        cache = DynamicCache(config=self._model.config)
        completions: list[list[int]] = [[] for _ in prompts]
        running = set(range(len(prompts)))
        for _ in range(max_new_tokens):
            logits = self._model.lm_head(self._hidden(tokens, mask, cache)[:, -1])
            chosen = self._sample(logits.float(), temperature, random)
            for row in running:
                completions[row].append(chosen[row])
            running = {row for row in running if chosen[row] not in stop}
            if not running:
                break
            tokens = tokens.new_tensor(chosen)[:, None]
            mask = torch.cat([mask, torch.ones_like(tokens)], dim=1)
        return completions

    def _pad(self, prompts: Sequence[Sequence[int]]) -> tuple[torch.Tensor, torch.Tensor]:
        """Tokens and their mask, padded on the left."""
        if not len(prompts) or not all(
            isinstance(p, Sequence) and not isinstance(p, str) and p for p in prompts
        ):
            raise ValueError("prompts must be one or more non-empty lists of token ids")
        size = self.config.vocab_size
        if bad := [token for prompt in prompts for token in prompt if not 0 <= token < size]:
            raise ValueError(f"token id {bad[0]} is outside the vocabulary of {size}: check the tokenizer")
        width = max(map(len, prompts))
        padded = torch.tensor([[-1] * (width - len(p)) + list(p) for p in prompts], device=self.group.device)
        return padded.clamp(min=0), (padded >= 0).long()

    def _hidden(self, tokens: torch.Tensor, mask: torch.Tensor, cache: Any) -> Any:
        positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -tokens.shape[1] :]
        # The cache goes by position because its keyword differs between transformers releases.
        return self._model.model(
            tokens, mask, positions, cache, use_cache=cache is not None
        ).last_hidden_state

    def _sample(self, logits: torch.Tensor, temperature: float, random: torch.Generator | None) -> list[int]:
        """The Gumbel-max trick: ranks exchange only their best candidates, so they cannot disagree."""
        if temperature:
            noise = logits.new_empty(len(logits), self.config.vocab_size).exponential_(generator=random)
            logits = logits - temperature * noise[:, self._vocab].log()
        table = logits.new_zeros(2, self.group.world_size, len(logits), dtype=torch.float64)
        scores, tokens = table[:, self.group.rank]
        if logits.shape[1]:
            scores[:], tokens[:] = logits.max(dim=1)
            tokens += self._vocab.start
        else:
            scores[:] = -math.inf
        scores, tokens = self.group.all_reduce(table).cpu()
        self.group.check()
        if scores.isnan().any():
            raise FloatingPointError("the logits hold NaN: the weights have diverged, or were never synced")
        return [int(token) for token in tokens.gather(0, scores.argmax(dim=0, keepdim=True))[0]]
