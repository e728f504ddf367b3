"""A smaller model with the target's tokenizer, drafting a chain."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from torch import Tensor

from hvd.drafters.follower import Follower
from hvd.lessons import Lessons
from hvd.logits import best_tokens
from hvd.models import Model
from hvd.request import Request
from hvd.targets.interface import Block, Scores
from hvd.tree import Tree


@dataclass(frozen=True)
class SmallModel:
    model: Model
    vocabulary: int  # that it shares with the target; their embeddings may be padded differently
    draft_tokens: int
    least_chance: float = 0.3  # each token costs a pass, which a chain this unlikely won't repay
    taps: Sequence[int] = ()

    def open(self, rows: int, lessons: Lessons) -> "SmallModelDrafting":
        return SmallModelDrafting(self, rows)


@dataclass
class Chain:
    tokens: list[int] = field(default_factory=list)
    steps: list[float] = field(default_factory=list)  # how sure the model was of each
    distributions: list[Tensor] = field(default_factory=list)  # at temperature 1


class SmallModelDrafting:
    def __init__(self, drafter: SmallModel, rows: int) -> None:
        self._drafter = drafter
        self._follower = Follower(drafter.model, drafter.vocabulary, rows)

    def start(self, row: int, shared: int) -> None:
        self._follower.start(row, shared)

    def propose(self, requests: Mapping[int, Request]) -> dict[int, Tree]:
        return {
            row: Tree.chain(requests[row].tokens[-1], chain.tokens, "drafter", chain.steps)
            for row, chain in self.chains(requests).items()
        }

    def chains(self, requests: Mapping[int, Request]) -> dict[int, Chain]:
        """All rows step together."""
        drafter, follower = self._drafter, self._follower
        depths = {
            row: min(
                request.room, drafter.draft_tokens, drafter.model.room_after(len(request.tokens))
            )
            for row, request in requests.items()
        }
        chains = {row: Chain() for row in requests}
        blocks = {
            row: follower.catch_up(row, requests[row].tokens) for row in depths if depths[row] > 0
        }
        while blocks:
            logits, blocks = follower.read(blocks), {}
            for row in logits:
                chain = chains[row]
                _extend(chain, logits[row], requests[row])
                if (
                    len(chain.tokens) < depths[row]
                    and math.prod(chain.steps) >= drafter.least_chance
                ):
                    blocks[row] = follower.go_on(row, chain.tokens[-1])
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
