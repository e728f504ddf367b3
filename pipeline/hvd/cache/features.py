"""The payoff predictor's inputs: the four groups of the paper's Table 9, and two of our own."""

import string
from collections import namedtuple
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hvd.base.jit import Record, kernel
from hvd.cache.automaton import (
    COUNT,
    FIRST_EDGE,
    NONE,
    ROOT,
    TARGET,
    TOKEN,
    Automaton,
    automaton_at,
    find_edge,
)
from hvd.cache.history import WINDOW
from hvd.cache.text_model import is_word, token_chance, word_chance

Floats = NDArray[np.float32]
TokenClasses = NDArray[np.uint8]  # per token id, one bit for each of CLASS_NAMES

CLASS_NAMES = ("whitespace", "punctuation", "line_break", "bracket", "delimiter")
CLASSES = len(CLASS_NAMES)

_OF_INDEX = (
    *("longest", "first_count", "foretold", "agrees"),
    *("chance_1", "chance_3", "chance_6", "mean_pair_share", "least_pair_share"),
)
_NEAR, _FAR = 6, 8  # how many of the draft's tokens they look at

FEATURE_GROUPS = {
    "cache_match": (
        "suffix_score",
        "match_length",
        "draft_length",
        "match_count",
        "longest_match",
        "from_request",
    ),
    "decode_state": ("prompt_length", "generated_length", "relative_position"),
    "recent_history": (
        "recent_selection_rate",
        "recent_mean_accepted",
        "last_accepted",
        "open_accepted",
        "hit_streak",
        "hit_rate",
    ),
    "draft_structure": tuple(
        f"{part}_{name}" for part in ("first", "share") for name in CLASS_NAMES
    ),
    # What the acceptance predictor knows of each token, summed along the draft.
    "draft_agreement": (
        *(f"{index}_{name}" for index in ("request", "global") for name in _OF_INDEX),
        *("copy_agrees", "copied", "since_copy"),
        *(f"until_{name}" for name in CLASS_NAMES),
    ),
    # Its chance for the draft's first token, and for its own hint. Without one, both are 0.
    "text_model": ("text_first", "text_copy"),
}
FEATURE_NAMES = tuple(name for group in FEATURE_GROUPS.values() for name in group)
PAPER_FEATURES = FEATURE_NAMES[: FEATURE_NAMES.index("request_longest")]


def named_columns(names: Sequence[str]) -> Any:
    """Each name's column, as constants that a kernel can read."""
    return namedtuple("Columns", names)(*range(len(names)))


COLUMN, _IN_INDEX = named_columns(FEATURE_NAMES), named_columns(_OF_INDEX)


def classify_tokens(texts: Sequence[str]) -> TokenClasses:
    """`texts` holds the decoded text of each token id."""
    return np.array([_class_bits(text) for text in texts], np.uint8)


def _class_bits(text: str) -> int:
    core = text.strip()
    members = (
        not core,
        bool(core) and not core.strip(string.punctuation),
        "\n" in text,
        any(character in "()[]{}<>" for character in core),
        any(character in ",;:=|\"'`" for character in core),
    )
    return sum(member << bit for bit, member in enumerate(members))


@kernel
def _pair_share(automaton: Automaton, first: int, second: int) -> float:
    rows, edge = automaton.rows, find_edge(automaton, ROOT, first)
    pair = NONE if edge == NONE else find_edge(automaton, rows[edge, TARGET], second)
    if pair == NONE:
        return 0.0
    return float(rows[rows[pair, TARGET], COUNT] / (rows[rows[edge, TARGET], COUNT] + 1))


@kernel
def _write_agreement(out: Floats, automaton: Automaton, match: Record, state: Record) -> None:
    """How far, and how surely, an index's longest match goes on as the draft does. In percent."""
    rows, at, draft, node = automaton.rows, _IN_INDEX, state.draft, match.node
    out[at.longest], out[at.foretold], chance = match.length, 100 * match.hit_rate, 100.0
    for position in range(min(draft.length, _FAR) if node != ROOT else 0):
        edge = find_edge(automaton, node, draft.tokens[position])
        if edge == NONE:
            break
        count = rows[rows[edge, TARGET], COUNT]
        chance, node = chance * count / (rows[node, COUNT] + 0.5), rows[edge, TARGET]
        out[at.agrees] += 1
        if position == 0:
            out[at.first_count], out[at.chance_1] = count, chance
        elif position in (2, 5):
            out[at.chance_3 if position == 2 else at.chance_6] = chance
    previous = state.cursor.token
    for position in range(min(draft.length, _NEAR)):
        share = 100 * _pair_share(automaton, previous, draft.tokens[position])
        out[at.mean_pair_share] += share / _NEAR
        out[at.least_pair_share] = min(share, out[at.least_pair_share]) if position else share
        previous = draft.tokens[position]


@kernel
def _write_copy(out: Floats, request: Automaton, cursor: Record, draft: Record) -> None:
    rows, node = request.rows, cursor.source
    out[COLUMN.copied], out[COLUMN.since_copy] = cursor.copied, cursor.since_copy
    for position in range(min(draft.length, _FAR) if node != ROOT else 0):
        edge = rows[node, FIRST_EDGE]
        if edge == NONE or rows[edge, TOKEN] != draft.tokens[position]:
            break
        out[COLUMN.copy_agrees], node = position + 1, rows[edge, TARGET]


@kernel
def odds_feature(chance: float) -> float:
    """The network takes log(1 + x), which makes this the log odds down to one in a thousand."""
    return 1000 * chance / (1.001 - min(chance, 1.0))


@kernel
def _write_text_model(out: Floats, state: Record) -> None:
    model, memory, token = state.text_model, state.text, state.draft.tokens[0]
    as_word = word_chance(model, memory, token) if is_word(model, token) else 0.0
    out[COLUMN.text_first] = odds_feature(token_chance(memory, token, as_word))
    out[COLUMN.text_copy] = 1 + odds_feature(token_chance(memory, memory.hint, 0.0))


@kernel
def write_features(out: Floats, state: Record, token_classes: TokenClasses) -> None:
    """Every feature is at least 0."""
    request, shared = automaton_at(state.request), automaton_at(state.shared)
    draft, history = state.draft, state.history
    recent = max(1, min(history.cycles, WINDOW))
    selected = accepted = 0
    for cycle in range(WINDOW):
        selected += history.selected[cycle]
        accepted += history.accepted[cycle]

    out[COLUMN.suffix_score] = draft.score
    out[COLUMN.match_length] = draft.match_length
    out[COLUMN.draft_length] = draft.length
    out[COLUMN.match_count] = draft.match_count
    out[COLUMN.longest_match] = state.longest_match
    out[COLUMN.from_request] = draft.from_request

    out[COLUMN.prompt_length] = state.prompt_length
    out[COLUMN.generated_length] = state.generated
    out[COLUMN.relative_position] = state.generated / (state.prompt_length + state.generated)

    out[COLUMN.recent_selection_rate] = selected / recent
    out[COLUMN.recent_mean_accepted] = accepted / recent
    out[COLUMN.last_accepted] = history.accepted[(history.cycles + WINDOW - 1) % WINDOW]
    out[COLUMN.open_accepted] = history.open_accepted
    out[COLUMN.hit_streak] = history.hit_streak
    out[COLUMN.hit_rate] = history.hit_rate

    for column in range(COLUMN.first_whitespace, len(COLUMN)):
        out[column] = 0
    _write_agreement(out[COLUMN.request_longest :], request, state.cursor.in_request, state)
    _write_agreement(out[COLUMN.global_longest :], shared, state.cursor.in_global, state)
    _write_copy(out, request, state.cursor, draft)
    if state.text_model and draft.length:
        _write_text_model(out, state)
    for position in range(draft.length):
        token = draft.tokens[position]
        bits = token_classes[token] if token < len(token_classes) else 0
        for bit in range(CLASSES):
            if bits >> bit & 1:
                out[COLUMN.share_whitespace + bit] += 1 / draft.length
                if position == 0:
                    out[COLUMN.first_whitespace + bit] = 1
            elif out[COLUMN.until_whitespace + bit] == position < _FAR:
                out[COLUMN.until_whitespace + bit] += 1
