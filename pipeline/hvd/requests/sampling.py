"""Sampling as a race: the token with the most probability per unit of exponential noise wins.

That draws exactly from the distribution, as `torch.multinomial` does. Each position has its own
noise, so the output depends on the seed alone, and no draft or budget can bias it. A draft model
runs the same race, and so tends to pick the same winner (Daliri et al., 2024).
"""

from collections import deque
from collections.abc import Sequence

import torch
from torch import Tensor


class Sampler:
    def __init__(
        self, vocabulary: int, device: torch.device, temperature: float, seed: int | None
    ) -> None:
        """Without a seed, it draws from torch's global generator."""
        self._vocabulary = vocabulary
        self._device = device
        self._temperature = temperature
        self._generator = None if seed is None else torch.Generator(device).manual_seed(seed)
        self._noise: deque[Tensor] = deque()  # from the next position on

    @property
    def has_own_generator(self) -> bool:
        return self._generator is not None

    def sample(self, scores: Tensor, ahead: Sequence[int]) -> Tensor:
        """From rows of scores that have their temperature already."""
        noise = torch.stack([self._noise_at(position, scores[0]) for position in ahead])
        return (scores.softmax(1) / noise).argmax(1)

    def advance(self) -> None:
        """The next token is committed."""
        self._noise.popleft()

    def guess(self, logits: Tensor, ahead: int) -> tuple[Tensor, Tensor]:
        """A draft model's token for a later position, and its lead over the others as a share."""
        speeds = (logits.float() / self._temperature).softmax(0) / self._noise_at(ahead, logits)
        fastest, token = speeds.max(0)
        return token, fastest / speeds.sum()

    def _noise_at(self, ahead: int, like: Tensor) -> Tensor:
        while len(self._noise) <= ahead:
            noise = torch.empty(self._vocabulary, dtype=torch.float32, device=self._device)
            self._noise.append(noise.exponential_(generator=self._generator))
        return self._noise[ahead][: len(like)].to(like.device)


def fresh_seed() -> int:
    """From torch's global generator, so that `torch.manual_seed` repeats a run."""
    return int(torch.randint(2**62, ()))
