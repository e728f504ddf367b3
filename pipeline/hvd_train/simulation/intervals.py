"""How far a ratio might move with other sessions of the same traffic."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import stdtrit

_CONFIDENCE = 0.9


def ratio(
    name: str, tops: ArrayLike, bottoms: ArrayLike, sessions: Sequence[str]
) -> dict[str, float | None]:
    """The ratio of two sums over calls, as `name`, `name_low` and `name_high`.

    The interval is a jackknife's, which leaves out one session at a time. With Student's t it stays
    wide for few sessions, where a bootstrap's is too narrow. One session is split into its calls.
    """
    units = np.unique(sessions, return_inverse=True)[1]
    units = units if units.any() else np.arange(len(units))
    top, bottom = (np.bincount(units, np.asarray(each, float)) for each in (tops, bottoms))
    value, count = float(top.sum() / bottom.sum()), len(top)
    if count == 1:
        return {name: value, f"{name}_low": None, f"{name}_high": None}
    without_each = np.log((top.sum() - top) / (bottom.sum() - bottom))
    error = np.sqrt((count - 1) * without_each.var())
    factor = float(np.exp(stdtrit(count - 1, (1 + _CONFIDENCE) / 2) * error))
    return {name: value, f"{name}_low": value / factor, f"{name}_high": value * factor}
