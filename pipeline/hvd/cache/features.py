"""The predictor's inputs: the four groups of the paper's Table 9."""

import string
from collections.abc import Sequence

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
_FIRST = FEATURE_NAMES.index("first_whitespace")
_SHARE = FEATURE_NAMES.index("share_whitespace")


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
    """Fill `out` in the order of FEATURE_NAMES. Every feature is at least 0."""
    draft, history = state.draft, state.history
    recent = max(1, min(history.cycles, WINDOW))
    selected = accepted = 0
    for cycle in range(WINDOW):
        selected += history.selected[cycle]
        accepted += history.accepted[cycle]

    out[0] = draft.score
    out[1] = draft.match_length
    out[2] = draft.length
    out[3] = draft.match_count
    out[4] = state.longest_match
    out[5] = draft.from_request

    out[6] = state.prompt_length
    out[7] = state.generated
    out[8] = state.generated / (state.prompt_length + state.generated)

    out[9] = selected / recent
    out[10] = accepted / recent
    out[11] = history.accepted[(history.cycles + WINDOW - 1) % WINDOW]
    out[12] = history.open_accepted
    out[13] = history.hit_streak
    out[14] = history.hit_rate

    for bit in range(CLASSES):
        out[_FIRST + bit] = out[_SHARE + bit] = 0
    for position in range(draft.length):
        token = draft.tokens[position]
        bits = token_classes[token] if token < len(token_classes) else 0
        for bit in range(CLASSES):
            if bits >> bit & 1:
                out[_SHARE + bit] += 1 / draft.length
                if position == 0:
                    out[_FIRST + bit] = 1
