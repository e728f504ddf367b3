"""Plain greedy generation in batches, keeping the target's top tokens."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from hvd.errors import HVDError
from hvd.models import Model
from hvd.targets.interface import Block, top_tokens
from hvd.tree import Tree
from hvd_train.progress import note


@dataclass
class Generated:
    output_ids: list[int] = field(default_factory=list)
    finish_reason: str | None = None
    top_ids: list[Any] | None = None
    top_probs: list[Any] | None = None


def batches(lengths: Sequence[int], batch_tokens: int) -> Iterator[slice]:
    """Runs of ascending `lengths` that fit the budget when padded; a longer one goes alone."""
    first = 0
    for index, length in enumerate(lengths):
        if index > first and (index - first + 1) * length > batch_tokens:
            yield slice(first, index)
            first = index
    if lengths:
        yield slice(first, len(lengths))


class BatchGenerator:
    """When memory runs out, it halves its token budget for good."""

    def __init__(self, model: Model, max_new_tokens: int, batch_tokens: int) -> None:
        self._model = model
        self._max_new_tokens = max_new_tokens
        self.batch_tokens = batch_tokens

    def __call__(self, prompts: Sequence[list[int]]) -> list[Generated]:
        """`prompts` ascend in length."""
        results: list[Generated] = []
        while rest := prompts[len(results) :]:
            lengths = [len(prompt) + self._max_new_tokens for prompt in rest]
            batch = rest[next(batches(lengths, self.batch_tokens))]
            try:
                results += generate_batch(self._model, batch, self._max_new_tokens)
            except (MemoryError, RuntimeError) as error:
                if not _is_out_of_memory(error):
                    raise
                if len(batch) == 1:
                    raise HVDError(
                        f"Out of memory on one prompt of {len(batch[0])} tokens; lower "
                        "prompts.max_tokens or traces.max_new_tokens."
                    ) from None
                self.batch_tokens = len(batch) * lengths[len(batch) - 1] // 2
                note(f"traces: out of memory; going on with {self.batch_tokens} tokens a batch")
        return results


def _is_out_of_memory(error: Exception) -> bool:
    # On the CPU, torch raises a plain RuntimeError.
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or "allocate memory" in str(
        error
    )


@torch.inference_mode()
def generate_batch(
    model: Model, prompts: Sequence[list[int]], max_new_tokens: int
) -> list[Generated]:
    rules = [model.rules_for(prompt, max_new_tokens) for prompt in prompts]
    results = [Generated() for _ in prompts]
    tops: list[list[Any]] = [[] for _ in prompts]
    session = model.target.open(len(prompts), max(map(len, prompts)) + max_new_tokens)
    running = list(range(len(prompts)))
    blocks = [Block(prompt[:-1], Tree.chain(prompt[-1])) for prompt in prompts]
    while True:
        logits = session.verify(blocks).logits
        session.keep([[0]] * len(running))
        best = logits.argmax(-1).tolist()
        top_ids, top_probs = top_tokens(logits)
        for row, index in enumerate(running):
            prompt, output, rule = prompts[index], results[index].output_ids, rules[index]
            output.append(best[row] if rule.is_plain else rule.choose(logits[row], prompt + output))
            tops[index].append((top_ids[row], top_probs[row]))
            results[index].finish_reason = rule.finish_reason(output[-1], len(prompt) + len(output))

        rows = _close_gaps([results[index].finish_reason is None for index in running])
        if not rows:
            break
        if len(rows) < len(running):
            session.retain(rows)
            running = [running[row] for row in rows]
        blocks = [Block([], Tree.chain(results[index].output_ids[-1])) for index in running]
    for result, top in zip(results, tops, strict=True):
        result.top_ids, result.top_probs = (list(part) for part in zip(*top, strict=True))
    return results


def _close_gaps(goes_on: list[bool]) -> list[int]:
    """The rows that go on, with the last ones filling the gaps, so that few have to move."""
    count = sum(goes_on)
    movers = (row for row in range(count, len(goes_on)) if goes_on[row])
    return [row if goes_on[row] else next(movers) for row in range(count)]
