"""Grows EAGLE3's dynamic tree."""

from collections.abc import Sequence

import torch
from torch import Tensor

from hvd.base.transfers import to_device
from hvd.drafters.beam import Beam, Candidates
from hvd.drafters.eagle3.head import Eagle3Head
from hvd.drafters.feature_drafter import FeatureDrafter
from hvd.drafters.feature_rows import FeatureRows, store
from hvd.targets.lean.attention import attention_over


class HeadRows(FeatureRows):
    """Row t pairs the target's features at t with token t + 1."""

    def __init__(self, head: Eagle3Head) -> None:
        super().__init__(head.new_memory(1, 0))
        self._head = head

    def _rows_of(
        self, features: Tensor, positions: Tensor, following: Sequence[int]
    ) -> tuple[Tensor, Tensor]:
        head = self._head
        states = head.fuse(features)
        inputs = head.inputs(to_device(following, head.device), states)
        return head.keys_and_values(inputs, positions).flatten(0, 1), states[-1:]


class Eagle3(FeatureDrafter):
    def __init__(
        self, head: Eagle3Head, taps: Sequence[int], draft_tokens: int, depth: int, top_k: int
    ) -> None:
        self.head = head
        super().__init__(taps, draft_tokens, depth, min(top_k, head.config.draft_vocab_size))

    @property
    def speculative(self) -> int:
        return self.depth * self.top_k

    @property
    def state_size(self) -> int:
        return self.head.config.hidden_size

    def new_rows(self) -> HeadRows:
        return HeadRows(self.head)

    def _draft(self, memory: Tensor, roots: Tensor, states: Tensor, lengths: Tensor) -> Candidates:
        """Each request's last committed row pairs its state with its root."""
        head, top_k, requests, device = self.head, self.top_k, len(roots), roots.device
        heads, each = (
            head.config.num_attention_heads,
            torch.arange(requests, device=device)[:, None],
        )
        own_row = torch.eye(top_k, dtype=torch.bool, device=device).expand(requests, -1, -1)
        beam, sees = Beam(roots, top_k), own_row[:, :1, :0]  # which of the draft's rows
        for level in range(self.depth + 1):
            if level:
                parents = beam.advance()
                states = states.view(requests, -1, states.shape[1])[each, parents].flatten(0, 1)
                sees = torch.cat([sees[each, parents], own_row], 2)
            inputs = head.inputs(beam.tokens.flatten(), states)
            positions = (lengths + (level - 1)).expand_as(beam.tokens).flatten()
            if level:
                new = head.keys_and_values(inputs, positions).flatten(0, 1)
                store(memory, lengths + (level - 1) * top_k, new)
            queries = head.queries(inputs, positions).view(*beam.tokens.shape, heads, -1)
            visible = (lengths, sees) if level else (lengths - 1, own_row[:, :1, :1])
            attended = attention_over(memory, heads, *visible)(queries, memory)
            logits, states = head.predict(head.finish(states, attended))
            logs = logits.log_softmax(-1, torch.float32).unflatten(0, beam.tokens.shape)
            steps, indexes = logs.topk(top_k)
            beam.add(steps, head.target_ids[indexes])
        return beam.candidates()
