"""Trains the acceptance predictor: a token's chance, given that the target accepts its parent."""

from pathlib import Path
from typing import Any

import lightning
import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from hvd.base.errors import HVDError
from hvd.cache.candidates import CANDIDATE_FEATURES
from hvd_train.common.config import AcceptanceConfig, Config
from hvd_train.common.progress import progress
from hvd_train.training.dataset import Batch, Candidates, Epochs
from hvd_train.training.network import FeatureNetwork
from hvd_train.training.quality import SCORING_BATCH
from hvd_train.training.trainer import make_trainer

_STEPS_PER_EPOCH = 256
_SMALLEST_BATCH = 512
_WARM_UP_SHARE = 0.05
_WEIGHT_DECAY = 0.05


class AcceptanceTraining(lightning.LightningModule):
    def __init__(self, network: FeatureNetwork, config: AcceptanceConfig, rows: int) -> None:
        super().__init__()
        self.network = network
        self._config = config
        self._seen, self._in_all = 0, rows * config.epochs
        self.save_hyperparameters(config.model_dump())

    def training_step(self, batch: Batch, index: int) -> Tensor:
        # The rate falls to nothing, or the last batches' noise would stay in the calibration.
        done = (self._seen + len(batch[1]) / 2) / self._in_all
        self._seen += len(batch[1])
        for group in self.trainer.optimizers[0].param_groups:
            group["lr"] = self._config.learning_rate * min(done / _WARM_UP_SHARE, 1 - done)
        return self._loss(batch, "train_loss")

    def validation_step(self, batch: Batch, index: int) -> None:
        self._loss(batch, "validation_loss")

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), weight_decay=_WEIGHT_DECAY)

    def _loss(self, batch: Batch, name: str) -> Tensor:
        features, accepted = batch
        loss = binary_cross_entropy_with_logits(self.network(features), accepted)
        self.log(name, loss, on_step=False, on_epoch=True, batch_size=len(accepted))
        return loss


def train_acceptance(
    config: Config, output: Path, folder: Path
) -> tuple[FeatureNetwork, dict[str, Any]]:
    """On one device: its rows are a bounded sample. Also returns its last losses."""
    settings, seed = config.train.acceptance, config.train.seed
    training, validation = (
        Candidates(output / "replay" / "candidates", split) for split in ("train", "validation")
    )
    rows = sum(len(accepted) for _, accepted in training.blocks())
    if not rows:
        raise HVDError("Too little data: no source offers a token; raise replay.candidate_tokens.")
    lightning.seed_everything(seed, verbose=False)
    network = FeatureNetwork(len(CANDIDATE_FEATURES), 2, settings.hidden_size)
    network.fit_scaling(features for features, _ in training.blocks())
    epochs = Epochs(training, max(_SMALLEST_BATCH, rows // _STEPS_PER_EPOCH), seed)
    options = {"max_epochs": settings.epochs, "enable_checkpointing": False}
    with (
        make_trainer(config, folder, "acceptance", options, logs="acceptance") as trainer,
        progress("train (acceptance)", rows * settings.epochs) as epochs.advance,
    ):
        module = AcceptanceTraining(network, settings, rows)
        trainer.fit(module, epochs, Epochs(validation, SCORING_BATCH))
    losses = {name: float(loss) for name, loss in trainer.callback_metrics.items()}
    if not all(weight.isfinite().all() for weight in network.parameters()):
        raise HVDError("Training diverged; lower train.acceptance.learning_rate.")
    return network.cpu(), {"rows": rows, **losses}
