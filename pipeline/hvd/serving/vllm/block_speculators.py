"""The speculators that join the cache with vLLM's own DFlash and DSpark."""

# mypy: allow-subclassing-any

import copy
from typing import Any

import torch
from torch import Tensor
from vllm.v1.worker.gpu.spec_decode.dflash.speculator import DFlashSpeculator
from vllm.v1.worker.gpu.spec_decode.dspark.speculator import DSparkSpeculator

from hvd.serving.vllm.batches import LaunchHead
from hvd.serving.vllm.speculators import Drafting


class _BlockAndCache(Drafting):
    def __init__(self, vllm_config: Any, device: torch.device, req_states: Any) -> None:
        # vLLM would make the block as long as our longest draft.
        own = copy.copy(vllm_config)
        spec = own.speculative_config = copy.copy(vllm_config.speculative_config)
        method = spec.speculator_config
        self._block = method.num_query_tokens - (not method.sample_from_anchor)
        spec.num_speculative_tokens = self._block
        super().__init__(own, device)  # type: ignore[call-arg]
        self._probabilities = torch.zeros_like(self.draft_token_confidence_probs)
        self._set_up(vllm_config, device, req_states, method.base_method, self._block)
        self.use_acceptance_estimator = False  # the chances are ours

    def _head_launcher(self, given: dict[str, Any]) -> LaunchHead:
        is_allowed = given.pop("num_speculative_tokens", None) != 0

        def launch(depth: int) -> tuple[Tensor, Tensor]:
            depth = self._block if depth and is_allowed else 0
            tokens = DFlashSpeculator.propose(self, **given, num_speculative_tokens=depth)
            return tokens[:, :depth], self._probabilities[: len(tokens), :depth]

        return launch


class DFlashAndCache(_BlockAndCache, DFlashSpeculator):
    def compute_draft_logits(self, hidden_states: Tensor, *others: Any, **options: Any) -> Tensor:
        logits: Tensor = super().compute_draft_logits(hidden_states, *others, **options)
        self._probabilities.view(-1)[: len(logits)] = logits.softmax(-1, torch.float32).amax(-1)
        return logits


class DSparkAndCache(_BlockAndCache, DSparkSpeculator):
    def load_draft_model(self, *arguments: Any, **options: Any) -> Any:
        model = super().load_draft_model(*arguments, **options)
        self.use_confidence_head = model.model.confidence_head is not None
        return model

    def _try_enable_sharded_sequential_sampling(self) -> None:
        """The first worker plans, and needs every request's probabilities."""

    def _sample_logits(
        self, logits: Tensor, slots: Tensor, positions: Tensor, step: int, *others: Any
    ) -> Any:
        self._probabilities[: len(logits), step] = logits.softmax(-1, torch.float32).amax(-1)
        return super()._sample_logits(logits, slots, positions, step, *others)

    def _confidence(self, *arguments: Any) -> None:
        """It replaces the probabilities, as in our decoder. vLLM must not take it for ours."""
        if (confidence := super()._confidence(*arguments)) is not None:
            self._probabilities[: len(confidence)] = confidence
