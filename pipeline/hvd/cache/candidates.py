"""Gathers a node's candidates, and gives each the features by which it is rated."""

import numpy as np

from hvd.base.constants import LONGEST_DRAFT
from hvd.base.jit import Record, kernel
from hvd.cache.automaton import (
    BEST_EDGE,
    COUNT,
    FIRST_EDGE,
    LATEST_EDGE,
    LENGTH,
    NONE,
    ROOT,
    SEEN,
    TARGET,
    TOKEN,
    TOKENS,
    Automaton,
    Ints,
    automaton_at,
    find_edge,
)
from hvd.cache.cursor import LONGEST_SKIP, MATCH_CURSOR, source_edge, suppose
from hvd.cache.features import CLASS_NAMES, CLASSES, Floats, TokenClasses, named_columns
from hvd.cache.matches import FOLLOWED, find_matches
from hvd.cache.offering import (
    MOST_CANDIDATES,
    offer_from_cache,
    offer_from_drafter,
    without_hopeless,
)
from hvd.cache.retrieval.search import (
    NEIGHBOUR,
    NEIGHBOURS,
    RETRIEVAL_FEATURES,
    describe_retrieved,
    find_neighbours,
)
from hvd.cache.retrieval.store import keyed_tokens_at
from hvd.cache.sources import classes_of, lasting_after, notes_of, recent_after, state_of
from hvd.cache.state import index_depth
from hvd.cache.text_candidates import (
    TEXT_FEATURES,
    describe_by_text,
    offer_from_text,
    rate_by_text,
)
from hvd.cache.text_model import MEMORY, TEXT_SCRATCH, read_token
from hvd.native.dense import whole_panels

_LONGEST_AGED = 4  # match; a bundle that has seen only near copies would doubt far ones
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
    # Ages count the tokens since this one last followed its match, its parent, or anything.
    *("request_age", "request_pair_age", "request_token_age", "request_token_count"),
    *("request_is_latest", "global_is_latest"),
    *TEXT_FEATURES,
)
FEATURE_ROW = whole_panels(len(CANDIDATE_FEATURES))
CANDIDATE = np.dtype(
    [
        ("token", np.int64),
        ("offer", np.int64),  # its place among the drafter's offers
        ("entry", np.int64),  # the earlier position whose key stands for its own
        ("similarity", np.float64),  # of that position's parent to its own parent
        ("text_chance", np.float64),  # this and the next two are the text model's opinion
        ("as_word", np.float64),
        ("is_rare", np.bool_),
        ("is_own", np.bool_),  # only the text model offers it
    ],
    align=True,
)
# A node of a draft, or its root, from which candidates go on.
POSITION = np.dtype([("depth", np.int64), ("cursor", MATCH_CURSOR), ("text", MEMORY)], align=True)
_AT, _IN_INDEX, _IN_TABLE = map(named_columns, (CANDIDATE_FEATURES, _OF_INDEX, _OF_TABLE))
SCRATCH = np.dtype(
    [
        ("text", np.float32, TEXT_SCRATCH),
        ("neighbours", NEIGHBOUR, NEIGHBOURS),
        ("in_request", FOLLOWED, MOST_CANDIDATES),
        ("in_global", FOLLOWED, MOST_CANDIDATES),
        ("chain", np.int32, LONGEST_DRAFT),
    ],
    align=True,
)
_LEAST_TEXT_CHANCE = 0.015
_DOUBT = 0.5  # the predictor may double the text model's chance, so half of what is of use counts
_HOPE = 0.03  # a candidate of the cache can be far likelier than the text model thinks


@kernel
def _describe_in_index(out: Floats, rows: Ints, match: Record, pair: int, own: Record) -> None:
    at, node, edge = _IN_INDEX, own.node, own.edge
    if own.from_pair != NONE:
        out[at.pair_count] = rows[rows[own.from_pair, TARGET], COUNT]
        out[at.pair_share] = _PERCENT * out[at.pair_count] / rows[pair, COUNT]
    if edge != NONE:
        out[at.match] = 1 + min(match.length, rows[node, LENGTH])
        out[at.count] = rows[rows[edge, TARGET], COUNT]
        if node != ROOT:
            out[at.share] = _PERCENT * out[at.count] / rows[node, COUNT]
            out[at.is_best] = edge == rows[node, BEST_EDGE]


@kernel
def _is_latest(rows: Ints, node: int, edge: int) -> bool:
    return bool(node != ROOT and rows[rows[node, FIRST_EDGE], LATEST_EDGE] == edge)


@kernel
def _describe_ages(out: Floats, request: Automaton, edge: int, from_pair: int, token: int) -> None:
    rows, now = request.rows, request.sizes[TOKENS] + 1
    alone = find_edge(request, ROOT, token)
    out[_AT.request_age], out[_AT.request_token_age] = (
        now - rows[edge, SEEN],
        now - rows[alone, SEEN],
    )
    out[_AT.request_token_count] = rows[rows[alone, TARGET], COUNT]
    if from_pair != NONE:
        out[_AT.request_pair_age] = now - rows[from_pair, SEEN]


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
def is_retrieved(features: Floats) -> bool:
    return bool(features[_AT.retrieved_count])


@kernel
def start_draft(positions: Record, sources: int) -> None:
    """Puts the first position on the last committed token."""
    root, state, own_keys = positions[0], state_of(sources), notes_of(sources).own_keys
    root.depth, root.cursor, root.text = 0, state.cursor, state.text
    keyed, cursor = len(keyed_tokens_at(own_keys).tokens) if own_keys else 0, root.cursor
    cursor.offer, cursor.entry, cursor.similarity = 0, keyed - 1, min(keyed, 1)


@kernel
def take_candidate(
    parent: Record, position: Record, sources: int, candidate: Record, scratch: Record
) -> None:
    """Puts `position` on the candidate. It may be its own `parent`."""
    position.depth, position.cursor = parent.depth + 1, parent.cursor
    state, cursor, token = state_of(sources), position.cursor, candidate.token
    request = automaton_at(state.request)
    suppose(cursor, request, automaton_at(state.shared), token, index_depth(state))
    cursor.offer, cursor.entry = candidate.offer, candidate.entry
    cursor.similarity = candidate.similarity
    if state.text_model:
        read_token(
            state.text_model, parent.text, position.text, token, cursor, request, scratch.text
        )


@kernel
def _describe_position(out: Floats, position: Record, sources: int) -> None:
    """What all its candidates have in common. The other features are set to 0."""
    state, cursor, depth = state_of(sources), position.cursor, position.depth
    for column in range(len(out)):
        out[column] = 0
    for table, match, first in (
        (state.request, cursor.in_request, _AT.request_longest_match),
        (state.shared, cursor.in_global, _AT.global_longest_match),
    ):
        out[first + _IN_INDEX.longest_match] = match.length
        out[first + _IN_INDEX.longest_count] = automaton_at(table).rows[match.node, COUNT]
        out[first + _IN_INDEX.hit_rate] = _PERCENT * match.hit_rate
    out[_AT.copied], out[_AT.since_copy] = cursor.copied, cursor.since_copy
    out[_AT.depth], out[_AT.generated_length] = depth, state.generated + depth
    out[_AT.confidence] = 0 if depth else _PERCENT * notes_of(sources).confidence
    _describe_classes(out[_AT.parent_whitespace :], classes_of(sources), cursor.token)


@kernel
def _describe_in_cache(
    features: Floats, found: Record, cursor: Record, sources: int, work: Record
) -> None:
    state = state_of(sources)
    request, shared = automaton_at(state.request), automaton_at(state.shared)
    here, there = cursor.in_request, cursor.in_global
    pair_there = find_matches(shared, there, found, work.in_global, work.chain)
    pair_here = find_matches(request, here, found, work.in_request, work.chain)
    lasting, recent = lasting_after(sources, cursor.token), recent_after(sources, cursor.token)
    for number in range(len(found)):
        out, token = features[number], found[number].token
        own = work.in_request[number]
        _describe_in_index(out, request.rows, here, pair_here, own)
        if own.edge != NONE:
            out[_AT.request_is_latest] = _is_latest(request.rows, own.node, own.edge)
        if own.edge != NONE and out[_AT.request_match] <= _LONGEST_AGED:
            _describe_ages(out, request, own.edge, own.from_pair, token)
        own = work.in_global[number]
        _describe_in_index(out[_AT.global_longest_match :], shared.rows, there, pair_there, own)
        out[_AT.global_is_latest] = _is_latest(shared.rows, own.node, own.edge)
        _describe_in_table(out[_AT.lasting_probability :], *lasting, token)
        _describe_in_table(out[_AT.recent_probability :], *recent, token)
        _describe_classes(out[_AT.own_whitespace :], classes_of(sources), token)
    for skip in range(LONGEST_SKIP, -1, -1):
        edge = source_edge(cursor, request, skip)
        for number in range(len(found) if edge != NONE else 0):
            if request.rows[edge, TOKEN] == found[number].token:
                features[number, _AT.resumes], features[number, _AT.resumes_later] = skip == 0, skip


@kernel
def find_candidates(
    position: Record,
    sources: int,
    offers: Record,  # a model drafter's, root first; none if it was not asked
    wanted: tuple[float, bool],  # the least chance that is of use, and whether any but the best is
    found: Record,
    features: Floats,
    scratch: Record,
) -> int:
    """Fills `found`, the drafter's first, and describes them. Returns how many there are."""
    cursor, notes, model = position.cursor, notes_of(sources), state_of(sources).text_model
    keys = notes.own_keys, notes.stored_keys
    near = scratch.neighbours[: find_neighbours(*keys, cursor, position.depth, scratch.neighbours)]
    offered = offer_from_drafter(found, offers, cursor.offer)
    count, best, second = offer_from_cache(found, offered, cursor, sources, near), 0.0, 0.0
    if model:
        for number in range(count):
            rate_by_text(model, position.text, found[number])
            chance = found[number].text_chance
            best, second = max(best, chance), max(second, min(best, chance))
        useful = max(wanted[0], 0.0 if wanted[1] else best)
        least, rated = max(_LEAST_TEXT_CHANCE, _DOUBT * useful), count
        count = offer_from_text(found, count, model, position.text, least, scratch.text)
        count = without_hopeless(found, max(offered, 1), rated, count, _HOPE * useful)
    _describe_position(features[0], position, sources)
    for number in range(1, count):
        for column in range(FEATURE_ROW):
            features[number, column] = features[0, column]
    _describe_in_cache(features, found[:count], cursor, sources, scratch)
    for number in range(count):
        out, candidate = features[number], found[number]
        describe_retrieved(out[_AT.neighbours :], near, cursor, candidate)
        _describe_offers(out, offers, found[:offered], candidate.token)
        if model:
            rival = second if candidate.text_chance == best else best
            describe_by_text(out[_AT.has_text_model :], position.text, candidate, rival)
    return count
