"""The task: finish a few sums. Anyone can check the reward."""

import re
import statistics
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.nn.utils.rnn import pad_sequence

_SUMS = [(17, 26), (38, 45), (29, 34), (56, 27)]
_SAMPLES = 6
NEW_TOKENS = 4


class Rollout(NamedTuple):
    prompt: list[int]
    completion: list[int]
    reward: float
    advantage: float  # over the other samples for its prompt


def batch(rollouts: Sequence[Rollout]) -> dict[str, torch.Tensor]:
    """Padded on the right, which needs no mask: nothing that counts can attend to it."""
    tokens = [torch.tensor(r.prompt + r.completion) for r in rollouts]
    weights = [torch.tensor([0.0] * len(r.prompt) + [r.advantage] * len(r.completion)) for r in rollouts]
    return {
        "tokens": pad_sequence(tokens, batch_first=True),
        "advantages": pad_sequence(weights, batch_first=True),
        "prompt_lengths": torch.tensor([len(r.prompt) for r in rollouts]),
        "rewards": torch.tensor([r.reward for r in rollouts]),
    }


def reward(text: str, answer: int) -> float:
    """1 for starting with the right number. Others earn up to 0.25, more the nearer they are."""
    if not (number := re.match(r"\s*([0-9]+)", text)):
        return 0.0
    miss = abs(int(number[1]) - answer)
    return 0.25 / miss if miss else 1.0


class Sums:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._prompts: list[list[int]] = [tokenizer.encode(f"{a} + {b} =") for a, b in _SUMS]
        self.probe: list[int] = tokenizer.encode("The sum of 12 and 30 is 42.")
        self.prompts = [prompt for prompt in self._prompts for _ in range(_SAMPLES)]

    def score(self, completions: list[list[int]]) -> list[Rollout]:
        rollouts = []
        for index, (prompt, terms) in enumerate(zip(self._prompts, _SUMS, strict=True)):
            samples = completions[index * _SAMPLES : (index + 1) * _SAMPLES]
            rewards = [reward(self._tokenizer.decode(sample), sum(terms)) for sample in samples]
            mean = statistics.fmean(rewards)
            rollouts += [Rollout(prompt, s, r, r - mean) for s, r in zip(samples, rewards, strict=True)]
        return rollouts
