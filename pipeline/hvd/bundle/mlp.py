"""Runs the payoff predictor on one state, without a tensor library's cost per call."""

import math
from typing import NamedTuple

import numpy as np

from hvd.base.jit import Record, kernel
from hvd.cache.features import Floats, TokenClasses, write_features


class Network(NamedTuple):
    """Arrays only, so that one compiled kernel serves any depth and width."""

    scaling: Floats  # four rows: each feature's lowest, highest, mean and spread, after log1p
    parameters: Floats  # per layer: the biases, then one row of weights per input
    widths: np.ndarray
    scratch: Floats  # three rows of the greatest width


@kernel
def _add_scaled(total: Floats, weights: Floats, scale: np.float32) -> None:
    for unit in range(len(weights)):
        total[unit] += scale * weights[unit]


@kernel
def run_network(network: Network, features: Floats) -> float:
    inputs, outputs = network.scratch[0], network.scratch[1]
    for column in range(len(features)):
        scaling = network.scaling[:, column]
        clamped = min(max(math.log1p(features[column]), scaling[0]), scaling[1])
        inputs[column] = (clamped - scaling[2]) / scaling[3]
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
def predict_payoff(network: Network, states: Record, token_classes: TokenClasses) -> float:
    """Features and network in one call, since a call costs more than the features do."""
    features = network.scratch[2, : network.widths[0]]
    write_features(features, states[0], token_classes)
    return run_network(network, features)
