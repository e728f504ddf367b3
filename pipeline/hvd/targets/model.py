"""A transformers model, made ready for decoding."""

import sys
import weakref
from collections.abc import Sequence
from functools import cached_property
from numbers import Integral
from typing import Any

import torch

from hvd.base.errors import HVDError
from hvd.base.transfers import to_device
from hvd.requests.rules import GREEDY, Decoding, Rules, configured_rules
from hvd.targets.interface import Block, Target
from hvd.targets.lean.fixed import FixedTarget
from hvd.targets.lean.int8 import check_quantize, is_int8, quantized_copy
from hvd.targets.lean.model import is_supported
from hvd.targets.lean.originals import is_original
from hvd.targets.lean.session import LeanTarget
from hvd.targets.limits import rotation_switch
from hvd.targets.loading import context_limit
from hvd.targets.native import NativeTarget
from hvd.targets.probes import probed_taps
from hvd.targets.select import make_target
from hvd.targets.sizes import Sizes
from hvd.targets.stock import StockTarget

_SAMPLED = 64  # numbers of each weight, to tell models apart
_MOST_NEW_TOKENS = 2**30  # as good as no limit, and lengths still fit the kernels' integers


class Model:
    """It keeps the stock model alive only where it runs through that model's own forward pass."""

    def __init__(self, stock: Any, only_drafts: bool = False, quantize: str | None = None) -> None:
        if not isinstance(stock, torch.nn.Module) or not hasattr(stock, "generation_config"):
            raise HVDError(
                f"Expected a transformers causal language model, not {type(stock).__name__}; "
                "load one with AutoModelForCausalLM, or use Decoder.from_pretrained."
            )
        loaded: Any = stock
        self.config = loaded.config.get_text_config()
        self._stock, self._generation_config = weakref.ref(loaded), loaded.generation_config
        if quantize is not None:
            check_quantize(quantize, loaded.device)
        running = quantized_copy(loaded) if quantize and not is_int8(loaded) else loaded
        self.dtype: torch.dtype = running.dtype
        self.stock_dtype: torch.dtype = loaded.dtype
        self.quantize = "int8" if is_int8(running) else None
        self.target = target = make_target(running, only_drafts)
        self._embedding: torch.Tensor = loaded.get_input_embeddings().weight.detach()
        self.vocabulary, self.width = self._embedding.shape
        lean = target.model if isinstance(target, LeanTarget | NativeTarget) else None
        # From final hidden states to logits. A packed copy is shared, and not made twice.
        self.output_layer = lean.output_layer if lean else running.get_output_embeddings()
        self.logit_count: int = self.config.vocab_size if lean else _count_logits(target)
        # Whether it can forget committed tokens, which a recurrent state cannot.
        self.rewinds = (
            target.own_pass.only_attends if isinstance(target, StockTarget) else bool(target.drafts)
        )
        self._sample = _weight_sample(loaded) if lean or running is not loaded else None

    @property
    def generation_config(self) -> Any:
        """The owner may replace it."""
        if (stock := self._stock()) is not None:
            self._generation_config = stock.generation_config
        return self._generation_config

    @cached_property
    def embedding(self) -> torch.Tensor:
        """For drafters. An int8 model widens its own only when one asks."""
        return self._embedding.to(self.dtype) if self.quantize else self._embedding

    @cached_property
    def key_taps(self) -> tuple[int, ...]:
        """The layers whose states make the keys for retrieval, if it has any.

        The middle state adds a point of accuracy to the final one's.
        """
        layers = getattr(self.config, "num_hidden_layers", 0)
        if isinstance(self.target, LeanTarget | NativeTarget):
            return layers // 2, layers
        return probed_taps(self.target, (layers // 2, layers), self.width)

    @cached_property
    def sizes(self) -> Sizes:
        return Sizes.of(self.target, self.config, self.dtype, self.logit_count)

    def check_unpatched(self) -> None:
        """Our pass would ignore a later patch. An int8 model is a copy, which none can mean."""
        stock = self._stock()
        if self._sample is not None and not self.quantize and stock and not is_original(stock):
            raise HVDError(
                "The model has got a hook or another forward since this decoder was made; "
                "make a new Decoder, which will run the model's own forward pass."
            )

    def stands_for(self, stock: Any) -> bool:
        """The lean pass may hold a copy of the weights, which later changes do not reach."""
        if self._sample is None:  # an adapter's wrapper generates through the model inside it
            ours = self._stock()
            return ours is not None and stock in ours.modules()
        return is_supported(stock) and torch.equal(_weight_sample(stock), self._sample)

    def capture(self, tokens: int, taps: Sequence[int] = ()) -> None:
        if isinstance(self.target, FixedTarget):
            self.target.capture(tokens, taps)

    def release(self) -> None:
        """Gives back the memory that the target keeps between requests."""
        if isinstance(self.target, FixedTarget):
            self.target.release()

    def room_after(self, length: int) -> int:
        """How many tokens can follow. Like `generate`, only a table of positions sets an end."""
        if getattr(self.config, "rope_parameters", None):
            return sys.maxsize
        return context_limit(self.config) + 1 - length

    def rules_for(
        self, prompt: Sequence[int], max_new_tokens: int, decoding: Decoding = GREEDY
    ) -> Rules:
        longest, ids = self.longest(prompt, max_new_tokens), to_device(prompt, self.target.device)
        return configured_rules(self.generation_config, decoding, ids, longest, self.logit_count)

    def longest(self, prompt: Sequence[int], max_new_tokens: int) -> int:
        """Checks the request, and returns the length at which it ends."""
        if not isinstance(max_new_tokens, Integral) or max_new_tokens < 1:
            raise HVDError(f"max_new_tokens is {max_new_tokens!r}; give a whole number from 1 up.")
        if not prompt:
            raise HVDError("The prompt is empty; give at least one token.")
        if len(prompt) > (limit := context_limit(self.config)):
            raise HVDError(
                f"The prompt has {len(prompt)} tokens, but the model's context holds {limit}; "
                "shorten it."
            )
        if min(prompt) < 0 or max(prompt) >= self.vocabulary:
            raise HVDError(
                f"The prompt has token ids outside 0 to {self.vocabulary - 1}; "
                "encode it with this model's tokenizer."
            )
        most = min(int(max_new_tokens), self.room_after(len(prompt)), _MOST_NEW_TOKENS)
        switch = rotation_switch(self.config)
        if switch and len(prompt) <= switch < len(prompt) + most - 1:
            raise HVDError(
                f"This model changes its position encoding after {switch} tokens, which HVD cannot "
                f"follow within a request; lower max_new_tokens to {switch + 1 - len(prompt)}."
            )
        return len(prompt) + most


@torch.inference_mode()
def _count_logits(target: Target) -> int:
    """Neither the config nor the embedding tells: some models read tokens that they never write."""
    return target.open(1, 2).verify({0: Block.of([1, 1])})[0].logits.shape[1]


def _weight_sample(stock: Any) -> torch.Tensor:
    flat = (weight.detach().flatten() for weight in stock.parameters())
    return torch.cat([row[:: len(row) // _SAMPLED | 1] for row in flat]).cpu().view(torch.uint8)
