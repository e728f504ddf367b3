"""Plain greedy generation in batches, keeping the target's top tokens."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from hvd.allocation.policy import Policy
from hvd.base.errors import HVDError, is_out_of_memory
from hvd.engine.loop import Engine
from hvd.engine.runtime import Runtime
from hvd.native.logits import top_tokens
from hvd.requests.request import Request
from hvd.targets.model import Model
from hvd_train.common.progress import note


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
        longest = len(prompts[-1]) + self._max_new_tokens
        while True:
            rows = max(1, min(len(prompts), self.batch_tokens // longest))
            try:
                return generate_batch(self._model, prompts, self._max_new_tokens, rows)
            except (MemoryError, RuntimeError) as error:
                if not is_out_of_memory(error):
                    raise
                if rows == 1:
                    raise HVDError(
                        f"Out of memory on one prompt of {len(prompts[-1])} tokens; lower "
                        "prompts.max_tokens or traces.max_new_tokens."
                    ) from None
                self.batch_tokens = rows * longest // 2
                note(f"traces: out of memory; going on with {self.batch_tokens} tokens a batch")


def generate_batch(
    model: Model, prompts: Sequence[list[int]], max_new_tokens: int, rows: int
) -> list[Generated]:
    """`rows` of them at a time. There are no drafts: nothing can tell yet which would pay."""
    runtime = Runtime(model)
    engine = Engine(runtime, Policy(), runtime.new_tenant(learns=False), rows)
    requests = [Request(list(ids), model.rules_for(ids, max_new_tokens)) for ids in prompts]
    tops: dict[Request, list[Any]] = {request: [] for request in requests}
    engine.add(*requests)
    while logits := engine.step():
        for request, *top in zip(logits, *top_tokens(torch.cat([*logits.values()])), strict=True):
            tops[request].append(top)
    return [
        Generated(request.output, request.finish_reason, *map(list, zip(*top, strict=True)))
        for request, top in tops.items()
    ]
