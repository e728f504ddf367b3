"""Recognises an EAGLE3 head, and loads it."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from hvd.base.settings import DraftSettings
from hvd.drafters.eagle3.config import HeadConfig, read_head_config, read_head_tensors
from hvd.drafters.eagle3.drafter import Eagle3
from hvd.drafters.eagle3.head import Eagle3Head, checked_weights, weight_shapes
from hvd.drafters.weights import placed, weight_file
from hvd.targets.model import Model

_TRAINERS_ROPE_THETA = 10_000.0  # the official trainer uses it, whatever a head declares


@dataclass(frozen=True)
class Eagle3Kind:
    name: str
    config: HeadConfig
    settings: DraftSettings

    @classmethod
    def read(cls, settings: DraftSettings) -> Self | None:
        config = read_head_config(name := str(settings.model), settings)
        return cls(name, config, settings) if config else None

    def check(self, target: Any, tokenizer: Any) -> None:
        self.config.check_target(self.name, target)
        if Path(self.name).is_dir():
            weight_file(self.name)

    def count_parameters(self) -> int:
        return sum(map(math.prod, weight_shapes(self.config).values()))

    def alternatives(self) -> list[DraftSettings]:
        if self.settings.rope_theta or self.config.rope_theta == _TRAINERS_ROPE_THETA:
            return []
        return [self.settings.model_copy(update={"rope_theta": _TRAINERS_ROPE_THETA})]

    def load(self, model: Model, tokenizer: Any) -> Eagle3:
        name, config, settings = self.name, self.config, self.settings
        taps = config.check_target(name, model.config)
        weights = checked_weights(name, config, read_head_tensors(name))
        head = Eagle3Head(config, placed(weights, model.embedding))
        draft_tokens, depth, top_k = (7, 3, 3) if model.target.device.type == "cpu" else (31, 8, 4)
        depth = depth if settings.depth is None else settings.depth
        return Eagle3(
            head, taps, settings.draft_tokens or draft_tokens, depth, settings.top_k or top_k
        )
