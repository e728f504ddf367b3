"""One request's place in both indexes, moved a token at a time."""

import numpy as np

from hvd.base.jit import Record, kernel
from hvd.cache.automaton import (
    COUNT,
    LENGTH,
    LINK,
    ROOT,
    Automaton,
    Ints,
    Place,
    add_tokens,
    append,
    follow,
    suffix_node,
)
from hvd.cache.cursor import MATCH_CURSOR, find_source, seat, take_in
from hvd.cache.drafting import DRAFT, Limits, improve_draft
from hvd.cache.features import Floats, TokenClasses, write_features
from hvd.cache.history import HISTORY, settle

PLACE = np.dtype([("last", np.int64), ("node", np.int64), ("length", np.int64)], align=True)
STATE = np.dtype(
    [
        ("prompt_length", np.int64),
        ("generated", np.int64),
        ("longest_match", np.int64),
        ("only_reads", np.int64),  # the global index
        ("in_request", PLACE),
        ("in_global", PLACE),
        ("draft", DRAFT),
        ("history", HISTORY),
        ("cursor", MATCH_CURSOR),
    ],
    align=True,
)


@kernel
def _earlier_match(automaton: Automaton, place: Record, own_tokens: int) -> int:
    """The longest suffix of the context that occurs somewhere besides the context's own end."""
    rows = automaton.rows
    length: int = place.length
    node = suffix_node(automaton, place.node, length)
    if length <= own_tokens and node != ROOT and rows[node, COUNT] == 1:
        length = rows[rows[node, LINK], LENGTH]
    return length


@kernel
def _look_up(state: Record, request: Automaton, shared: Automaton, limits: Limits) -> None:
    draft, here, there = state.draft, state.in_request, state.in_global
    draft.score = 0.0
    draft.length = draft.match_length = draft.match_count = 0
    draft.from_request = improve_draft(draft, request, here.node, here.length, limits)
    if improve_draft(draft, shared, there.node, there.length, limits):
        draft.from_request = 0
    state.longest_match = max(
        _earlier_match(request, here, state.prompt_length + state.generated),
        _earlier_match(shared, there, 0 if state.only_reads else state.generated),
    )
    seat(state.cursor.in_request, request, here.node, here.length)
    seat(state.cursor.in_global, shared, there.node, there.length)
    find_source(state.cursor)


@kernel
def _commit(automaton: Automaton, place: Record, token: int, depth: int) -> None:
    place.last = append(automaton, place.last, place.node, token, depth)
    place.node, place.length = follow(automaton, place.node, place.length, token, depth)


@kernel
def start(
    states: Record,
    request: Automaton,
    shared: Automaton,
    limits: Limits,
    prompt: Ints,
    indexed: Place,
) -> None:
    """The prompt goes into the request's index only; the global one holds outputs."""
    state = states[0]
    here, there = state.in_request, state.in_global
    state.prompt_length = len(prompt)
    rest = prompt[request.rows[indexed[0], LENGTH] :]
    here.last, here.node, here.length = add_tokens(request, indexed, rest, limits.depth)
    for token in prompt[-limits.depth :]:
        there.node, there.length = follow(shared, there.node, there.length, token, limits.depth)
        state.cursor.token = token
    _look_up(state, request, shared, limits)


@kernel
def advance(
    states: Record, request: Automaton, shared: Automaton, limits: Limits, tokens: Ints
) -> None:
    state = states[0]
    there = state.in_global
    for token in tokens:
        settle(state.history, state.draft, token)
        take_in(state.cursor, request, shared, token)
        _commit(request, state.in_request, token, limits.depth)
        if state.only_reads:
            there.node, there.length = follow(shared, there.node, there.length, token, limits.depth)
        else:
            _commit(shared, there, token, limits.depth)
        state.generated += 1
        _look_up(state, request, shared, limits)


@kernel
def replay(
    states: Record,
    request: Automaton,
    shared: Automaton,
    limits: Limits,
    output: Ints,
    token_classes: TokenClasses,
    features: Floats,
    accepted: Ints,
) -> None:
    """Before each token of `output`, record the features and how much of the draft comes true."""
    draft = states[0].draft
    for position in range(len(output)):
        write_features(features[position], states[0], request, shared, token_classes)
        most = min(draft.length, len(output) - position)
        length = 0
        while length < most and draft.tokens[length] == output[position + length]:
            length += 1
        accepted[position] = length
        advance(states, request, shared, limits, output[position : position + 1])
