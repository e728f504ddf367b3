"""A DFlash drafter as a Lightning module. It learns from blocks at random places of a trace."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import linear

from hvd.drafters.block.config import BlockConfig
from hvd.drafters.block.model import BlockModel, weight_shapes
from hvd.targets.lean.attention import masked_attention
from hvd_train.common.config import HeadTrainingConfig
from hvd_train.training.drafters.examples import Example, Features
from hvd_train.training.drafters.module import DrafterTraining, Frozen, Predict, trainable

_TAPS = 5  # as in the published drafters
_RARE_TOKENS = 512  # drawn for each batch, they stand for all outside the draft vocabulary


def block_config(
    target: Any,
    sizes: dict[str, Any],
    settings: HeadTrainingConfig,
    examples: Sequence[Example],
    layers: list[int] | None,
) -> BlockConfig:
    count, tokens = target.num_hidden_layers, torch.cat([example.tokens for example in examples])
    spread = np.linspace(min(2, count), max(1, count - 2), _TAPS).round().astype(int)
    return BlockConfig(
        **sizes,
        num_key_value_heads=getattr(target, "num_key_value_heads", None),
        num_hidden_layers=settings.layers,
        num_target_layers=count,
        block_size=settings.block_size,
        mask_token_id=int(tokens.bincount(minlength=target.vocab_size).argmin()),
        target_layers=layers or np.unique(spread).tolist(),
    )


def blocks_at(model: BlockModel, tokens: Tensor, features: Tensor, starts: Tensor) -> Tensor:
    """The states that drafting would give, were the token at each of `starts` the root."""
    config, positions = model.config, torch.arange(len(features), device=features.device)
    context = model.context(features, positions).chunk(config.num_hidden_layers)
    owners = starts.repeat_interleave(config.block_size)[:, None]
    visible = torch.cat([positions < owners, owners == owners.T], 1)

    def attend(layer: int, queries: Tensor, new: Tensor) -> Tensor:
        stored = torch.cat([context[layer], new], 1)[None]
        return masked_attention(stored, config.num_attention_heads, visible[None])(
            queries[None], stored
        )

    return model.run(tokens[starts], starts, attend)


class BlockTraining(DrafterTraining):
    def __init__(
        self, config: BlockConfig, settings: HeadTrainingConfig, features: Features, frozen: Frozen
    ) -> None:
        super().__init__(weight_shapes(config), settings, features, frozen)
        self._config = config

    def _initial(self, name: str, shape: tuple[int, ...]) -> Tensor:
        if name != "norm":
            return super()._initial(name, shape)
        rows = self._frozen.output_layer[self._frozen.ids].float().cpu()
        return torch.full(shape, 2 / float((rows - rows.mean(0)).norm(dim=1).mean()))

    def _predictor(self, weights: dict[str, Tensor]) -> Predict:
        """The softmax is estimated from a sample, as the whole output layer would dominate."""
        frozen, rare = self._frozen, (self._draft_index < 0).nonzero().flatten()
        drawn = rare[torch.randperm(len(rare))[:_RARE_TOKENS].to(rare.device)]
        rows = frozen.output_layer[torch.cat([frozen.ids, drawn])].to(frozen.embedding.dtype)
        bias = rows.new_zeros(len(rows))
        bias[len(frozen.ids) :] = math.log(max(1, len(rare) / _RARE_TOKENS))
        model = BlockModel(self._config, weights, lambda it: linear(it, rows, bias), trainable)

        def predict(tokens: Tensor, features: Tensor, outputs: int) -> Iterator[Any]:
            """Each output token is predicted about `steps_ahead` times."""
            share = self._settings.steps_ahead / self._config.draft_tokens if self.training else 1
            roots = torch.randperm(outputs - 1)[: math.ceil(share * outputs)].to(tokens.device)
            states = blocks_at(model, tokens, features, roots + len(tokens) - outputs)
            for ahead, own in enumerate(states.unbind(1), 1):
                has_label = roots + ahead < outputs
                yield model.logits(own[has_label]), roots[has_label] + ahead

        return predict
