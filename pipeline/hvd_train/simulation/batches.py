"""Times HVD's own work in a server's step, with known outputs in place of a target."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import cycle, islice
from typing import Any

import torch

from hvd.allocation.context import DraftContext
from hvd.allocation.costs import PassCosts
from hvd.allocation.outcomes import Ledger, Outcome
from hvd.allocation.policy import Policy
from hvd.base.constants import LARGEST_TREE, SERVED_DRAFT_TOKENS
from hvd.cache.automaton import Ints
from hvd.cache.successors import Successors
from hvd.engine.tenant import Tenant
from hvd.native.logits import Predictions
from hvd_train.common.corpus import Trace, whole_prompts

Call = tuple[Ints, list[int]]  # a prompt and its output

_MOST_CALLS = 256


def spread_calls(traces: Sequence[Trace]) -> Iterator[Call]:
    """An even sample, without end."""
    turns = sorted(traces, key=lambda it: it.request.conversation)
    pairs = zip(whole_prompts(it.request for it in turns), turns, strict=True)
    sample = islice(pairs, 0, None, max(1, len(turns) // _MOST_CALLS))
    return cycle((prompt, it.output.tolist()) for prompt, it in sample if len(it.output))


@dataclass
class _Running:
    context: DraftContext
    rest: list[int]  # of its output


@contextmanager
def _one_thread() -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@_one_thread()
def proposer_seconds(
    tenant: Tenant,
    policy: Policy,
    calls: Iterator[Call],
    costs: PassCosts,
    rows: int,
    steps: int,
    **how: Any,
) -> float:
    """For one request in one step: to plan its draft, and to take in what came of it.

    It runs on one thread and counts that thread's own time, so other work on the machine does not
    show. The first step is left out, and so is the indexing of prompts, which every cache needs.
    """

    def start() -> _Running:
        prompt, output = next(calls)
        return _Running(tenant.open(policy, prompt, 0, **how), output)

    running, ledger, seconds = [start() for _ in range(rows)], Ledger(), []
    predictions = Predictions(*Successors.empty(LARGEST_TREE))  # blank, but they take their time
    for _ in range(1 + steps):
        started = time.thread_time()
        for each in running:
            each.context.max_length = each.context.length + 1 + SERVED_DRAFT_TOKENS
        contexts = {row: each.context for row, each in enumerate(running)}
        trees, outcomes = policy.plan(contexts, None, lambda: costs), []
        planning = time.thread_time() - started
        for each, tree in zip(running, trees.values(), strict=True):
            count = len(tree.path_along(each.rest))
            new, each.rest = each.rest[:count], each.rest[count:]
            outcomes.append(Outcome(each.context, new, len(new), len(tree), 0))
        started = time.thread_time()
        ledger.commit(outcomes, predictions)
        seconds.append(planning + time.thread_time() - started)
        running = [each if each.rest else start() for each in running]
    return sum(seconds[1:]) / (steps * rows)
