"""The one decode loop: propose, allocate, verify, commit."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field

import torch

from hvd.allocator import Allocator
from hvd.cache.suffix_cache import SuffixCache
from hvd.drafters.interface import Drafter
from hvd.last_turn import LastTurn
from hvd.models import Model
from hvd.policies import Policy
from hvd.rules import FinishReason, Rules
from hvd.targets.interface import Block, Drafts
from hvd.tree import Source, Tree

_FIRST_OUTPUT_ROOM = 256


@dataclass(frozen=True)
class Cycle:
    """One pass of the target."""

    tokens: list[int]  # the accepted draft tokens, then one of the target's own
    source: Source
    drafted: int
    finish_reason: FinishReason | None


@dataclass
class Engine:
    model: Model
    cache: SuffixCache
    drafter: Drafter
    allocator: Callable[[], Allocator]  # made when first needed, since that may time the model
    last_turn: LastTurn = field(default_factory=LastTurn)

    @torch.inference_mode()
    def decode(
        self, prompt: Sequence[int], max_new_tokens: int, policy: Policy, remember: bool = True
    ) -> Iterator[Cycle]:
        """Without `remember`, a request neither teaches the caches nor reuses the last turn."""
        target = self.model.target
        rules = self.model.rules_for(prompt, max_new_tokens)
        if target.drafts == Drafts.NONE:
            policy = Policy()
        allocator = self.allocator() if policy.merges_sources else None
        drafting = self.drafter.open(remember) if policy.uses_drafter else None
        taps = self.drafter.taps if drafting else ()
        reuses = remember and not taps  # a head needs the hidden states of the whole prompt
        expected_length = len(prompt) + min(max_new_tokens, _FIRST_OUTPUT_ROOM)
        session = self.last_turn.resume(prompt if reuses else (), expected_length)
        session = session or target.open(1, expected_length, taps)
        tokens = list(prompt)
        finish_reason = None

        with self.cache.request(prompt, remember) if policy.uses_cache else nullcontext() as lookup:
            if allocator and lookup:
                drafting = allocator.open(lookup, remember)
            while finish_reason is None:
                tree = policy.allocate(lookup, drafting, tokens, rules.max_length - len(tokens) - 1)
                if target.drafts == Drafts.CHAINS:
                    tree = tree.first_chain()

                block = Block(tokens[session.lengths[0] : -1], tree)
                scores = session.verify([block])
                path, committed, finish_reason = accept(tree, scores.logits, tokens, rules)

                session.keep([path])
                tokens += committed
                if lookup:
                    lookup.extend(committed)
                if drafting:
                    drafting.observe(block, scores, path)
                yield Cycle(committed, tree.source, len(tree) - 1, finish_reason)
        if reuses:
            self.last_turn.keep(target, session, tokens)


def accept(
    tree: Tree, logits: torch.Tensor, context: list[int], rules: Rules
) -> tuple[list[int], list[int], FinishReason | None]:
    """Follow the target's choices down the tree. Returns the path and the tokens chosen on it."""
    best = logits.argmax(-1).tolist() if rules.is_plain else None
    path: list[int] = []
    chosen: list[int] = []
    node: int | None = 0
    finish_reason = None
    while node is not None and finish_reason is None:
        token = best[node] if best else rules.choose(logits[node], context + chosen)
        path.append(node)
        chosen.append(token)
        finish_reason = rules.finish_reason(token, len(context) + len(chosen))
        node = tree.child(node, token)
    return path, chosen, finish_reason
