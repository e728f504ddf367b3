"""Trains the payoff predictor on the replayed states."""

from pathlib import Path

import lightning
import safetensors.torch
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import Tensor
from torch.nn.functional import mse_loss

from hvd.base.errors import HVDError
from hvd.bundle.manifest import ACCEPTANCE_WEIGHTS, WEIGHTS
from hvd.cache.features import FEATURE_NAMES
from hvd_train.common.config import Config, TrainConfig
from hvd_train.common.files import write_json
from hvd_train.common.progress import note, progress
from hvd_train.training.acceptance import train_acceptance
from hvd_train.training.dataset import Batch, Epochs, States, ignore
from hvd_train.training.network import FeatureNetwork
from hvd_train.training.quality import (
    SCORING_BATCH,
    precision_and_recall,
    predictor_quality,
    selection_counts,
)
from hvd_train.training.trainer import make_trainer

_STEPS_PER_EPOCH = 64
_SMALLEST_BATCH, _PAPER_BATCH = 64, 65_536


class PayoffTraining(lightning.LightningModule):
    def __init__(self, network: FeatureNetwork, config: TrainConfig) -> None:
        super().__init__()
        self.network = network
        self._config = config
        self._counts: list[Tensor] = []
        self.save_hyperparameters(config.model_dump())

    def training_step(self, batch: Batch, index: int) -> Tensor:
        # Every process draws the same batches and takes its share, so all take as many steps.
        ranks = self.trainer.world_size
        mine = slice(self.global_rank % len(batch[1]), None, ranks)
        features, accepted = batch[0][mine], batch[1][mine]
        loss = mse_loss(self.network(features), accepted)
        self.log("train_loss", loss, on_step=False, on_epoch=True, batch_size=len(accepted))
        return loss

    def validation_step(self, batch: Batch, index: int) -> None:
        features, accepted = batch
        predicted = self.network(features)
        self.log("validation_loss", mse_loss(predicted, accepted), batch_size=len(accepted))
        self._counts.append(selection_counts(predicted, accepted, self._config.threshold))

    def on_validation_epoch_end(self) -> None:
        rates = precision_and_recall(*torch.stack(self._counts).sum(0).tolist())
        self.log_dict({f"validation_{name}": rate for name, rate in rates.items()})
        self._counts.clear()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), self._config.learning_rate)


def scaled_batch_size(states: int) -> int:
    """The paper's batch would give small data a handful of steps in all."""
    return min(_PAPER_BATCH, max(_SMALLEST_BATCH, states // _STEPS_PER_EPOCH))


def train_predictor(config: Config, output: Path, folder: Path) -> None:
    settings = config.train
    training, validation = (
        States(output / "replay", "train"),
        States(output / "replay", "validation"),
    )
    count = _count_states(training, validation, settings.threshold)

    lightning.seed_everything(settings.seed, verbose=False)
    network = FeatureNetwork(len(FEATURE_NAMES), settings.hidden_layers, settings.hidden_size)
    network.fit_scaling(features for features, _ in training.blocks())
    module = PayoffTraining(network, settings)
    best = ModelCheckpoint(folder, "best", "validation_loss", save_weights_only=True)
    epochs = Epochs(training, settings.batch_size or scaled_batch_size(count), settings.seed)
    options = {"max_epochs": settings.epochs, "callbacks": [best], **settings.trainer}
    with (
        make_trainer(config, folder, "predictor", options) as trainer,
        progress("train", count * settings.epochs) as epochs.advance,
    ):
        if not trainer.is_global_zero:
            epochs.advance = ignore
        trainer.fit(module, epochs, Epochs(validation, SCORING_BATCH))
    if not trainer.is_global_zero:
        return
    if not best.best_model_path:
        raise HVDError("Training ended before any validation; check train.trainer.")
    checkpoint = torch.load(folder / "best.ckpt", "cpu", weights_only=True)
    module.cpu().load_state_dict(checkpoint["state_dict"])
    with torch.no_grad():
        if not network(network.highest.expm1()).square().isfinite():
            raise HVDError("Training diverged; lower train.learning_rate.")
    (folder / WEIGHTS).write_bytes(safetensors.torch.save(network.state_dict()))
    quality = predictor_quality(network, validation, settings.threshold)
    acceptance, losses = train_acceptance(config, output, folder)
    (folder / ACCEPTANCE_WEIGHTS).write_bytes(safetensors.torch.save(acceptance.state_dict()))
    metrics = {"best_epoch": checkpoint["epoch"], "validation": quality, "acceptance": losses}
    write_json(folder / "metrics.json", {"format_version": 1, **metrics})
    note(
        f"train: on validation, precision {quality['precision']:.2f} and recall "
        f"{quality['recall']:.2f} at {settings.threshold:g} accepted tokens"
    )


def _count_states(training: States, validation: States, threshold: float) -> int:
    count = paying = 0
    for _, labels in training.blocks():
        count += len(labels)
        paying += int((labels >= threshold).sum())
    if not paying:
        raise HVDError(
            f"No positive labels: no cache draft in the training traces has {threshold:g} tokens "
            "accepted; add prompts, raise traces.max_new_tokens or lower train.threshold."
        )
    if not any(len(labels) for _, labels in validation.blocks()):
        raise HVDError("Too little data: the validation traces meet no cache draft; add prompts.")
    return count
