"""What each group of features is worth: the predictor is trained again, briefly, without it."""

import numpy as np
import polars as pl
import torch
from torch import Tensor
from torch.nn.functional import mse_loss

from hvd.cache.features import COLUMN, FEATURE_GROUPS, FEATURE_NAMES
from hvd_train.common.config import Split, TrainConfig
from hvd_train.report.run import Run
from hvd_train.training.dataset import Batch, States
from hvd_train.training.network import FeatureNetwork
from hvd_train.training.quality import average_precision

_MOST_STATES = 100_000
_BATCH, _STEPS_PER_EPOCH, _MOST_STEPS = 512, 30, 600
_LEARNING_RATE = 3e-3


def ablation(run: Run) -> pl.DataFrame | None:
    """None if the run trained nothing, or no test draft pays."""
    settings = run.config.train
    training, test = (_sample(run, split) for split in ("train", "test"))
    if training is None or test is None or not (pays := test[1] >= settings.threshold).any():
        return None
    left_out = {"all features": (), **{f"no {_words(g)}": f for g, f in FEATURE_GROUPS.items()}}
    rankings = {}
    for name, features in left_out.items():
        kept = [index for index, feature in enumerate(FEATURE_NAMES) if feature not in features]
        network = _fit(training[0][:, kept], training[1], settings)
        rankings[name] = network(test[0][:, kept])
    rankings["suffix score alone"] = test[0][:, COLUMN.suffix_score]
    return pl.DataFrame(
        {"features": name, "average_precision": average_precision(ranking, pays)}
        for name, ranking in rankings.items()
    )


def _words(name: str) -> str:
    return name.replace("_", " ")


def _sample(run: Run, split: Split) -> Batch | None:
    states = States(run.output / "replay", split)
    return next(states.batches(_MOST_STATES, np.random.default_rng(0)), None)


def _fit(features: Tensor, accepted: Tensor, settings: TrainConfig) -> FeatureNetwork:
    steps = min(_MOST_STEPS, settings.epochs * _STEPS_PER_EPOCH)
    with torch.random.fork_rng([]):
        torch.manual_seed(settings.seed)
        network = FeatureNetwork(features.shape[1], settings.hidden_layers, settings.hidden_size)
        batches = torch.randint(len(accepted), (steps, _BATCH))
    network.fit_scaling([features])
    optimizer = torch.optim.Adam(network.parameters(), _LEARNING_RATE)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, steps)
    for rows in batches:
        optimizer.zero_grad()
        mse_loss(network(features[rows]), accepted[rows]).backward()
        optimizer.step()
        schedule.step()
    return network.requires_grad_(False)
