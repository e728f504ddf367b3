"""Recognises a DFlash or DSpark drafter, and loads it."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from hvd.base.errors import HVDError
from hvd.base.settings import DraftSettings
from hvd.drafters.block.config import BlockConfig, read_block_config
from hvd.drafters.block.drafter import BlockDrafter
from hvd.drafters.block.model import BlockModel, checked_weights, weight_shapes
from hvd.drafters.weights import placed, read_tensors, weight_file
from hvd.targets.lean.linear import side_by_side
from hvd.targets.model import Model


@dataclass(frozen=True)
class BlockKind:
    name: str
    config: BlockConfig
    settings: DraftSettings

    @classmethod
    def read(cls, settings: DraftSettings) -> Self | None:
        config = read_block_config(name := str(settings.model), settings)
        return cls(name, config, settings) if config else None

    def check(self, target: Any, tokenizer: Any) -> None:
        self.config.check_target(self.name, target)
        if Path(self.name).is_dir():
            weight_file(self.name)

    def count_parameters(self) -> int:
        return sum(map(math.prod, weight_shapes(self.config).values()))

    def alternatives(self) -> list[DraftSettings]:
        return []

    def load(self, model: Model, tokenizer: Any) -> BlockDrafter:
        name, config, settings, like = self.name, self.config, self.settings, model.embedding
        taps = config.check_target(name, model.config)
        weights = placed(checked_weights(name, config, read_tensors(name)), like)
        output = side_by_side([weights["lm_head"]]) if "lm_head" in weights else model.output_layer
        if output is None:
            raise HVDError(f"The {config.KIND} {name} needs an output layer that this model lacks.")
        draft_tokens, depth, top_k = (7, 3, 4) if like.is_cpu else (47, config.block_size, 8)
        return BlockDrafter(
            BlockModel(config, weights, output),
            taps,
            settings.draft_tokens or draft_tokens,
            depth if settings.depth is None else settings.depth,
            settings.top_k or top_k,
        )
