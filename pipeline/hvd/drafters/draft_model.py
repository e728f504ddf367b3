"""A smaller model with the target's tokenizer, drafting a chain."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from torch import Tensor

from hvd.allocation.context import LearnedState
from hvd.base.tree import Tree
from hvd.drafters.draft_session import DraftModelSession
from hvd.native.logits import best_tokens
from hvd.requests.request import Request
from hvd.targets.interface import Block, Scores
from hvd.targets.model import Model


@dataclass(frozen=True)
class DraftModel:
    model: Model
    vocabulary: int  # that it shares with the target; their embeddings may be padded differently
    draft_tokens: int
    least_chance: float = 0.3  # each token costs a pass, which a chain this unlikely won't repay
    taps: Sequence[int] = ()

    def open(self, rows: int, lessons: LearnedState) -> "DraftModelDrafting":
        return DraftModelDrafting(self, rows)


@dataclass
class Chain:
    tokens: list[int] = field(default_factory=list)
    steps: list[float] = field(default_factory=list)  # how sure the model was of each
    distributions: list[Tensor] = field(default_factory=list)  # at temperature 1


class DraftModelDrafting:
    def __init__(self, drafter: DraftModel, rows: int) -> None:
        self._drafter = drafter
        self._session = DraftModelSession(drafter.model, drafter.vocabulary, rows)

    def start(self, row: int, shared: int) -> None:
        self._session.start(row, shared)

    def propose(self, requests: Mapping[int, Request]) -> dict[int, Tree]:
        return {
            row: Tree.chain(requests[row].tokens[-1], chain.tokens, "drafter", chain.steps)
            for row, chain in self.chains(requests).items()
        }

    def chains(self, requests: Mapping[int, Request]) -> dict[int, Chain]:
        """All rows step together."""
        drafter, session = self._drafter, self._session
        depths = {
            row: min(
                request.room, drafter.draft_tokens, drafter.model.room_after(len(request.tokens))
            )
            for row, request in requests.items()
        }
        chains = {row: Chain() for row in requests}
        blocks = {
            row: session.catch_up(row, requests[row].tokens) for row in depths if depths[row] > 0
        }
        while blocks:
            logits, blocks = session.read(blocks), {}
            for row in logits:
                chain = chains[row]
                _extend(chain, logits[row], requests[row])
                if (
                    len(chain.tokens) < depths[row]
                    and math.prod(chain.steps) >= drafter.least_chance
                ):
                    blocks[row] = session.go_on(row, chain.tokens[-1])
        return chains

    def observe(self, row: int, block: Block, scores: Scores, path: Sequence[int]) -> None:
        """It needs only the tokens, which `propose` is given."""


def _extend(chain: Chain, logits: Tensor, request: Request) -> None:
    distribution = logits[0].softmax(0)
    if sampler := request.rules.sampler:
        token, step = sampler.guess(logits[0], len(chain.tokens))
    else:
        (token,) = best_tokens(logits)
        step = float(distribution[token])
    chain.tokens.append(token)
    chain.steps.append(step)
    chain.distributions.append(distribution)
