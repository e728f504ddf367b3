"""Which token the target chooses, and when it stops."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor
from transformers.generation import logits_process as stock

from hvd.base.errors import HVDError
from hvd.requests.options import Options
from hvd.requests.sampling import Sampler

FinishReason = Literal["stop", "length"]
Processor = Callable[[Any, Any], Any]  # as transformers': ids and scores, for a batch of one

# Settings that change the output and are not honoured, with the values that turn them off.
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
}
_LEAST_TEMPERATURE = 1e-5  # below it, logits could overflow, and sampling is all but greedy


@dataclass(frozen=True)
class Rules:
    """For one request. Processors and stops see each committed position once, in order."""

    max_length: int  # with the prompt
    ends: Collection[int] = ()
    processors: Sequence[Processor] = ()
    sampler: Sampler | None = None
    stops: Sequence[Callable[[Sequence[int]], bool]] = ()  # of all tokens so far

    @property
    def is_plain(self) -> bool:
        """Whether the choice is the logits' argmax, whatever came before."""
        return not self.processors and not self.sampler

    def choose(self, logits: Tensor, context: Sequence[int]) -> int:
        scores = self.scores(logits, context)
        return self.sampler.sample(scores) if self.sampler else int(scores.argmax())

    def scores(self, logits: Tensor, context: Sequence[int]) -> Tensor:
        """One position's logits, after penalties, bans and the temperature."""
        ids = torch.tensor([context], device=logits.device)
        scores = logits[None].to(torch.float32, copy=True)
        for processor in self.processors:
            scores = processor(ids, scores)
        return scores[0]

    def finish_reason(self, tokens: Sequence[int]) -> FinishReason | None:
        stopped = [stop(tokens) for stop in self.stops]
        if any(stopped) or tokens[-1] in self.ends:
            return "stop"
        return "length" if len(tokens) >= self.max_length else None


def configured_rules(
    config: Any, prompt_length: int, max_length: int, device: torch.device
) -> Rules:
    """A model's generation config, as greedy."""
    for name, off in _REFUSED.items():
        if getattr(config, name, None) not in (None, off):
            raise HVDError(
                f"The model's generation config sets {name}, which HVD cannot honour; "
                f"set generation_config.{name} = None."
            )
    ends = config.eos_token_id
    ends = [] if ends is None else torch.as_tensor(ends).flatten().tolist()
    return Rules(max_length, ends, _processors(config, prompt_length, ends, device))


def warpers(options: Options) -> list[Processor]:
    """None when decoding is greedy."""
    if (options.temperature or 0) < _LEAST_TEMPERATURE:
        return []
    found: list[Processor] = [stock.TemperatureLogitsWarper(options.temperature or 1.0)]
    if options.top_k:
        found.append(stock.TopKLogitsWarper(options.top_k))
    if options.top_p and options.top_p < 1:
        found.append(stock.TopPLogitsWarper(options.top_p))
    return found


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
