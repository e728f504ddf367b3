"""How cache drafts have fared lately, judged by the committed tokens alone.

A shadow policy follows the cache at every one of its own cycles, whatever the real policy did.
Its open draft counts only as far as committed tokens have settled it, so nothing here knows the
future, and replay and live decoding agree.
"""

import numpy as np

from hvd.base.constants import LONGEST_DRAFT
from hvd.base.jit import Record, kernel

WINDOW = 8  # shadow cycles that count as recent
SELECTING_SCORE = 2.0  # the suffix score from which the shadow policy calls a draft selected
HIT_RATE_STEP = 0.125

HISTORY = np.dtype(
    [
        ("cycles", np.int64),
        ("accepted", np.int64, WINDOW),
        ("selected", np.int64, WINDOW),
        ("is_open", np.int64),
        ("open_selected", np.int64),
        ("open_accepted", np.int64),
        ("open_length", np.int64),
        ("hit_streak", np.int64),
        ("hit_rate", np.float64),
        ("open_tokens", np.int32, LONGEST_DRAFT),
    ],
    align=True,
)


@kernel
def settle(history: Record, draft: Record, token: int) -> None:
    """Take in the committed `token`, for whose position the cache had offered `draft`."""
    hit = draft.length > 0 and draft.tokens[0] == token
    history.hit_streak = history.hit_streak + 1 if hit else 0
    history.hit_rate += HIT_RATE_STEP * (hit - history.hit_rate)

    if not history.is_open:
        history.is_open, history.open_length = 1, draft.length
        history.open_selected = draft.score >= SELECTING_SCORE
        for position in range(draft.length):
            history.open_tokens[position] = draft.tokens[position]
    accepted = history.open_accepted
    if accepted < history.open_length and history.open_tokens[accepted] == token:
        history.open_accepted += 1
        return
    history.accepted[history.cycles % WINDOW] = accepted
    history.selected[history.cycles % WINDOW] = history.open_selected
    history.cycles += 1
    history.is_open = history.open_accepted = 0
