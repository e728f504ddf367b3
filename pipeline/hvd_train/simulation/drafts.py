"""What the fallback drafter would offer at any position of a trace."""

import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import NamedTuple

import torch

from hvd.base.constants import LONGEST_DRAFT
from hvd.base.tree import Tree
from hvd.cache.successors import Successors
from hvd.drafters.interface import Drafter
from hvd.drafters.recycling import TokenRecycling
from hvd.native.logits import top_tokens
from hvd.requests.request import Request
from hvd.requests.rules import Rules
from hvd.targets.interface import Block, Scores
from hvd.targets.model import Model
from hvd_train.common.corpus import Trace
from hvd_train.common.progress import progress

_TOKENS_PER_PASS = 128


class Fallback(NamedTuple):
    tree_at: Callable[[Trace, int, int], Tree]  # of a position, and the token before it
    cost: float = 0.0  # of one proposal
    is_model: bool = False


NO_FALLBACK = Fallback(lambda trace, position, root: Tree.chain(root))


def fixed_recycling(draft_tokens: int, table: Successors, cost: float = 0.0) -> Fallback:
    """Token Recycling without a target: its table stays as the training traces made it."""
    after = cache(lambda root: TokenRecycling(draft_tokens).grow(root, LONGEST_DRAFT, table, {}))
    return Fallback(lambda trace, position, root: after(root), cost)


def recorded_fallback(
    model: Model, drafter: Drafter, successors: Successors, traces: Sequence[Trace]
) -> Fallback:
    """Runs the real drafter along traces that stand alone. Its cost is in seconds.

    Token Recycling does a little better live, where it learns from rejected drafts as well.
    """
    trees: dict[str, list[Tree]] = {trace.request.id: [] for trace in traces}
    seconds = []
    with progress("running the drafter", len(traces)) as advance:
        for trace in traces:
            for tree, took in proposals(model, drafter, successors, trace):
                trees[trace.request.id].append(tree)
                seconds.append(took)
            advance(1)
    is_model = not isinstance(drafter, TokenRecycling)
    return Fallback(lambda t, at, _: trees[t.request.id][at], statistics.median(seconds), is_model)


@torch.inference_mode()
def proposals(
    model: Model, drafter: Drafter, successors: Successors, trace: Trace
) -> Iterator[tuple[Tree, float]]:
    """The drafter's tree at each position, and its seconds, from one pass over the trace."""
    tokens, output = trace.request.prompt_ids.tolist(), trace.output.tolist()
    session, unseen = model.target.open(1, len(tokens) + len(output), drafter.taps), tokens[:-1]
    drafting = drafter.open(1, successors, False)
    drafting.start(0)
    request = Request(tokens, Rules(len(tokens) + model.room_after(len(tokens))))
    for first in range(0, len(output), _TOKENS_PER_PASS):
        part = output[first : first + _TOKENS_PER_PASS]
        logits, hidden = session.verify({0: Block(unseen, Tree.chain(tokens[-1], part[:-1]))})[0]
        hidden_row, top = 0, top_tokens(logits) if drafter.reads_predictions else None
        for row, token in enumerate(part):
            started = time.perf_counter()
            yield drafting.propose({0: request})[0], time.perf_counter() - started
            block = Block(unseen, Tree.chain(tokens[-1]))
            tapped = None if hidden is None else hidden[hidden_row : hidden_row + len(block)]
            drafting.observe(
                0, block, Scores(logits[row : row + 1], tapped), [0], top and top.rows([row])
            )
            hidden_row, unseen = hidden_row + len(block), []
            tokens.append(token)
        session.keep(0, range(len(part)))
