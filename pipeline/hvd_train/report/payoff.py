"""The report's tables of the payoff predictor: the paper's Figure 3 and Table 2, and more."""

import numpy as np
import polars as pl
import torch

from hvd.cache.features import FEATURE_NAMES
from hvd_train.common.tables import shards
from hvd_train.report.run import Run
from hvd_train.training.network import FeatureNetwork
from hvd_train.training.quality import SCORING_BATCH, selection

PAYOFFS = {"0": 0, "1-2": 1, "3-5": 3, "6-15": 6, "16+": 16}  # by their least accepted length
_MOST_STATES = 2_000_000
_THRESHOLD_FACTORS = (1 / 12, 1 / 6, 1 / 3, 1 / 2, 2 / 3, 5 / 6, 1, 4 / 3, 5 / 3, 2, 3)
_CALIBRATION_EDGES = (0.25, 0.5, 1, 2, 3, 4, 6, 8, 12, 16, 24, 32)

_ACCEPTED, _PREDICTED = pl.col("accepted"), pl.col("predicted")


def scored_drafts(run: Run) -> pl.DataFrame:
    """The test split's cache drafts, as evaluation counts them, or an even sample of them."""
    states = pl.scan_parquet(shards(run.output / "replay", "test"), glob=False)
    states = states.filter((pl.col("draft_length") > 0) & ~pl.col("cut_short"))
    drafts = states.gather_every(1 + run.metrics["predictor"]["states"] // _MOST_STATES).collect()
    features = torch.from_numpy(drafts.select(FEATURE_NAMES).to_numpy(writable=True))
    network = FeatureNetwork.of_bundle(run.predictor.bundle)
    predicted = torch.cat([network(batch) for batch in features.split(SCORING_BATCH)])
    return pl.DataFrame(
        {
            "workload": drafts["id"].replace_strict(run.workloads, return_dtype=pl.String),
            "accepted": drafts["accepted_length"],
            "predicted": predicted.numpy(),
        }
    )


def distribution(drafts: pl.DataFrame, threshold: float) -> pl.DataFrame:
    """Of every draft, and of those that the predictor selects."""
    ends = [*list(PAYOFFS.values())[1:], np.inf]
    shares = {
        name: _ACCEPTED.is_between(least, end, "left").mean()
        for (name, least), end in zip(PAYOFFS.items(), ends, strict=True)
    }
    return pl.concat(
        some.group_by("workload", maintain_order=True)
        .agg(count=pl.len(), mean_accepted=_ACCEPTED.mean(), **shares)
        .with_columns(drafts=pl.lit(name))
        for name, some in (("all", drafts), ("selected", drafts.filter(threshold <= _PREDICTED)))
    )


def by_workload(drafts: pl.DataFrame, threshold: float) -> pl.DataFrame:
    parts = {some["workload"][0]: some for some in drafts.partition_by("workload")}
    parts = (parts if len(parts) > 1 else {}) | {"all together": drafts}
    return pl.DataFrame(
        {"workload": name, "count": len(some), **_rates(some, threshold, threshold)}
        for name, some in parts.items()
    )


def _rates(drafts: pl.DataFrame, selects: float, pays: float) -> dict[str, float | None]:
    return selection(drafts["predicted"] >= selects, drafts["accepted"] >= pays)


def thresholds(drafts: pl.DataFrame, threshold: float) -> pl.DataFrame:
    """What pays stays the same; only the predicted length that selects a draft moves."""
    return pl.DataFrame(
        {"threshold": least, **_rates(drafts, least, threshold)}
        for least in (float(threshold * factor) for factor in _THRESHOLD_FACTORS)
    ).drop("oracle_share")


def calibration(drafts: pl.DataFrame) -> pl.DataFrame:
    bins = pl.Series("bin", np.searchsorted(_CALIBRATION_EDGES, drafts["predicted"].to_numpy()))
    means = (
        drafts.with_columns(bins)
        .group_by("bin")
        .agg(_PREDICTED.mean(), _ACCEPTED.mean(), count=pl.len())
    )
    return means.sort("bin").drop("bin")
