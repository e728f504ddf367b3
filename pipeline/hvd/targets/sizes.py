"""How much memory a target takes while it decodes, beside its weights."""

from dataclasses import dataclass
from typing import Any, Self

import torch

from hvd.base.constants import LARGEST_TREE
from hvd.targets.interface import Block, Target
from hvd.targets.lean.session import LeanTarget
from hvd.targets.masked import MaskedSession, MaskedTarget
from hvd.targets.native import NativeTarget
from hvd.targets.slots import PROMPT_CHUNK

_NODES_PER_ROW = 8  # in a batch, whose drafts are cut to what pays
_LOGIT_BYTES = 12  # a logit, its probability, and the noise for sampling it


@dataclass(frozen=True)
class Sizes:
    """In bytes. Only the keys and values are exact, and the rest errs on the high side."""

    token_bytes: int  # of keys and values
    activation_bytes: int  # for each token in a pass
    pair_bytes: int  # of masks and scores, for each token in a pass and each that it sees
    copy_bytes: int  # for each token seen, as a model's own attention copies a layer's keys
    node_bytes: int

    @classmethod
    def of(cls, target: Target, config: Any, dtype: torch.dtype, logit_count: int) -> Self:
        size = 4 if target.device.type == "cpu" else dtype.itemsize
        hidden, heads = _number(config, "hidden_size", 0), _number(config, "num_attention_heads", 1)
        group = heads // _number(config, "num_key_value_heads", heads)
        if isinstance(target, LeanTarget | NativeTarget):
            token, copied = target.new_memory(1).nbytes, 0
            pair = 1 if isinstance(target, NativeTarget) else size * group + 1
        else:
            head_bytes = 2 * _number(config, "head_dim", hidden // heads) * dtype.itemsize
            token = _measured(target) or _attending_layers(config) * heads // group * head_bytes
            copied = (heads + heads // group) * head_bytes
            pair = 3 * size * (heads if config._attn_implementation == "eager" else 1)
        activations = 8 * hidden + 4 * _number(config, "intermediate_size", 4 * hidden)
        return cls(token, size * activations, pair, copied, _LOGIT_BYTES * logit_count)

    @property
    def row_bytes(self) -> int:
        """What each running request adds to a pass."""
        return _NODES_PER_ROW * (self.node_bytes + self.activation_bytes)

    def pass_bytes(self, tokens: int, chunk: int | None) -> int:
        """The widest pass of a request. Without a `chunk`, the model reads its prompt at once."""
        width = min(tokens, chunk, PROMPT_CHUNK) if chunk else tokens
        pairs = min(width, PROMPT_CHUNK) * tokens  # attention over a whole prompt needs no mask
        reading = width * self.activation_bytes + pairs * self.pair_bytes + tokens * self.copy_bytes
        return reading + LARGEST_TREE * self.node_bytes


@torch.inference_mode()
def _measured(target: Target) -> int:
    """A config does not tell of layers that share or compress their keys and values."""
    if not isinstance(target, MaskedTarget):
        return 0
    session = MaskedSession(target, 1, 2, ())
    session.verify({0: Block.of([1, 1])})
    return sum(half.nbytes for halves in session.read(0).values() for half in halves)


def _attending_layers(config: Any) -> int:
    if kinds := getattr(config, "layer_types", None):
        return sum(
            kind not in ("linear_attention", "mamba", "conv", "mlp", "moe") for kind in kinds
        )
    return _number(config, "num_hidden_layers", 0) * hasattr(config, "num_attention_heads")


def _number(config: Any, name: str, usual: int) -> int:
    """Some families leave a size out, and some give one for each layer."""
    value = getattr(config, name, None)
    return (max(value) if isinstance(value, list | tuple) and value else value) or usual
