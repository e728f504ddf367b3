"""The predictor's inputs: the four groups of the paper's Table 9."""

import string
from collections import namedtuple
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hvd.base.jit import Record, kernel
from hvd.cache.history import WINDOW

Floats = NDArray[np.float32]
TokenClasses = NDArray[np.uint8]  # per token id, one bit for each of CLASS_NAMES

CLASS_NAMES = ("whitespace", "punctuation", "line_break", "bracket", "delimiter")
CLASSES = len(CLASS_NAMES)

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
}
FEATURE_NAMES = tuple(name for group in FEATURE_GROUPS.values() for name in group)


def named_columns(names: Sequence[str]) -> Any:
    """Each name's column, as constants that a kernel can read."""
    return namedtuple("Columns", names)(*range(len(names)))


COLUMN = named_columns(FEATURE_NAMES)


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
def write_features(out: Floats, state: Record, token_classes: TokenClasses) -> None:
    """Every feature is at least 0."""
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

    for bit in range(CLASSES):
        out[COLUMN.first_whitespace + bit] = out[COLUMN.share_whitespace + bit] = 0
    for position in range(draft.length):
        token = draft.tokens[position]
        bits = token_classes[token] if token < len(token_classes) else 0
        for bit in range(CLASSES):
            if bits >> bit & 1:
                out[COLUMN.share_whitespace + bit] += 1 / draft.length
                if position == 0:
                    out[COLUMN.first_whitespace + bit] = 1
