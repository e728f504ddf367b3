"""The tokens that might follow a cursor, from every source, and the features of each."""

from typing import NamedTuple

import numpy as np

from hvd.base.jit import Record, kernel
from hvd.cache.automaton import (
    BEST_EDGE,
    COUNT,
    FIRST_EDGE,
    LENGTH,
    LINK,
    NONE,
    ROOT,
    SIBLING,
    TARGET,
    TOKEN,
    Automaton,
    Ints,
    find_edge,
    suffix_node,
)
from hvd.cache.cursor import LONGEST_SKIP, source_edge
from hvd.cache.features import CLASS_NAMES, CLASSES, Floats, TokenClasses

MOST_CANDIDATES = 16
_MATCHES_TRIED = 3  # per index, from the longest down
_RIVALS_TRIED = 3  # other tokens that have followed the longest match
_LEAST_PROBABILITY = 0.05
_PERCENT = 100  # the network takes log(1 + x), which would leave a fraction nearly as it is

_OF_INDEX = (
    "longest_match",
    "longest_count",
    "hit_rate",
    "match",
    "count",
    "share",
    "is_best",
    "pair_count",
    "pair_share",
)
_OF_TABLE = ("probability", "top_probability")
CANDIDATE_FEATURES = (
    *(f"{index}_{name}" for index in ("request", "global") for name in _OF_INDEX),
    *(f"{table}_{name}" for table in ("lasting", "recent") for name in _OF_TABLE),
    *("resumes", "resumes_later", "copied", "since_copy"),
    *("depth", "generated_length", "confidence"),
    *(f"{token}_{name}" for token in ("parent", "own") for name in CLASS_NAMES),
)
_MATCH = _OF_INDEX.index("match")
_GLOBAL, _LASTING, _RECENT, _COPY, _PLACE, _PARENT, _OWN = map(
    CANDIDATE_FEATURES.index,
    (
        "global_longest_match",
        "lasting_probability",
        "recent_probability",
        "resumes",
        "depth",
        "parent_whitespace",
        "own_whitespace",
    ),
)


class Tables(NamedTuple):
    """What the target has predicted after each token: before this request, and in it."""

    lasting_ids: Ints
    lasting_probabilities: Floats
    recent_ids: Ints
    recent_probabilities: Floats
    confidence: Floats  # one number: the probability of the last committed token, or 0 if unknown
    token_classes: TokenClasses


@kernel
def _offer(tokens: Ints, count: int, token: int) -> int:
    for index in range(count):
        if tokens[index] == token:
            return count
    if count == MOST_CANDIDATES:
        return count
    tokens[count] = token
    return count + 1


@kernel
def _offer_from_index(tokens: Ints, count: int, automaton: Automaton, longest: int) -> int:
    rows = automaton.rows
    if longest == ROOT:
        return count
    node, last, tried = longest, NONE, 0
    while node != ROOT and tried < _MATCHES_TRIED:
        token = rows[rows[node, BEST_EDGE], TOKEN]
        if token != last:
            count, last, tried = _offer(tokens, count, token), token, tried + 1
        node = rows[node, LINK]
    edge = rows[longest, FIRST_EDGE]
    for _ in range(_RIVALS_TRIED):
        if edge != NONE:
            count, edge = _offer(tokens, count, rows[edge, TOKEN]), rows[edge, SIBLING]
    return count


@kernel
def _offer_from_table(tokens: Ints, count: int, ids: Ints, probabilities: Floats) -> int:
    for rank in range(len(ids)):
        if probabilities[rank] >= _LEAST_PROBABILITY:
            count = _offer(tokens, count, ids[rank])
    return count


@kernel
def _describe_in_index(
    out: Floats, automaton: Automaton, match: Record, pair: int, token: int
) -> None:
    rows = automaton.rows
    out[0], out[1], out[2] = match.length, rows[match.node, COUNT], _PERCENT * match.hit_rate
    node, length = match.node, match.length
    edge = find_edge(automaton, pair, token)
    if edge == NONE:  # so no longer match goes on with it either
        node, length = ROOT, 0
    elif pair != ROOT:
        out[7] = rows[rows[edge, TARGET], COUNT]
        out[8] = _PERCENT * out[7] / rows[pair, COUNT]
    edge = find_edge(automaton, node, token)
    while edge == NONE and node != ROOT:
        node = rows[node, LINK]
        length, edge = rows[node, LENGTH], find_edge(automaton, node, token)
    if edge != NONE:
        out[3], out[4] = length + 1, rows[rows[edge, TARGET], COUNT]
        if node != ROOT:
            out[5], out[6] = _PERCENT * out[4] / rows[node, COUNT], edge == rows[node, BEST_EDGE]


@kernel
def _describe_in_table(out: Floats, ids: Ints, probabilities: Floats, token: int) -> None:
    for rank in range(len(ids)):
        out[0] += _PERCENT * probabilities[rank] * (ids[rank] == token)
        out[1] = max(out[1], _PERCENT * probabilities[rank])


@kernel
def _describe_classes(out: Floats, classes: TokenClasses, token: int) -> None:
    bits = classes[token] if token < len(classes) else 0
    for bit in range(CLASSES):
        out[bit] = bits >> bit & 1


@kernel
def is_cached(features: Floats) -> bool:
    """Whether the suffix cache offers this candidate, and not just the target's predictions."""
    return bool(max(features[_MATCH], features[_GLOBAL + _MATCH]) > 1 or features[_COPY])


@kernel
def find_candidates(
    cursor: Record,
    depth: int,
    generated: int,
    request: Automaton,
    shared: Automaton,
    tables: Tables,
    tokens: Ints,
    features: Floats,
    given: int,
) -> int:
    """Adds to the first `given` of `tokens`, describes them all, and returns how many there are."""
    row = min(cursor.token, len(tables.lasting_ids) - 1)  # a tokenizer may outnumber its model
    lasting_ids, lasting = tables.lasting_ids[row], tables.lasting_probabilities[row]
    recent_ids, recent = tables.recent_ids[row], tables.recent_probabilities[row]
    here, there = cursor.in_request, cursor.in_global
    count = _offer_from_index(tokens, given, request, here.node)
    count = _offer_from_index(tokens, count, shared, there.node)
    for skip in range(2):
        edge = source_edge(cursor, request, skip)
        if edge != NONE:
            count = _offer(tokens, count, request.rows[edge, TOKEN])
    count = _offer_from_table(tokens, count, recent_ids, recent)
    count = _offer_from_table(tokens, count, lasting_ids, lasting)

    pair_here, pair_there = suffix_node(request, here.node, 1), suffix_node(shared, there.node, 1)
    for number in range(count):
        out, token = features[number], tokens[number]
        for column in range(len(out)):
            out[column] = 0
        _describe_in_index(out, request, here, pair_here, token)
        _describe_in_index(out[_GLOBAL:], shared, there, pair_there, token)
        _describe_in_table(out[_LASTING:], lasting_ids, lasting, token)
        _describe_in_table(out[_RECENT:], recent_ids, recent, token)
        for skip in range(LONGEST_SKIP, -1, -1):
            edge = source_edge(cursor, request, skip)
            if edge != NONE and request.rows[edge, TOKEN] == token:
                out[_COPY], out[_COPY + 1] = skip == 0, skip
        out[_COPY + 2], out[_COPY + 3] = cursor.copied, cursor.since_copy
        out[_PLACE], out[_PLACE + 1] = depth, generated + depth
        out[_PLACE + 2] = 0 if depth else _PERCENT * tables.confidence[0]
        _describe_classes(out[_PARENT:], tables.token_classes, cursor.token)
        _describe_classes(out[_OWN:], tables.token_classes, token)
    return count


@kernel
def _blend(ids: Ints, probabilities: Floats, new_ids: Ints, new: Floats, weight: float) -> None:
    for rank in range(len(ids)):
        probabilities[rank] *= 1 - weight
    for place in range(len(new_ids)):
        slot = 0
        for rank in range(len(ids)):
            if ids[rank] == new_ids[place] and probabilities[rank] > 0:
                slot = rank
                break
            if probabilities[rank] < probabilities[slot]:
                slot = rank
        added = np.float32(weight * new[place])
        if ids[slot] == new_ids[place]:
            probabilities[slot] += added
        elif added > probabilities[slot]:
            ids[slot], probabilities[slot] = new_ids[place], added


@kernel
def record_predictions(
    table_ids: Ints, table: Floats, tokens: Ints, ids: Ints, probabilities: Floats, weights: Floats
) -> None:
    """Mix a row of predictions into each token's. An empty row takes the new one whole."""
    for row in range(len(tokens)):
        known, total = table[tokens[row]], 0.0
        for probability in known:
            total += probability
        weight = weights[row] if total else 1.0
        _blend(table_ids[tokens[row]], known, ids[row], probabilities[row], weight)
