"""Which token the target chooses, and when it stops: the model's generation config, as greedy."""

from collections.abc import Sequence
from typing import Any, Literal

import torch
from transformers.generation import logits_process as stock

from hvd.errors import HVDError

FinishReason = Literal["stop", "length"]

# Settings that change greedy output and are not honoured, with the values that turn them off.
_REFUSED = {
    "num_beams": 1,
    "guidance_scale": 1,
    "penalty_alpha": 0,
    "encoder_repetition_penalty": 1,
    "encoder_no_repeat_ngram_size": 0,
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "exponential_decay_length_penalty": None,
    "watermarking_config": None,
    "stop_strings": None,
}


class Rules:
    """For one request."""

    def __init__(self, config: Any, prompt_length: int, max_new_tokens: int, device: Any) -> None:
        for name, off in _REFUSED.items():
            if getattr(config, name, None) not in (None, off):
                raise HVDError(
                    f"The model's generation config sets {name}, which HVD cannot honour; "
                    f"set generation_config.{name} = None."
                )
        self.max_length = prompt_length + max_new_tokens
        ends = config.eos_token_id
        self._ends = [] if ends is None else torch.as_tensor(ends).flatten().tolist()
        self._processors = _processors(config, prompt_length, self._ends, device)

    @property
    def is_plain(self) -> bool:
        """Whether the choice is the logits' argmax, whatever came before."""
        return not self._processors

    def choose(self, logits: torch.Tensor, context: Sequence[int]) -> int:
        return int(self.scores(logits, context).argmax())

    def scores(self, logits: torch.Tensor, context: Sequence[int]) -> torch.Tensor:
        """One position's logits, after penalties and bans."""
        ids = torch.tensor([context], device=logits.device)
        scores: Any = logits[None].to(torch.float32, copy=True)
        for processor in self._processors:
            scores = processor(ids, scores)
        return torch.as_tensor(scores[0])

    def finish_reason(self, token: int, length: int) -> FinishReason | None:
        """`length` counts the prompt and `token`."""
        if token in self._ends:
            return "stop"
        return "length" if length >= self.max_length else None


def _processors(config: Any, prompt_length: int, ends: list[int], device: Any) -> list[Any]:
    """In the order that `generate` applies them."""
    processors: list[Any] = []
    if config.sequence_bias:
        processors.append(stock.SequenceBiasLogitsProcessor(config.sequence_bias))
    if config.repetition_penalty not in (None, 1):
        processors.append(stock.RepetitionPenaltyLogitsProcessor(config.repetition_penalty))
    if config.no_repeat_ngram_size:
        processors.append(stock.NoRepeatNGramLogitsProcessor(config.no_repeat_ngram_size))
    if config.bad_words_ids:
        processors.append(stock.NoBadWordsLogitsProcessor(config.bad_words_ids, ends or None))
    least = config.min_length
    if config.min_new_tokens is not None:
        least = prompt_length + config.min_new_tokens
    if least and ends:
        processors.append(stock.MinLengthLogitsProcessor(least, ends, device))
    if config.suppress_tokens:
        processors.append(stock.SuppressTokensLogitsProcessor(config.suppress_tokens, device))
    if tokens := config.begin_suppress_tokens:
        processors.append(stock.SuppressTokensAtBeginLogitsProcessor(tokens, prompt_length, device))
    return processors
