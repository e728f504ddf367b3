"""Finds what the cache and the fallback drafter would offer at every position of a trace."""

import time
from collections.abc import Sequence
from functools import cache

import torch

from hvd.allocation.context import LearnedState
from hvd.base.settings import LONGEST_DRAFT
from hvd.base.tree import Tree
from hvd.cache.automaton import Ints
from hvd.cache.features import Floats
from hvd.cache.successors import Successors
from hvd.drafters.interface import Drafter
from hvd.drafters.recycling import TokenRecycling
from hvd.requests.request import Request
from hvd.requests.rules import Rules
from hvd.targets.interface import Block, Drafts, Scores
from hvd.targets.model import Model
from hvd_train.replay.states import DRAFT_LENGTH
from hvd_train.simulation.cycles import Course, Offers
from hvd_train.training.network import FeatureNetwork
from hvd_train.training.quality import SUFFIX_SCORE

_TOKENS_PER_PASS = 128


def make_course(
    workload: str, features: Floats, accepted: Ints, network: FeatureNetwork, fallback: Offers
) -> Course:
    scores = features[:, SUFFIX_SCORE].tolist()
    predicted = network(torch.from_numpy(features)).tolist()
    return Course(
        workload,
        Offers(features[:, DRAFT_LENGTH].astype(int).tolist(), accepted.tolist()),
        fallback,
        {"suffix": scores, "frequency_hybrid": scores, "hvd": predicted},
    )


@torch.inference_mode()
def drafter_offers(
    model: Model, drafter: Drafter, successors: Successors, prompt: list[int], output: list[int]
) -> tuple[Offers, list[float]]:
    """Run the real drafter along a trace, feeding it the target's passes over that trace.

    Also returns the seconds that each proposal took. Token Recycling does a little better live,
    where it learns from rejected drafts as well.
    """
    session = model.target.open(1, len(prompt) + len(output), drafter.taps)
    drafting = drafter.open(1, LearnedState(successors))
    drafting.start(0, 0)
    tokens, unseen = list(prompt), prompt[:-1]
    request = Request(tokens, Rules(len(prompt) + model.room_after(len(prompt))))
    offers, seconds = Offers(), []
    for first in range(0, len(output), _TOKENS_PER_PASS):
        part = output[first : first + _TOKENS_PER_PASS]
        logits, hidden = session.verify({0: Block(unseen, Tree.chain(tokens[-1], part[:-1]))})[0]
        hidden_row = 0
        for row, token in enumerate(part):
            started = time.perf_counter()
            tree = drafting.propose({0: request})[0]
            seconds.append(time.perf_counter() - started)
            if model.target.drafts == Drafts.CHAINS:
                tree = tree.first_chain()
            offers.add(tree, output[first + row : first + row + len(tree)])

            block = Block(unseen, Tree.chain(tokens[-1]))
            tapped = None if hidden is None else hidden[hidden_row : hidden_row + len(block)]
            drafting.observe(0, block, Scores(logits[row : row + 1], tapped), [0])
            hidden_row += len(block)
            unseen = []
            tokens.append(token)
        session.keep(0, range(len(part)))
    return offers, seconds


class FixedRecycling:
    """Token Recycling without a model: its table stays as the training logs made it."""

    def __init__(self, drafter: TokenRecycling, table: Successors) -> None:
        self._tree_after = cache(lambda token: drafter.grow(token, LONGEST_DRAFT, table, {}))

    def offers(self, last_prompt_token: int, output: Sequence[int]) -> Offers:
        offers = Offers()
        for position, root in enumerate([last_prompt_token, *output[:-1]]):
            tree = self._tree_after(root)
            offers.add(tree, output[position : position + len(tree)])
        return offers
