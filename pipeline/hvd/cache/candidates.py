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
from hvd.cache.cursor import LONGEST_SKIP, source_edge, suppose
from hvd.cache.features import CLASS_NAMES, CLASSES, Floats, TokenClasses, named_columns
from hvd.cache.retrieval.search import (
    RETRIEVAL_FEATURES,
    RetrievalView,
    describe_retrieved,
    find_neighbours,
)
from hvd.cache.successors import Successors

MOST_CANDIDATES = 24
_MOST_OFFERS = 8  # of a drafter
_MATCHES_TRIED = 3  # per index, from the longest down
_RIVALS_TRIED = 3  # other tokens that have followed the longest match
_LEAST_PROBABILITY, _LEAST_VOTE = 0.05, 0.005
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
    *RETRIEVAL_FEATURES,
    *("drafter_odds", "drafter_top_odds", "drafter_rivals"),
)
CANDIDATE = np.dtype(
    [
        ("token", np.int64),
        ("offer", np.int64),  # its place among the drafter's offers
        ("entry", np.int64),  # the earlier position whose key stands for its own
        ("similarity", np.float64),  # of that position's parent to its own parent
    ],
    align=True,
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
    retrieval: RetrievalView
    offers: Record  # a model drafter's, root first; none if it was not asked


@kernel
def _offer(found: Record, count: int, token: int) -> int:
    for index in range(count):
        if found[index].token == token:
            return count
    if count == MOST_CANDIDATES:
        return count
    found[count].token, found[count].offer = token, NONE
    return count + 1


@kernel
def _offer_from_drafter(found: Record, offers: Record, parent: int) -> int:
    count = 0
    for index in range(1, len(offers) if parent != NONE else 0):
        if offers[index].parent == parent and count < _MOST_OFFERS:
            found[count].token, found[count].offer = offers[index].token, index
            count += 1
    return count


@kernel
def _offer_from_index(found: Record, count: int, automaton: Automaton, longest: int) -> int:
    rows = automaton.rows
    if longest == ROOT:
        return count
    node, last, tried = longest, NONE, 0
    while node != ROOT and tried < _MATCHES_TRIED:
        token = rows[rows[node, BEST_EDGE], TOKEN]
        if token != last:
            count, last, tried = _offer(found, count, token), token, tried + 1
        node = rows[node, LINK]
    edge = rows[longest, FIRST_EDGE]
    for _ in range(_RIVALS_TRIED):
        if edge != NONE:
            count, edge = _offer(found, count, rows[edge, TOKEN]), rows[edge, SIBLING]
    return count


@kernel
def _offer_from_table(found: Record, count: int, ids: Ints, probabilities: Floats) -> int:
    for rank in range(len(ids)):
        if probabilities[rank] >= _LEAST_PROBABILITY:
            count = _offer(found, count, ids[rank])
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
def _odds(chance: float) -> float:
    return _PERCENT * chance / (1.001 - chance)


@kernel
def _describe_offers(out: Floats, offers: Record, offered: Record, token: int) -> None:
    for number in range(len(offered)):
        step = min(offers[offered[number].offer].step, 1.0)
        if offered[number].token == token:
            out[_AT.drafter_odds] = _odds(step)
        else:
            out[_AT.drafter_rivals] += _PERCENT * step
        out[_AT.drafter_top_odds] = max(out[_AT.drafter_top_odds], _odds(step))


@kernel
def is_cached(features: Floats) -> bool:
    """Whether the suffix cache offers this candidate."""
    longest = max(features[_AT.request_match], features[_AT.global_match])
    return bool(longest > 1 or features[_AT.resumes])


@kernel
def start_draft(cursors: Record, view: CacheView) -> None:
    """Puts the first cursor on the last committed token."""
    cursors[0] = view.states[0].cursor
    root, keyed = cursors[0], len(view.retrieval.own.tokens)
    root.offer, root.entry, root.similarity = 0, keyed - 1, min(keyed, 1)


@kernel
def take_candidate(cursor: Record, view: CacheView, candidate: Record) -> None:
    suppose(cursor, view.request, view.shared, candidate.token, view.index_depth)
    cursor.offer, cursor.entry = candidate.offer, candidate.entry
    cursor.similarity = candidate.similarity


@kernel
def find_candidates(
    cursor: Record, depth: int, view: CacheView, found: Record, features: Floats
) -> int:
    """Fills `found`, the drafter's first, and describes them. Returns how many there are."""
    request, shared, generated = view.request, view.shared, view.states[0].generated
    row = min(cursor.token, len(view.lasting.ids) - 1)  # a tokenizer may outnumber its model
    lasting_ids, lasting = view.lasting.ids[row], view.lasting.probabilities[row]
    recent_ids, recent = view.recent.ids[row], view.recent.probabilities[row]
    here, there = cursor.in_request, cursor.in_global
    near = view.retrieval.neighbours[: find_neighbours(view.retrieval, cursor, depth)]
    offered = _offer_from_drafter(found, view.offers, cursor.offer)
    count = _offer_from_index(found, offered, request, here.node)
    count = _offer_from_index(found, count, shared, there.node)
    for skip in range(2):
        edge = source_edge(cursor, request, skip)
        if edge != NONE:
            count = _offer(found, count, request.rows[edge, TOKEN])
    for rank in range(len(near)):
        if near[rank].vote >= _LEAST_VOTE:
            count = _offer(found, count, near[rank].next)
    count = _offer_from_table(found, count, recent_ids, recent)
    count = _offer_from_table(found, count, lasting_ids, lasting)

    pair_here, pair_there = suffix_node(request, here.node, 1), suffix_node(shared, there.node, 1)
    for number in range(count):
        out, token = features[number], found[number].token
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
        describe_retrieved(out[_AT.neighbours :], near, cursor, found[number])
        _describe_offers(out, view.offers, found[:offered], token)
    return count
