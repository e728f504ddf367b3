"""What a server's step is assumed to cost, in passes of the target over one token."""

from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from hvd.allocation.costs import WIDEST_PASS, PassCosts
from hvd_train.common.config import ASSUMED_COSTS, Config
from hvd_train.common.corpus import Trace, common_length, whole_prompts
from hvd_train.common.footprint import Footprint

_CACHED_PROMPTS = 8


@dataclass(frozen=True)
class ServerCosts:
    token: float  # one more in a step, of a draft or of a prompt
    context_token: float  # reading its keys and values
    pair: float  # of a context token and a further token that attends to it
    proposer: float | None  # HVD's own work for one request in one step, unless it is to be timed
    pass_seconds: float
    passes: Sequence[tuple[int, float]] = ()  # by their tokens, where those were measured

    @classmethod
    def of(cls, config: Config) -> Self:
        """Attention reads and multiplies as fast as the weights do, so the model's shape tells."""
        given, target = config.export.costs or ASSUMED_COSTS, config.target
        size = Footprint.of_target(target)
        pair = given.token * 2 * size.attention_width / size.parameters
        context_token = size.kv_bytes_per_token / size.weight_bytes
        return cls(
            given.token,
            context_token,
            pair,
            given.proposer,
            given.pass_seconds,
            sorted(given.passes.items()),
        )

    def share(self, concurrency: int) -> PassCosts:
        """One request's part of a step that serves so many like it."""
        tokens, costs = np.array([(1, 1.0), *self.passes]).T
        sizes = np.array([*range(1, int(tokens[-1]) + 1), WIDEST_PASS + 1])
        together = concurrency * sizes
        whole = np.interp(together, tokens, costs) + self.token * (together - tokens[-1]).clip(0)
        return PassCosts(
            tokens=sizes.tolist(),
            costs=(whole / concurrency).tolist(),
            per_context_token=self.context_token,
            per_pair=self.pair,
        )

    def of_prompts(self, lengths: Any, unread: Any) -> Any:
        return unread * (self.token + self.pair * (lengths - unread / 2))


def prompt_sizes(traces: Iterable[Trace]) -> dict[str, tuple[int, int]]:
    """By id, each prompt's length and how much of it prefix caching leaves to be read."""
    turns = sorted(traces, key=lambda it: (it.request.group, it.request.conversation))
    cached, sizes = deque[Any](maxlen=_CACHED_PROMPTS), {}
    for trace, prompt in zip(turns, whole_prompts(it.request for it in turns), strict=True):
        known = max((common_length(prompt, other) for other in cached), default=0)
        sizes[trace.request.id] = len(prompt), len(prompt) - known
        cached.append(np.concatenate([prompt, trace.output]))
    return sizes
