"""A bundle's predictors: of a cache draft's accepted length, and of each token's acceptance."""

from pathlib import Path
from typing import Any, Self

import numpy as np

from hvd.base.errors import HVDError
from hvd.bundle.manifest import ACCEPTANCE_WEIGHTS, WEIGHTS, Bundle
from hvd.bundle.mlp import Network, PayoffPredictor
from hvd.cache.candidates import CANDIDATE_FEATURES
from hvd.cache.features import FEATURE_NAMES, Floats
from hvd.targets.loading import tokenizer_fingerprint


class Predictor:
    """Make one with `Predictor.load`, and hand it to a `Decoder`."""

    def __init__(self, bundle: Bundle) -> None:
        self.bundle, manifest = bundle, bundle.manifest
        self.acceptance: Network | None = None
        with bundle.reading(WEIGHTS) as arrays:
            self._network = Network(arrays, manifest.feature_names, FEATURE_NAMES)
            self.token_classes = np.array(arrays["token_classes"], np.uint8).ravel()
        self.payoff = PayoffPredictor(self._network, self.token_classes)
        self.payoff_reads_text = self._network.has_seen(FEATURE_NAMES.index("text_copy"))
        if names := manifest.candidate_feature_names:
            with bundle.reading(ACCEPTANCE_WEIGHTS) as arrays:
                self.acceptance = Network(arrays, names, CANDIDATE_FEATURES)

    @classmethod
    def load(cls, path: str | Path) -> Self:
        """`path` is a bundle's folder, a file in it, or its id on the Hugging Face hub."""
        return cls(Bundle(path))

    @property
    def threshold(self) -> float:
        """The predicted accepted length from which the cache's draft is verified."""
        return self.bundle.manifest.threshold

    @property
    def methods(self) -> tuple[str, ...]:
        """The learned methods that it serves."""
        parts = {"hvd": self._network, "hvd_tree": self.acceptance, "sv": self.bundle.manifest.sv}
        return tuple(method for method, part in parts.items() if part is not None)

    def predict(self, features: Floats) -> float:
        """From one row of the bundle's own features, in its manifest's order."""
        if features.shape != (count := len(self._network.columns),):
            raise HVDError(f"Expected one row of {count} features.")
        row = np.zeros((1, len(FEATURE_NAMES)), np.float32)
        row[0, self._network.columns] = features
        return float(self._network(row)[0])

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
