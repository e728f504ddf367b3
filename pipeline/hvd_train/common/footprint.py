"""A model's size, from its config alone, and the room that this machine has for it."""

from dataclasses import dataclass
from typing import Any, Self

import psutil
import torch

from hvd.targets.loading import DTYPES, count_parameters

GB = 2**30


@dataclass(frozen=True)
class Footprint:
    parameters: int
    bytes_per_number: int
    kv_bytes_per_token: int
    hidden_size: int
    attention_width: int  # of all layers' query heads together

    @classmethod
    def of(cls, config: Any, dtype: str) -> Self:
        text, size = config.get_text_config(), DTYPES[dtype].itemsize
        heads = getattr(text, "num_attention_heads", 1)
        kv_heads = getattr(text, "num_key_value_heads", None) or heads
        head_dim = getattr(text, "head_dim", None) or text.hidden_size // heads
        kv_numbers = 2 * text.num_hidden_layers * kv_heads * head_dim
        width = text.num_hidden_layers * heads * head_dim
        return cls(count_parameters(config), size, kv_numbers * size, text.hidden_size, width)

    @property
    def weight_bytes(self) -> int:
        return self.parameters * self.bytes_per_number

    def bytes_needed(self, device: torch.device, tokens: int) -> int:
        """On a CPU, the packed weights are a second copy."""
        copies = 2 if device.type == "cpu" else 1
        return copies * self.weight_bytes + tokens * self.kv_bytes_per_token


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    return psutil.virtual_memory().available
