"""Which text model replay uses for a trace. It is never one that has learnt from that trace."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import safetensors.numpy

from hvd.bundle.manifest import TEXT_WEIGHTS
from hvd.cache.text_model import TextModel
from hvd_train.common.config import Config
from hvd_train.common.corpus import Trace
from hvd_train.common.target import target_config

FOLDER = "text_model"
STAND_IN = "stand_in.safetensors"  # trained without the held-out sessions


def wants_text_model(config: Config) -> bool:
    """It can repeat the training text, so it ships only where the warm cache does."""
    return bool(config.text_model.width and config.export.warm_cache)


def shipped_arrays(config: Config, output: Path) -> dict[str, Any] | None:
    path = output / FOLDER / TEXT_WEIGHTS
    return safetensors.numpy.load_file(path) if wants_text_model(config) and path.exists() else None


@dataclass(frozen=True)
class TextModels:
    shipped: TextModel | None = None
    stand_in: TextModel | None = None
    held_out: frozenset[str] = frozenset()  # training sessions

    @classmethod
    def load(cls, config: Config, output: Path) -> Self:
        if not (arrays := shipped_arrays(config, output)):
            return cls()
        folder, vocabulary = output / FOLDER, target_config(config.target).vocab_size
        shipped = stand_in = TextModel(arrays, vocabulary)
        if (folder / STAND_IN).exists():
            stand_in = TextModel(safetensors.numpy.load_file(folder / STAND_IN), vocabulary)
        held_out = json.loads((folder / "metrics.json").read_bytes())["held_out_sessions"]
        return cls(shipped, stand_in, frozenset(held_out))

    def of(self, trace: Trace) -> TextModel | None:
        if trace.request.split != "train":
            return self.shipped
        return self.stand_in if trace.request.group in self.held_out else None
