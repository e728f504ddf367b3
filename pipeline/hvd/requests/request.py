"""A request, while it is decoded."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import NamedTuple

from torch import Tensor

from hvd.base.errors import RequestFault
from hvd.base.tree import Source, Tree
from hvd.cache.suffix_cache import NO_HINTS, Hints
from hvd.native.logits import best_tokens
from hvd.requests.rules import FinishReason, Rules

_LEAST_LOGPROB = -9999.0  # as in OpenAI's API, since JSON has no infinity


class Logprobs(NamedTuple):
    """Of one position, under the model's own distribution."""

    chosen: float
    top: list[tuple[int, float]]  # the likeliest tokens


@dataclass
class Cycle:
    """A request's share of one pass of the target."""

    tokens: list[int]  # the accepted draft tokens, then one of the target's own
    tree: Tree
    path: list[int]  # the root, and the accepted nodes
    finish_reason: FinishReason | None
    logprobs: Sequence[Logprobs] = ()  # of each token, if the request asks for them
    seconds: float = 0.0  # of the whole pass, with its drafting

    @property
    def sources(self) -> list[Source]:
        """Of each token."""
        return [*map(self.tree.source_of, self.path[1:]), "none"]

    @property
    def source(self) -> Source:
        return self.tree.source

    @property
    def drafted(self) -> int:
        return len(self.tree) - 1


@dataclass(eq=False)
class Request:
    tokens: list[int]  # the prompt, then all that is committed
    rules: Rules
    cycles: list[Cycle] = field(default_factory=list)
    hints: Hints = NO_HINTS
    top_logprobs: int | None = None  # how many it wants beside the chosen token's; None for none
    cached_tokens: int = 0  # of the prompt, whose keys and values were there already
    arrival: int = field(default_factory=count().__next__, init=False)
    has_started: bool = field(default=False, init=False)
    may_draft: bool = field(default=True, init=False)  # until a pass has given it no numbers
    fault: RequestFault | None = field(default=None, init=False)  # that has ended it

    @property
    def room(self) -> int:
        """The depth of the deepest draft that could be of use."""
        return self.rules.max_length - len(self.tokens) - 1

    @property
    def output(self) -> list[int]:
        return [token for cycle in self.cycles for token in cycle.tokens]

    @property
    def finish_reason(self) -> FinishReason | None:
        return self.cycles[-1].finish_reason if self.cycles else None

    def choose_ahead(self, tree: Tree, logits: Tensor) -> Tensor:
        """The target's token after the root, and after all other nodes where that saves waits."""
        if self.rules.is_plain:
            return best_tokens(logits)
        nodes = 1 if logits.is_cpu else self.rules.most_ahead
        return self.rules.choose(logits[:nodes], self.tokens, tree.depths[:nodes])

    def accept(
        self, tree: Tree, logits: Tensor, choices: Sequence[int], peaks: Sequence[float] = ()
    ) -> Cycle:
        """Follows the target's choices down the tree, and appends them as a new cycle.

        It stops before a node without sound logits, which is then the next pass's root.
        """
        rules, tokens = self.rules, self.tokens
        path: list[int] = []
        node: int | None = 0
        finish_reason = None
        while node is not None and finish_reason is None:
            path.append(node)
            is_known = node < len(choices) and not (node and rules.is_constrained)
            tokens.append(
                choices[node] if is_known else int(rules.choose(logits[node, None], tokens))
            )
            rules.advance(tokens[-1])
            finish_reason = rules.finish_reason(tokens)
            node = tree.child(node, tokens[-1])
            if node is not None and not is_sound(logits, node, peaks):
                break
        cycle = Cycle(tokens[-len(path) :], tree, path, finish_reason)
        if self.top_logprobs is not None:
            cycle.logprobs = _logprobs(logits[path], cycle.tokens, self.top_logprobs)
        self.cycles.append(cycle)
        return cycle


def is_sound(logits: Tensor, node: int, peaks: Sequence[float]) -> bool:
    """Whether a node's logits make a distribution. Their maximum shows any NaN or infinity.

    A device sends the maxima of all nodes as `peaks`. On a CPU, only nodes that are reached count.
    """
    return math.isfinite(peaks[node] if peaks else logits[node].float().numpy().max())


def _logprobs(logits: Tensor, tokens: Sequence[int], most: int) -> list[Logprobs]:
    logs = logits.float().log_softmax(1).nan_to_num(_LEAST_LOGPROB).clamp(min=_LEAST_LOGPROB)
    chosen, (values, ids) = logs[range(len(tokens)), tokens], logs.topk(most)
    rows = zip(chosen.tolist(), ids.tolist(), values.tolist(), strict=True)
    return [Logprobs(own, [*zip(*top, strict=True)]) for own, *top in rows]
