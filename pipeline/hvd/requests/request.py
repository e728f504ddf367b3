"""A request, while it is decoded."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from torch import Tensor

from hvd.base.tree import Source, Tree
from hvd.cache.suffix_cache import NO_HINTS, Hints
from hvd.native.logits import best_tokens
from hvd.requests.rules import FinishReason, Rules


@dataclass
class Cycle:
    """A request's share of one pass of the target."""

    tokens: list[int]  # the accepted draft tokens, then one of the target's own
    sources: list[Source]  # of each of those
    source: Source
    drafted: int
    finish_reason: FinishReason | None
    seconds: float = 0.0  # of the whole pass, with its drafting


@dataclass(eq=False)
class Request:
    tokens: list[int]  # the prompt, then all that is committed
    rules: Rules
    cycles: list[Cycle] = field(default_factory=list)
    hints: Hints = NO_HINTS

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
        self, tree: Tree, logits: Tensor, choices: Sequence[int]
    ) -> tuple[list[int], FinishReason | None]:
        """Follow the target's choices down the tree, and append them. Returns the path."""
        rules, tokens = self.rules, self.tokens
        path: list[int] = []
        node: int | None = 0
        finish_reason = None
        while node is not None and finish_reason is None:
            path.append(node)
            is_known = node < len(choices)
            tokens.append(
                choices[node] if is_known else int(rules.choose(logits[node, None], tokens))
            )
            if rules.sampler:
                rules.sampler.advance()
            finish_reason = rules.finish_reason(tokens)
            node = tree.child(node, tokens[-1])
        return path, finish_reason
