"""One request's place in both indexes, moved a token at a time."""

import numpy as np

from hvd.base.jit import Record, kernel
from hvd.cache.automaton import (
    COUNT,
    LENGTH,
    LINK,
    NONE,
    ROOT,
    Automaton,
    Ints,
    Place,
    add_tokens,
    append,
    automaton_at,
    follow,
    suffix_node,
)
from hvd.cache.cursor import MATCH_CURSOR, find_source, seat, take_in
from hvd.cache.drafting import DRAFT, Limits, improve_draft
from hvd.cache.features import Floats, TokenClasses, write_features
from hvd.cache.history import HISTORY, settle
from hvd.cache.text_model import MEMORY, WIDEST, find_hint, read_token
from hvd.native.arrays import vector_in

PLACE = np.dtype([("last", np.int64), ("node", np.int64), ("length", np.int64)], align=True)
STATE = np.dtype(
    [
        ("prompt_length", np.int64),
        ("generated", np.int64),
        ("longest_match", np.int64),
        ("only_reads", np.int64),  # the global index
        ("only_matches", np.int64),  # so it keeps no draft and no history, which take time
        # The addresses of tables. The text model's is 0 if there is none.
        ("request", np.int64),
        ("shared", np.int64),
        ("limits", np.int64),
        ("text_model", np.int64),
        ("min_probability", np.float64),
        ("text", MEMORY),
        ("scratch", np.float32, 4 * WIDEST),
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
def _find_draft(state: Record, request: Automaton, shared: Automaton) -> None:
    draft, here, there = state.draft, state.in_request, state.in_global
    allowed = vector_in(state.limits, 0, np.int32)
    limits = Limits(allowed, state.min_probability)
    draft.score = 0.0
    draft.length = draft.match_length = draft.match_count = 0
    draft.from_request = improve_draft(draft, request, here.node, here.length, limits)
    if improve_draft(draft, shared, there.node, there.length, limits):
        draft.from_request = 0
    state.longest_match = max(
        _earlier_match(request, here, state.prompt_length + state.generated),
        _earlier_match(shared, there, 0 if state.only_reads else state.generated),
    )


@kernel
def _look_up(state: Record, request: Automaton, shared: Automaton, token: int) -> None:
    """After an output's `token`, or after the prompt if that is NONE."""
    if not state.only_matches:
        _find_draft(state, request, shared)
    cursor, here, there = state.cursor, state.in_request, state.in_global
    seat(cursor.in_request, request, here.node, here.length)
    seat(cursor.in_global, shared, there.node, there.length)
    find_source(cursor)
    if state.text_model:
        read_token(state.text_model, state.text, state.text, token, cursor, request, state.scratch)


@kernel
def index_depth(state: Record) -> int:
    return len(vector_in(state.limits, 0, np.int32))


@kernel
def _commit(automaton: Automaton, place: Record, token: int, depth: int) -> None:
    place.last = append(automaton, place.last, place.node, token, depth)
    place.node, place.length = follow(automaton, place.node, place.length, token, depth)


@kernel
def start(states: Record, prompt: Ints, indexed: Place) -> None:
    """The prompt goes into the request's index only; the global one holds outputs."""
    state = states[0]
    request, shared = automaton_at(state.request), automaton_at(state.shared)
    here, there, depth = state.in_request, state.in_global, index_depth(state)
    state.prompt_length = len(prompt)
    rest = prompt[request.rows[indexed[0], LENGTH] :]
    here.last, here.node, here.length = add_tokens(request, indexed, rest, depth)
    for token in prompt[-depth:]:
        there.node, there.length = follow(shared, there.node, there.length, token, depth)
        state.cursor.token = token
    _look_up(state, request, shared, NONE)


@kernel
def advance(states: Record, tokens: Ints) -> None:
    """Both indexes must have room."""
    state = states[0]
    request, shared = automaton_at(state.request), automaton_at(state.shared)
    there, depth = state.in_global, index_depth(state)
    for token in tokens:
        if not state.only_matches:
            settle(state.history, state.draft, token)
        take_in(state.cursor, request, shared, token)
        _commit(request, state.in_request, token, depth)
        if state.only_reads:
            there.node, there.length = follow(shared, there.node, there.length, token, depth)
        else:
            _commit(shared, there, token, depth)
        state.generated += 1
        _look_up(state, request, shared, token)


@kernel
def replay(
    states: Record, output: Ints, token_classes: TokenClasses, features: Floats, accepted: Ints
) -> None:
    """Before each token of `output`, record the features and how much of the draft comes true."""
    draft = states[0].draft
    for position in range(len(output)):
        write_features(features[position], states[0], token_classes)
        most = min(draft.length, len(output) - position)
        length = 0
        while length < most and draft.tokens[length] == output[position + length]:
            length += 1
        accepted[position] = length
        advance(states, output[position : position + 1])


@kernel
def replay_hints(states: Record, output: Ints, hints: Ints) -> None:
    """Before each token of `output`, record the text model's hint and its situation."""
    request = automaton_at(states[0].request)
    for position in range(len(output)):
        hints[position, 0], hints[position, 1] = find_hint(states[0].cursor, request)
        advance(states, output[position : position + 1])
