"""Takes in what a pass has brought, for the whole batch in one call."""

from collections.abc import Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from hvd.allocation.calibrator import FIRST_WEIGHTS, SIGNAL, adjust, calibrated
from hvd.allocation.context import DraftContext
from hvd.allocation.slots import nodes_of, slot_at, weights_of
from hvd.base.jit import Record, kernel
from hvd.base.tree import DRAFT_SOURCES
from hvd.cache.automaton import NONE, Ints, automaton_at, has_room
from hvd.cache.sources import note_confidence, observe
from hvd.cache.state import STATE, advance
from hvd.native.arrays import array_at
from hvd.native.logits import Predictions

DRAFTED, PREDICTED, ACCEPTED = range(3)
_NO_PREDICTIONS = Predictions(np.zeros((0, 1), np.int32), np.zeros((0, 1), np.float32))
_ON_PATH = 2.0  # in place of a chance, for a node that was accepted


class Outcome(NamedTuple):
    """Of one request."""

    context: DraftContext
    tokens: Sequence[int]  # all that it has gained since its last outcome
    of_pass: int  # how many of the last ones this pass has given
    verified: int  # the first nodes of its draft, with the root
    first_row: int  # of the predictions after those nodes


class Ledger:
    """Its `counts` go by sampling, by source, and by DRAFTED, PREDICTED and ACCEPTED."""

    def __init__(self, shipped: Sequence[float] = tuple(FIRST_WEIGHTS)) -> None:
        """Tokens are predicted by a calibrator's `shipped` weights, or drift would not show."""
        self.counts = np.zeros((2, len(DRAFT_SOURCES), 3))
        self._shipped, self._errors = np.array(shipped, float), np.zeros(len(SIGNAL))

    def commit(self, outcomes: Sequence[Outcome], predictions: Predictions | None) -> None:
        """Each request's indexes, tables and calibrator learn from its tokens."""
        rows = np.array([(it[0].slot.address, len(it[1]), *it[2:]) for it in outcomes], np.int64)
        tokens = np.fromiter(chain.from_iterable(it.tokens for it in outcomes), np.int32)
        ids, probabilities = map(np.ascontiguousarray, predictions or _NO_PREDICTIONS)
        given: Any = rows, tokens, ids, probabilities, self._shipped, self._errors, self.counts
        done = 0
        while outcomes and (done := _commit(done, *given)) < len(outcomes):
            context, new = outcomes[done][:2]
            assert context.lookup
            context.lookup.make_room(len(new))  # kernels cannot allocate
        for context, new, *_ in outcomes:
            context.root, context.length = new[-1], context.length + len(new)
            if context.lookup:
                context.lookup.output += new


@kernel
def _count(nodes: Record, slot: Record, shipped: np.ndarray, counts: np.ndarray) -> None:
    nodes[0].chance = 1.0
    for number in range(1, len(nodes)):
        node = nodes[number]
        if slot.has_signals:
            node.chance = nodes[node.parent].chance * calibrated(node.signals, shipped)
        counts[slot.is_sampled, node.source, DRAFTED] += 1
        counts[slot.is_sampled, node.source, PREDICTED] += node.chance


@kernel
def _mark_path(nodes: Record, accepted: Ints, counts: np.ndarray) -> int:
    """Returns its last node."""
    last, depth, nodes[0].chance = 0, 0, _ON_PATH
    for number in range(1, len(nodes)):
        node = nodes[number]
        if depth < len(accepted) and node.parent == last and node.token == accepted[depth]:
            last, depth, node.chance = number, depth + 1, _ON_PATH
            counts[node.source, ACCEPTED] += 1
    return last


@kernel
def _calibrate(nodes: Record, weights: np.ndarray, errors: np.ndarray) -> None:
    """From the nodes whose parent was accepted."""
    for signal in range(len(errors)):
        errors[signal] = 0
    for number in range(1, len(nodes)):
        node = nodes[number]
        if nodes[node.parent].chance == _ON_PATH:
            error = (node.chance == _ON_PATH) - calibrated(node.signals, weights)
            for signal in range(len(errors)):
                errors[signal] += error * node.signals[signal]
    adjust(weights, errors)


@kernel
def _commit(
    first: int,
    rows: np.ndarray,
    tokens: Ints,
    ids: Ints,
    probabilities: np.ndarray,
    shipped: np.ndarray,
    errors: np.ndarray,
    counts: np.ndarray,
) -> int:
    """Returns the first row whose indexes lack room, or else the number of rows."""
    end = 0
    for row in range(len(rows)):
        address, count, of_pass, verified, predicted = rows[row]
        slot, new, end = slot_at(address), tokens[end : end + count], end + count
        if row < first:
            continue
        nodes, states = nodes_of(slot)[: min(verified, slot.size)], array_at(slot.state, 1, STATE)
        if slot.state:
            state = states[0]
            fits = state.only_reads or has_room(automaton_at(state.shared), count)
            if not fits or not has_room(automaton_at(state.request), count):
                return row
            nodes[0].token = new[count - of_pass - 1] if count > of_pass else state.cursor.token
            advance(states, new)
        _count(nodes, slot, shipped, counts)
        last = _mark_path(nodes, new[count - of_pass : count - 1], counts[slot.is_sampled])
        if slot.has_signals:
            _calibrate(nodes, weights_of(slot), errors)
        if slot.sources and predicted != NONE and predicted + len(nodes) <= len(ids):
            for is_accepted in (False, True):  # the path comes last, as its context was true
                for number in range(len(nodes)):
                    if (nodes[number].chance == _ON_PATH) == is_accepted:
                        after = ids[predicted + number], probabilities[predicted + number]
                        observe(slot.sources, nodes[number].token, *after, is_accepted, slot.lasts)
            after = ids[predicted + last], probabilities[predicted + last]
            note_confidence(slot.sources, new[count - 1], *after)
        slot.size = 1
    return len(rows)
