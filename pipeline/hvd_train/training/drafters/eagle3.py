"""The head as a Lightning module, trained by EAGLE3's training-time test."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from hvd.drafters.eagle3.config import HeadConfig, default_layers
from hvd.drafters.eagle3.head import Eagle3Head, weight_shapes
from hvd.targets.lean.attention import masked_attention
from hvd_train.common.config import HeadTrainingConfig
from hvd_train.training.drafters.examples import Features
from hvd_train.training.drafters.module import DrafterTraining, Frozen, Predict, trainable


def head_config(
    target: Any, sizes: dict[str, Any], vocabulary: int, layers: list[int] | None
) -> HeadConfig:
    return HeadConfig(
        **sizes,
        # The next token reaches the head only through its values, so they get the full width.
        num_key_value_heads=target.num_attention_heads,
        draft_vocab_size=vocabulary,
        target_layers=layers or default_layers(target.num_hidden_layers),
    )


def unroll(
    head: Eagle3Head, tokens: Tensor, features: Tensor, outputs: int, steps: int
) -> list[Tensor]:
    """The logits that drafting would give at each depth, were all drafted tokens right.

    Row i of step r predicts output token i + r + 1. It sees the committed rows up to its own, and
    its own row of each earlier step: just what a node of that depth sees in a tree.
    """
    device = features.device
    positions = torch.arange(len(features), device=device)
    states = head.fuse(features)
    inputs = head.inputs(tokens[1:-1], states)
    memory = [head.keys_and_values(inputs, positions)]

    first = len(features) - (outputs - 1)  # the prompt's rows give only keys and values
    sees = [positions <= positions[first:, None]]
    inputs, states, positions = inputs[first:], states[first:], positions[first:]
    logits = []
    for step in range(min(steps, outputs - 1)):
        rows = outputs - 1 - step
        if step:
            states, positions = states[:rows], positions[:rows] + 1
            inputs = head.inputs(tokens[first + 1 + step : -1], states)
            memory.append(head.keys_and_values(inputs, positions))
            sees.append(torch.eye(rows, dtype=torch.bool, device=device))
        stored = torch.cat(memory, 2).flatten(0, 1)[None]
        visible = torch.cat([part[:rows] for part in sees], 1)
        attend = masked_attention(stored, head.config.num_attention_heads, visible[None])
        attended = attend(head.queries(inputs, positions), stored)
        predicted, states = head.predict(head.finish(states, attended))
        logits.append(predicted)
    return logits


class HeadTraining(DrafterTraining):
    def __init__(
        self, config: HeadConfig, settings: HeadTrainingConfig, features: Features, frozen: Frozen
    ) -> None:
        super().__init__(weight_shapes(config), settings, features, frozen)
        self._config = config

    def published_tensors(self) -> dict[str, Tensor]:
        ids = self._frozen.ids.cpu()
        is_drafted = torch.zeros(self._config.vocab_size, dtype=torch.bool).index_fill_(
            0, ids, True
        )
        return {
            **super().published_tensors(),
            "d2t": ids - torch.arange(len(ids)),
            "t2d": is_drafted,
        }

    def _initial(self, name: str, shape: tuple[int, ...]) -> Tensor:
        if name != "lm_head":
            return super()._initial(name, shape)
        # The target's rows already say which tokens are alike.
        rows = self._frozen.output_layer[self._frozen.ids].float().cpu()
        rows = rows - rows.mean(0)
        return 2 * rows / float(rows.norm(dim=1).mean())

    def _predictor(self, weights: dict[str, Tensor]) -> Predict:
        head = Eagle3Head(self._config, weights, trainable)

        def predict(tokens: Tensor, features: Tensor, outputs: int) -> Iterator[Any]:
            steps = unroll(head, tokens, features, outputs, self._settings.steps_ahead)
            for ahead, logits in enumerate(steps, 1):
                yield logits, torch.arange(ahead, outputs, device=logits.device)

        return predict
