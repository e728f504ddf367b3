"""The penalties of OpenAI's API, as a logits processor."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from hvd.base.transfers import to_device


@dataclass(frozen=True)
class Penalties:
    """Only the output's tokens count, and not the prompt's."""

    prompt_length: int
    presence: float
    frequency: float
    bias: Mapping[int, float]

    def __call__(self, ids: Tensor, scores: Tensor) -> Tensor:
        output, device = ids[:, self.prompt_length :], scores.device
        counts = torch.zeros_like(scores).scatter_add_(1, output, scores.new_ones(output.shape))
        scores = scores - self.frequency * counts - self.presence * (counts > 0)
        if self.bias:
            values = torch.tensor([*self.bias.values()]).to(device, non_blocking=True)
            scores[:, to_device([*self.bias], device)] += values
        return scores
