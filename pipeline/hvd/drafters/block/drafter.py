"""Grows a tree from the distributions that one pass gives for the positions of a block."""

from collections.abc import Sequence

import torch
from torch import Tensor

from hvd.drafters.beam import Beam, Candidates
from hvd.drafters.block.model import BlockModel
from hvd.drafters.feature_drafter import FeatureDrafter
from hvd.drafters.feature_rows import FeatureRows, store
from hvd.targets.lean.attention import attention_over


class BlockRows(FeatureRows):
    def __init__(self, model: BlockModel) -> None:
        super().__init__(model.new_memory(1, 0))
        self._model = model

    def _rows_of(
        self, features: Tensor, positions: Tensor, following: Sequence[int]
    ) -> tuple[Tensor, Tensor]:
        return self._model.context(features, positions), features[-1:, :0]


class BlockDrafter(FeatureDrafter):
    state_size = 0  # all that it knows of the target is in its keys and values

    def __init__(
        self, model: BlockModel, taps: Sequence[int], draft_tokens: int, depth: int, top_k: int
    ) -> None:
        self.model, config = model, model.config
        depth, top_k = min(depth, config.draft_tokens - 1), min(top_k, config.draft_vocab_size)
        super().__init__(taps, draft_tokens, depth, top_k)

    @property
    def speculative(self) -> int:
        return self.model.config.block_size

    def new_rows(self) -> BlockRows:
        return BlockRows(self.model)

    def states(self, memory: Tensor, roots: Tensor, lengths: Tensor) -> Tensor:
        """[requests, draft_tokens, size]"""
        config = self.model.config
        layers, size = memory.chunk(config.num_hidden_layers, 1), config.block_size
        sees = torch.ones(len(roots), size, size, dtype=torch.bool, device=roots.device)
        over = attention_over(layers[0], config.num_attention_heads, lengths, sees)

        def attend(layer: int, queries: Tensor, new: Tensor) -> Tensor:
            store(layers[layer], lengths, new)
            return over(queries.unflatten(0, (-1, size)), layers[layer])

        return self.model.run(roots, lengths, attend)

    def _draft(self, memory: Tensor, roots: Tensor, states: Tensor, lengths: Tensor) -> Candidates:
        model, beam = self.model, Beam(roots, self.top_k)
        states = self.states(memory, roots, lengths)[:, : self.depth + 1]
        logits = model.logits(states.flatten(0, 1)).unflatten(0, states.shape[:2])
        for level, own in enumerate(logits.split(1, 1)):
            if level:
                beam.advance()
            if model.config.markov_rank:
                own = own + model.bias(beam.tokens)
            steps, indexes = own.log_softmax(-1, torch.float32).topk(self.top_k)
            if model.config.enable_confidence_head:
                steps = _rescaled(steps, model.confidence(states[:, level], beam.tokens))
            beam.add(steps, model.target_ids[indexes])
        return beam.candidates()


def _rescaled(steps: Tensor, confidence: Tensor) -> Tensor:
    """The best token gets the confidence. Its rivals share the rest as before, and stay behind."""
    best, sure = steps[..., :1], confidence.clamp(1e-6, 1 - 1e-6)
    rest = (-sure).log1p() - (-best.exp()).clamp(min=1e-6 - 1).log1p()
    return torch.cat([sure.log(), torch.minimum(steps[..., 1:] + rest, sure.log())], -1)
