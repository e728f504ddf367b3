"""A bundle's predictors: of a cache draft's accepted length, and of each token's acceptance."""

from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from hvd.allocation.costs import PassCosts
from hvd.allocation.tree_allocator import Allocator
from hvd.base.errors import HVDError, first_line
from hvd.bundle.manifest import ACCEPTANCE_WEIGHTS, WEIGHTS, Bundle
from hvd.bundle.mlp import Network, predict_payoff, run_network
from hvd.cache.candidates import CANDIDATE_FEATURES
from hvd.cache.features import FEATURE_NAMES, Floats
from hvd.cache.suffix_cache import Lookup
from hvd.drafters.interface import Drafter
from hvd.targets.loading import tokenizer_fingerprint


class Predictor:
    """Make one with `Predictor.load`, and hand it to a `Decoder`."""

    def __init__(self, bundle: Bundle) -> None:
        self.bundle = bundle
        features, candidates = (
            bundle.manifest.feature_names,
            bundle.manifest.candidate_feature_names,
        )
        if tuple(features) != FEATURE_NAMES or candidates not in (None, list(CANDIDATE_FEATURES)):
            raise bundle.damaged("its feature names are not those of its format version")
        name, self._acceptance = WEIGHTS, None
        try:
            arrays = bundle.arrays(name)
            self._network = as_network(arrays, len(features))
            self.token_classes = np.array(arrays["token_classes"], np.uint8).ravel()
            if candidates:
                name = ACCEPTANCE_WEIGHTS
                self._acceptance = as_network(bundle.arrays(name), len(candidates))
        except HVDError:
            raise
        except (KeyError, ValueError) as error:
            raise bundle.damaged(f"{name}: {first_line(error)}") from error

    @classmethod
    def load(cls, path: str | Path) -> Self:
        """`path` is a bundle's folder, or a file in it."""
        path = Path(path)
        return cls(Bundle(path.parent if path.is_file() else path))

    @property
    def threshold(self) -> float:
        """The predicted accepted length from which the cache's draft is verified."""
        return self.bundle.manifest.threshold

    @property
    def methods(self) -> tuple[str, ...]:
        """The learned methods that it serves."""
        parts = {"hvd": self._network, "hvd_tree": self._acceptance, "sv": self.bundle.manifest.sv}
        return tuple(method for method, part in parts.items() if part is not None)

    def allocator(
        self, costs: PassCosts, branches: bool = True, helper: Drafter | None = None
    ) -> Allocator:
        assert self._acceptance is not None
        return Allocator(self._acceptance, self.token_classes, costs, branches, helper)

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


def as_network(arrays: dict[str, NDArray[Any]], inputs: int) -> Network:
    """Checks every shape, since the kernel checks no bounds."""
    widths, parameters = [inputs], []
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
