"""The tokens that a drafter, both indexes, retrieval and past predictions offer at a node."""

from hvd.base.jit import Record, kernel
from hvd.cache.automaton import (
    BEST_EDGE,
    FIRST_EDGE,
    LATEST_EDGE,
    LINK,
    NONE,
    ROOT,
    SIBLING,
    TOKEN,
    Automaton,
    Ints,
    automaton_at,
)
from hvd.cache.cursor import source_edge
from hvd.cache.features import Floats
from hvd.cache.sources import lasting_after, recent_after, state_of

MOST_CANDIDATES = 24
_MOST_OFFERS = 8  # of a drafter
_MATCHES_TRIED = 3  # per index, from the longest down
_RIVALS_TRIED = 3  # other tokens that have followed the longest match
_LEAST_PROBABILITY, _LEAST_VOTE = 0.05, 0.005


@kernel
def _offer(found: Record, count: int, token: int) -> int:
    for index in range(count):
        if found[index].token == token:
            return count
    if count == MOST_CANDIDATES:
        return count
    found[count].token, found[count].offer, found[count].is_own = token, NONE, False
    return count + 1


@kernel
def offer_from_drafter(found: Record, offers: Record, parent: int) -> int:
    count = 0
    for index in range(1, len(offers) if parent != NONE else 0):
        if offers[index].parent == parent and count < _MOST_OFFERS:
            found[count].token, found[count].offer = offers[index].token, index
            found[count].is_own = False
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
    count = _offer(found, count, rows[rows[edge, LATEST_EDGE], TOKEN])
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
def offer_from_cache(found: Record, count: int, cursor: Record, sources: int, near: Record) -> int:
    state = state_of(sources)
    request = automaton_at(state.request)
    count = _offer_from_index(found, count, request, cursor.in_request.node)
    count = _offer_from_index(found, count, automaton_at(state.shared), cursor.in_global.node)
    for skip in range(2):
        edge = source_edge(cursor, request, skip)
        if edge != NONE:
            count = _offer(found, count, request.rows[edge, TOKEN])
    for rank in range(len(near)):
        if near[rank].vote >= _LEAST_VOTE:
            count = _offer(found, count, near[rank].next)
    count = _offer_from_table(found, count, *recent_after(sources, cursor.token))
    return _offer_from_table(found, count, *lasting_after(sources, cursor.token))


@kernel
def without_hopeless(found: Record, first: int, end: int, count: int, least: float) -> int:
    """Drops those from `first` to `end` whose text chance is below `least`. Returns the count."""
    kept = min(first, count)
    for number in range(first, count):
        candidate = found[number]
        if number >= end or max(candidate.text_chance, candidate.as_word) >= least:
            found[kept], kept = candidate, kept + 1
    return kept
