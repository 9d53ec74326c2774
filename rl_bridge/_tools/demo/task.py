"""The task: finish a few sums. Anyone can check the reward."""

import re
import statistics
from typing import Any

from .messages import Generate, Rollout

_SUMS = [(17, 26), (38, 45), (29, 34), (56, 27)]
_SAMPLES = 6
_NEW_TOKENS = 4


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

    def request(self, seed: int) -> Generate:
        return Generate([prompt for prompt in self._prompts for _ in range(_SAMPLES)], _NEW_TOKENS, seed)

    def score(self, completions: list[list[int]]) -> tuple[float, list[Rollout]]:
        """The mean reward, and each rollout's advantage over the other samples for its prompt."""
        means, rollouts = [], []
        for index, (prompt, terms) in enumerate(zip(self._prompts, _SUMS, strict=True)):
            samples = completions[index * _SAMPLES : (index + 1) * _SAMPLES]
            rewards = [reward(self._tokenizer.decode(sample), sum(terms)) for sample in samples]
            means.append(statistics.fmean(rewards))
            rollouts += [Rollout(prompt, s, r - means[-1]) for s, r in zip(samples, rewards, strict=True)]
        return statistics.fmean(means), rollouts
