"""The tokens that might follow a cursor, from every source, and the features of each."""

from typing import NamedTuple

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
from hvd.cache.features import CLASS_NAMES, CLASSES, Floats, TokenClasses, named_columns
from hvd.cache.successors import Successors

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
_AT, _IN_INDEX, _IN_TABLE = map(named_columns, (CANDIDATE_FEATURES, _OF_INDEX, _OF_TABLE))


class CacheView(NamedTuple):
    """All that kernels read of one request's sources."""

    states: Record
    request: Automaton
    shared: Automaton
    index_depth: int
    lasting: Successors  # what the target predicted after each token, before this request
    recent: Successors  # and in it
    confidence: float  # the probability of the last committed token, or 0 if unknown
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
    rows, at, node, length = automaton.rows, _IN_INDEX, match.node, match.length
    out[at.longest_match], out[at.longest_count] = length, rows[node, COUNT]
    out[at.hit_rate] = _PERCENT * match.hit_rate
    edge = find_edge(automaton, pair, token)
    if edge == NONE:  # so no longer match goes on with it either
        node, length = ROOT, 0
    elif pair != ROOT:
        out[at.pair_count] = rows[rows[edge, TARGET], COUNT]
        out[at.pair_share] = _PERCENT * out[at.pair_count] / rows[pair, COUNT]
    edge = find_edge(automaton, node, token)
    while edge == NONE and node != ROOT:
        node = rows[node, LINK]
        length, edge = rows[node, LENGTH], find_edge(automaton, node, token)
    if edge != NONE:
        out[at.match], out[at.count] = length + 1, rows[rows[edge, TARGET], COUNT]
        if node != ROOT:
            out[at.share] = _PERCENT * out[at.count] / rows[node, COUNT]
            out[at.is_best] = edge == rows[node, BEST_EDGE]


@kernel
def _describe_in_table(out: Floats, ids: Ints, probabilities: Floats, token: int) -> None:
    for rank in range(len(ids)):
        percent = _PERCENT * probabilities[rank]
        out[_IN_TABLE.probability] += percent * (ids[rank] == token)
        out[_IN_TABLE.top_probability] = max(out[_IN_TABLE.top_probability], percent)


@kernel
def _describe_classes(out: Floats, classes: TokenClasses, token: int) -> None:
    bits = classes[token] if token < len(classes) else 0
    for bit in range(CLASSES):
        out[bit] = bits >> bit & 1


@kernel
def is_cached(features: Floats) -> bool:
    """Whether the suffix cache offers this candidate, and not just the target's predictions."""
    longest = max(features[_AT.request_match], features[_AT.global_match])
    return bool(longest > 1 or features[_AT.resumes])


@kernel
def find_candidates(
    cursor: Record, depth: int, view: CacheView, tokens: Ints, features: Floats, given: int
) -> int:
    """Adds to the first `given` of `tokens`, describes them all, and returns how many there are."""
    request, shared, generated = view.request, view.shared, view.states[0].generated
    row = min(cursor.token, len(view.lasting.ids) - 1)  # a tokenizer may outnumber its model
    lasting_ids, lasting = view.lasting.ids[row], view.lasting.probabilities[row]
    recent_ids, recent = view.recent.ids[row], view.recent.probabilities[row]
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
        _describe_in_index(out[_AT.global_longest_match :], shared, there, pair_there, token)
        _describe_in_table(out[_AT.lasting_probability :], lasting_ids, lasting, token)
        _describe_in_table(out[_AT.recent_probability :], recent_ids, recent, token)
        for skip in range(LONGEST_SKIP, -1, -1):
            edge = source_edge(cursor, request, skip)
            if edge != NONE and request.rows[edge, TOKEN] == token:
                out[_AT.resumes], out[_AT.resumes_later] = skip == 0, skip
        out[_AT.copied], out[_AT.since_copy] = cursor.copied, cursor.since_copy
        out[_AT.depth], out[_AT.generated_length] = depth, generated + depth
        out[_AT.confidence] = 0 if depth else _PERCENT * view.confidence
        _describe_classes(out[_AT.parent_whitespace :], view.token_classes, cursor.token)
        _describe_classes(out[_AT.own_whitespace :], view.token_classes, token)
    return count
