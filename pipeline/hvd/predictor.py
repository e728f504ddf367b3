"""The payoff predictor: how many tokens of the cache's draft will the target accept?"""

from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from hvd.bundle import WEIGHTS, Bundle
from hvd.cache.features import FEATURE_NAMES, Floats
from hvd.cache.mlp import Network, predict_payoff, run_network
from hvd.cache.suffix_cache import Lookup
from hvd.errors import HVDError, first_line
from hvd.loading import tokenizer_fingerprint


class Predictor:
    """Make one with `Predictor.load`, and hand it to a `Decoder`."""

    def __init__(self, bundle: Bundle) -> None:
        self.bundle = bundle
        if tuple(bundle.manifest.feature_names) != FEATURE_NAMES:
            raise bundle.damaged("its feature names are not those of its format version")
        arrays = bundle.arrays(WEIGHTS)
        try:
            self._network = _network(arrays)
            self.token_classes = np.array(arrays["token_classes"], np.uint8).ravel()
        except (KeyError, ValueError) as error:
            raise bundle.damaged(f"{WEIGHTS}: {first_line(error)}") from error

    @classmethod
    def load(cls, path: str | Path) -> Self:
        """`path` is a bundle's folder, or a file in it."""
        path = Path(path)
        return cls(Bundle(path.parent if path.is_file() else path))

    @property
    def threshold(self) -> float:
        """The predicted accepted length from which the cache's draft is verified."""
        return self.bundle.manifest.threshold

    def payoff(self, lookup: Lookup) -> float:
        return predict_payoff(self._network, lookup.state, self.token_classes)

    def predict(self, features: Floats) -> float:
        if features.shape != (len(FEATURE_NAMES),):
            raise HVDError(f"Expected one row of {len(FEATURE_NAMES)} features.")
        return run_network(self._network, features)

    def check_tokens(self, vocabulary: int, tokenizer: Any) -> None:
        """Token ids must mean what they meant in training. Without a tokenizer, only size tells."""
        if tokenizer is None:
            same = vocabulary == self.bundle.manifest.target.vocab_size
        else:
            same = tokenizer_fingerprint(tokenizer) == self.bundle.manifest.tokenizer_fingerprint
        if not same:
            target = self.bundle.manifest.target.model
            raise HVDError(
                f"The bundle {self.bundle.folder} was made for another tokenizer, that of "
                f"{target}; use that model, or run hvd-train for this one."
            )


def _network(arrays: dict[str, NDArray[Any]]) -> Network:
    """Checks every shape, since the kernel checks no bounds."""
    widths, parameters = [len(FEATURE_NAMES)], []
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
        scaling.astype(np.float32),
        np.concatenate(parameters).astype(np.float32),
        np.array(widths, np.int64),
        np.empty((3, max(widths)), np.float32),
    )
