"""What the Lightning modules of all drafters share: their loss, optimisers and saved weights."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from itertools import chain
from typing import Any, NamedTuple

import lightning
import torch
from torch import Tensor, nn
from torch.nn.functional import dropout, linear
from transformers.optimization import get_linear_schedule_with_warmup

from hvd.drafters.weights import Shapes
from hvd.targets.lean.linear import Linear
from hvd_train.common.config import HeadTrainingConfig
from hvd_train.training.drafters.examples import Example, Features
from hvd_train.training.drafters.muon import Muon

STEP_WEIGHT = 0.8  # each step further ahead counts this much less
_WARM_UP_SHARE = 0.05
_FEATURE_DROPOUT = 0.1
_WEIGHT_DECAY = 0.1
_GRADIENT_NORM = 0.5

# From an example's tokens, features and number of outputs. For each step ahead, it gives logits
# that begin with the draft vocabulary's, and the output token that each of their rows predicts.
Predict = Callable[[Tensor, Tensor, int], Iterable[tuple[Tensor, Tensor]]]


class Frozen(NamedTuple):
    embedding: Tensor  # the target's, in the dtype of training
    output_layer: Tensor  # the target's
    ids: Tensor  # of the draft vocabulary
    feature_scale: Tensor


class DrafterTraining(lightning.LightningModule, ABC):
    def __init__(
        self, shapes: Shapes, settings: HeadTrainingConfig, features: Features, frozen: Frozen
    ) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.save_hyperparameters(settings.model_dump())
        self._settings, self._features, self._frozen = settings, features, frozen
        self._names = list(shapes)
        self.weights = nn.ParameterList(self._initial(*pair) for pair in shapes.items())
        self._draft_index = frozen.ids.new_full((len(frozen.embedding),), -1)
        self._draft_index[frozen.ids] = torch.arange(len(frozen.ids), device=frozen.ids.device)

    @abstractmethod
    def _predictor(self, weights: dict[str, Tensor]) -> Predict: ...

    def published_tensors(self) -> dict[str, Tensor]:
        weights = {name: weight.detach().cpu() for name, weight in self._named().items()}
        weights["fc"] = weights["fc"] * self._frozen.feature_scale.cpu()
        return {f"{name}.weight": weight.to(torch.bfloat16) for name, weight in weights.items()}

    def training_step(self, batch: list[Example], index: int) -> None:
        torch.manual_seed(self._settings.seed + self.global_step)  # a resumed run draws the same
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
        """Muon learns the layers in far fewer steps than AdamW, which matters on little data."""
        named = self._named()
        matrices = [named.pop(name) for name in self._names if name == "fc" or "_proj" in name]
        rate, steps = self._settings.learning_rate, int(self.trainer.estimated_stepping_batches)
        optimizers = [
            Muon(matrices, self._frozen.embedding.dtype, lr=rate, weight_decay=_WEIGHT_DECAY),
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

    def _initial(self, name: str, shape: tuple[int, ...]) -> Tensor:
        return torch.ones(shape) if len(shape) == 1 else torch.randn(shape) * 0.5 / shape[1] ** 0.5

    def _score(self, batch: list[Example]) -> tuple[Tensor, Tensor]:
        """Cross-entropy with the target's distribution, and how often the first guess is right."""
        frozen = self._frozen
        dtype = frozen.embedding.dtype  # the master weights stay in float32
        weights = {name: weight.to(dtype) for name, weight in self._named().items()}
        predict = self._predictor(
            weights | {"embed_tokens": frozen.embedding, "target_ids": frozen.ids}
        )
        (loss, right), rows = torch.zeros(2, device=self.device), 0
        for example in batch:
            features = self._features.of(example) * frozen.feature_scale
            features = dropout(features, _FEATURE_DROPOUT, self.training).to(dtype)
            labels = self._draft_index[example.top_ids.to(self.device)]
            # Where the target's choice is outside the draft vocabulary, nothing is learnt.
            soft = example.top_probs.to(self.device) * (labels >= 0) * (labels[:, :1] >= 0)
            soft = soft / soft.sum(1, keepdim=True).clamp(min=1e-9)
            steps = predict(example.tokens.to(self.device), features, len(labels))
            for step, (logits, at) in enumerate(steps):
                logs = logits.log_softmax(1, torch.float32).gather(1, labels[at].clamp(min=0))
                loss = loss - STEP_WEIGHT**step * (logs * soft[at]).sum()
                if not step:
                    right, rows = right + (logits.argmax(1) == labels[at, 0]).sum(), rows + len(at)
        return loss / rows, right / rows


def trainable(weights: Sequence[Tensor]) -> Linear:
    joined = torch.cat(list(weights))
    return lambda inputs: linear(inputs, joined)
