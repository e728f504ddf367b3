"""Runs a predictor on one row of features, without a tensor library's cost per call."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from hvd.base.jit import Record, kernel
from hvd.cache.automaton import Automaton
from hvd.cache.features import Floats, TokenClasses, write_features


class Network(NamedTuple):
    """Arrays only, so that one compiled kernel serves any depth and width."""

    columns: np.ndarray  # where its own features stand among today's
    scaling: Floats  # four rows: each feature's lowest, highest, mean and spread, after log1p
    parameters: Floats  # per layer: the biases, then one row of weights per input
    widths: np.ndarray
    scratch: Floats  # three rows of the greatest width

    def has_seen(self, column: int) -> bool:
        """Whether that feature was ever above 0 in training. If not, the network ignores it."""
        return bool((self.scaling[1, self.columns == column] > 0).any())


@kernel
def _add_scaled(total: Floats, weights: Floats, scale: np.float32) -> None:
    for unit in range(len(weights)):
        total[unit] += scale * weights[unit]


@kernel
def run_network(network: Network, features: Floats) -> float:
    inputs, outputs = network.scratch[0], network.scratch[1]
    for number, column in enumerate(network.columns):
        scaling = network.scaling[:, number]
        clamped = min(max(math.log1p(features[column]), scaling[0]), scaling[1])
        inputs[number] = (clamped - scaling[2]) / scaling[3]
    start = 0
    for layer in range(len(network.widths) - 1):
        width = network.widths[layer + 1]
        for unit in range(width):
            outputs[unit] = network.parameters[start + unit]
        for source in range(network.widths[layer]):
            start += width
            # The ReLU: an inactive unit's weights are never read from memory.
            if layer == 0 or inputs[source] > 0:
                _add_scaled(outputs, network.parameters[start : start + width], inputs[source])
        start += width
        inputs, outputs = outputs, inputs
    return float(inputs[0])


@kernel
def predict_payoff(
    network: Network,
    states: Record,
    request: Automaton,
    shared: Automaton,
    token_classes: TokenClasses,
) -> float:
    """Features and network in one call, since a call costs more than the features do."""
    features = network.scratch[2]
    write_features(features, states[0], request, shared, token_classes)
    return run_network(network, features)


def as_network(arrays: Mapping[str, Any], names: Sequence[str], known: Sequence[str]) -> Network:
    """It reads `names` out of a row of `known`. The kernel checks no bounds, so this does."""
    if unknown := set(names) - set(known):
        raise ValueError(f"its feature names include {min(unknown)}, which needs a newer hvd")
    widths, parameters = [len(names)], []
    while (weight := arrays.get(f"layers.{len(widths) - 1}.weight")) is not None:
        bias = arrays[f"layers.{len(widths) - 1}.bias"].ravel()
        if weight.shape != (len(bias), widths[-1]):
            raise ValueError(f"layer {len(widths) - 1} does not fit the one before")
        parameters += [bias, weight.T.ravel()]
        widths.append(len(bias))
    scaling = np.stack([arrays[name] for name in ("lowest", "highest", "mean", "spread")])
    if widths[-1] != 1 or scaling.shape != (4, widths[0]) or not (scaling[3] > 0).all():
        raise ValueError("it does not map the features to one number")
    return Network(
        np.array([known.index(name) for name in names], np.int64),
        scaling.astype(np.float32),
        np.concatenate(parameters).astype(np.float32),
        np.array(widths, np.int64),
        np.empty((3, max(len(known), *widths)), np.float32),
    )
