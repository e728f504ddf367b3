"""Trains the payoff predictor on replayed states, and the acceptance predictor on candidates."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import lightning
import safetensors.torch
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, mse_loss
from transformers.optimization import get_linear_schedule_with_warmup

from hvd.base.errors import HVDError
from hvd.bundle.manifest import ACCEPTANCE_WEIGHTS, WEIGHTS
from hvd.cache.candidates import CANDIDATE_FEATURES
from hvd.cache.features import FEATURE_NAMES, PAPER_FEATURES
from hvd_train.common.config import Config
from hvd_train.common.corpus import TooLittleData
from hvd_train.common.files import write_json
from hvd_train.common.progress import note, progress
from hvd_train.training.dataset import Batch, Candidates, Epochs, States, ignore
from hvd_train.training.network import FeatureNetwork
from hvd_train.training.quality import SCORING_BATCH, predictor_quality
from hvd_train.training.trainer import make_trainer

_STEPS_PER_EPOCH = 64
_SMALLEST_BATCH, _PAPER_BATCH = 64, 65_536
_ACCEPTANCE_STEPS_PER_EPOCH, _SMALLEST_ACCEPTANCE_BATCH = 256, 512
_WARM_UP_SHARE = _WEIGHT_DECAY = 0.05


class PredictorTraining(lightning.LightningModule):
    def __init__(self, network: FeatureNetwork, config: Any, loss: Callable[..., Tensor]) -> None:
        super().__init__()
        self.network, self._config, self._loss = network, config, loss
        self.save_hyperparameters(config.model_dump())

    def training_step(self, batch: Batch, index: int) -> Tensor:
        # Every process draws the same batches and takes its share, so all take as many steps.
        mine = slice(self.global_rank % len(batch[1]), None, self.trainer.world_size)
        return self._logged("train_loss", batch[0][mine], batch[1][mine])

    def validation_step(self, batch: Batch, index: int) -> None:
        self._logged("validation_loss", *batch)

    def _logged(self, name: str, features: Tensor, labels: Tensor) -> Tensor:
        loss = self._loss(self.network(features), labels)
        self.log(name, loss, on_step=False, on_epoch=True, batch_size=len(labels))
        return loss


class PayoffTraining(PredictorTraining):
    validation: States

    def on_validation_epoch_end(self) -> None:
        quality = predictor_quality(self._on_host, self.validation, self._config.threshold)
        self.log_dict({f"validation_{name}": quality[name] for name in ("precision", "recall")})

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), self._config.learning_rate)

    def _on_host(self, features: Tensor) -> Any:
        return self.network(features.to(self.device)).cpu()


class AcceptanceTraining(PredictorTraining):
    steps: int

    def configure_optimizers(self) -> Any:
        """The rate falls to nothing, or the last batches' noise would stay in the calibration."""
        rate, steps = self._config.learning_rate, self.steps
        optimizer = torch.optim.AdamW(self.parameters(), rate, weight_decay=_WEIGHT_DECAY)
        schedule = get_linear_schedule_with_warmup(optimizer, int(_WARM_UP_SHARE * steps), steps)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


def train_predictor(config: Config, output: Path, folder: Path) -> None:
    settings = config.train
    names = PAPER_FEATURES if settings.features == "paper" else FEATURE_NAMES
    training, validation = (States(output / "replay", it, names) for it in ("train", "validation"))
    count = _count_states(training, validation, settings.threshold)

    lightning.seed_everything(settings.seed, verbose=False)
    network = FeatureNetwork(len(names), settings.hidden_layers, settings.hidden_size)
    network.fit_scaling(features for features, _ in training.blocks())
    module = PayoffTraining(network, settings, mse_loss)
    module.validation = validation
    # The paper's batch would give small data a handful of steps in all.
    scaled = min(_PAPER_BATCH, max(_SMALLEST_BATCH, count // _STEPS_PER_EPOCH))
    best = ModelCheckpoint(folder, "best", "validation_loss", save_weights_only=True)
    epochs = Epochs(training, settings.batch_size or scaled, settings.seed)
    options = {"max_epochs": settings.epochs, "callbacks": [best], **settings.trainer}
    with (
        make_trainer(config, output, folder, "predictor", options) as trainer,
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
    acceptance, losses = _train_acceptance(config, output, folder)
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
        raise TooLittleData(
            f"No positive labels: no cache draft in the training traces has {threshold:g} tokens "
            "accepted; add prompts, raise traces.max_new_tokens or lower train.threshold."
        )
    if not any(len(labels) for _, labels in validation.blocks()):
        raise TooLittleData(
            "Too little data: the validation traces meet no cache draft; add prompts."
        )
    return count


def _train_acceptance(
    config: Config, output: Path, folder: Path
) -> tuple[FeatureNetwork, dict[str, Any]]:
    """On one device: its rows are a bounded sample. Also returns its last losses."""
    settings, seed = config.train.acceptance, config.train.seed
    training, validation = (
        Candidates(output / "replay" / "candidates", split) for split in ("train", "validation")
    )
    if not (rows := sum(len(accepted) for _, accepted in training.blocks())):
        raise TooLittleData(
            "Too little data: no source offers a token; raise replay.candidate_tokens."
        )
    lightning.seed_everything(seed, verbose=False)
    network = FeatureNetwork(len(CANDIDATE_FEATURES), 2, settings.hidden_size)
    network.fit_scaling(features for features, _ in training.blocks())
    size = max(_SMALLEST_ACCEPTANCE_BATCH, rows // _ACCEPTANCE_STEPS_PER_EPOCH)
    module = AcceptanceTraining(network, settings, binary_cross_entropy_with_logits)
    module.steps, epochs = settings.epochs * -(-rows // size), Epochs(training, size, seed)
    options = {"max_epochs": settings.epochs, "enable_checkpointing": False}
    with (
        make_trainer(config, output, folder, "acceptance", options, logs="acceptance") as trainer,
        progress("train (acceptance)", rows * settings.epochs) as epochs.advance,
    ):
        trainer.fit(module, epochs, Epochs(validation, SCORING_BATCH))
    losses = {name: float(loss) for name, loss in trainer.callback_metrics.items()}
    if not all(weight.isfinite().all() for weight in network.parameters()):
        raise HVDError("Training diverged; lower train.acceptance.learning_rate.")
    return network.cpu(), {"rows": rows, **losses}
