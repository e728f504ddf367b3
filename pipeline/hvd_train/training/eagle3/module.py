"""The head as a Lightning module, trained by EAGLE3's training-time test."""

from collections.abc import Sequence
from itertools import chain
from typing import Any

import lightning
import torch
from torch import Tensor, nn
from torch.nn.functional import dropout, linear
from transformers.optimization import get_linear_schedule_with_warmup

from hvd.drafters.eagle3.config import HeadConfig
from hvd.drafters.eagle3.head import Eagle3Head, weight_shapes
from hvd.targets.lean.attention import masked_attention
from hvd.targets.lean.linear import Linear
from hvd_train.common.config import HeadTrainingConfig
from hvd_train.training.eagle3.examples import Example, Features
from hvd_train.training.eagle3.muon import Muon

STEP_WEIGHT = 0.8  # each step further ahead counts this much less
_WARM_UP_SHARE = 0.05
_FEATURE_DROPOUT = 0.1
_WEIGHT_DECAY = 0.1
_GRADIENT_NORM = 0.5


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


class HeadTraining(lightning.LightningModule):
    def __init__(
        self,
        config: HeadConfig,
        settings: HeadTrainingConfig,
        features: Features,
        frozen: dict[str, Tensor],
    ) -> None:
        """`frozen` has the target's embed_tokens and lm_head, target_ids, and feature_scale."""
        super().__init__()
        self.automatic_optimization = False
        self.save_hyperparameters(settings.model_dump())
        self._config, self._settings, self._features = config, settings, features
        self._frozen = frozen
        self._names = list(weight_shapes(config))
        self.weights = nn.ParameterList(
            _initial(name, shape, frozen) for name, shape in weight_shapes(config).items()
        )
        ids = frozen["target_ids"]
        self._draft_index = ids.new_full((config.vocab_size,), -1)
        self._draft_index[ids] = torch.arange(len(ids), device=ids.device)

    def published_weights(self) -> dict[str, Tensor]:
        weights = {name: weight.detach().cpu() for name, weight in self._named().items()}
        weights["fc"] = weights["fc"] * self._frozen["feature_scale"].cpu()
        return weights

    def training_step(self, batch: list[Example], index: int) -> None:
        torch.manual_seed(self._settings.seed + self.global_step)  # a resumed run drops the same
        loss, accuracy = self._score(batch)
        self.log_dict({"train_loss": loss, "train_accuracy": accuracy}, batch_size=len(batch))
        self.zero_grad()
        self.manual_backward(loss)
        nn.utils.clip_grad_norm_(self.parameters(), _GRADIENT_NORM)
        steppers: Any = self.optimizers(), self.lr_schedulers()
        for stepper in chain(*steppers):
            stepper.step()

    def validation_step(self, batch: list[Example], index: int) -> None:
        loss, accuracy = self._score(batch)
        self.log_dict({"held_out_loss": loss, "held_out_accuracy": accuracy}, batch_size=len(batch))

    def configure_optimizers(self) -> Any:
        """Muon learns the layer in far fewer steps than AdamW, which matters on little data."""
        named = self._named()
        matrices = [named.pop(name) for name in self._names if name == "fc" or "_proj" in name]
        rate, steps = self._settings.learning_rate, int(self.trainer.estimated_stepping_batches)
        optimizers = [
            Muon(matrices, self._frozen["embed_tokens"].dtype, lr=rate, weight_decay=_WEIGHT_DECAY),
            torch.optim.AdamW(named.values(), rate, betas=(0.9, 0.95), weight_decay=0),
        ]
        warm_up = int(_WARM_UP_SHARE * steps)
        return optimizers, [
            get_linear_schedule_with_warmup(it, warm_up, steps) for it in optimizers
        ]

    def transfer_batch_to_device(self, batch: Any, device: torch.device, loader: int) -> Any:
        return batch  # the examples keep their cached features on the host

    def _named(self) -> dict[str, Tensor]:
        return dict(zip(self._names, self.weights, strict=True))

    def _score(self, batch: list[Example]) -> tuple[Tensor, Tensor]:
        """Cross-entropy with the target's distribution, and how often the first guess is right."""
        dtype = self._frozen["embed_tokens"].dtype  # the master weights stay in float32
        weights = {name: weight.to(dtype) for name, weight in self._named().items()}
        head = Eagle3Head(self._config, {**self._frozen, **weights}, _trainable)
        loss, right = torch.zeros(2, device=self.device)
        for example in batch:
            features = self._features.of(example) * self._frozen["feature_scale"]
            features = dropout(features, _FEATURE_DROPOUT, self.training).to(dtype)
            labels = self._draft_index[example.top_ids.to(self.device)]
            # Where the head cannot write the target's choice, there is nothing to learn.
            soft = example.top_probs.to(self.device) * (labels >= 0) * (labels[:, :1] >= 0)
            soft = soft / soft.sum(1, keepdim=True).clamp(min=1e-9)
            tokens = example.tokens.to(self.device)
            steps = unroll(head, tokens, features, len(labels), self._settings.steps_ahead)
            for step, logits in enumerate(steps):
                logs = logits.log_softmax(1, torch.float32).gather(
                    1, labels[step + 1 :].clamp(min=0)
                )
                loss = loss - STEP_WEIGHT**step * (logs * soft[step + 1 :]).sum()
            right = right + (steps[0].argmax(1) == labels[1:, 0]).sum()
        rows = sum(len(example.top_ids) - 1 for example in batch)
        return loss / rows, right / rows


def _trainable(weights: Sequence[Tensor]) -> Linear:
    joined = torch.cat(list(weights))
    return lambda inputs: linear(inputs, joined)


def _initial(name: str, shape: tuple[int, ...], frozen: dict[str, Tensor]) -> nn.Parameter:
    if len(shape) == 1:
        return nn.Parameter(torch.ones(shape))
    if name == "lm_head":
        # The target's rows already say which tokens are alike.
        rows = frozen["lm_head"].float().cpu()
        rows = rows - rows.mean(0)
        return nn.Parameter(2 * rows / rows.norm(dim=1).mean())
    return nn.Parameter(torch.randn(shape) * 0.5 / shape[1] ** 0.5)
