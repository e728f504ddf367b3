"""Corrects the predicted chances by what the target has lately accepted."""

from collections.abc import Sequence

from hvd.allocation.growth import NO_CORRECTION, corrected, log_odds

_SLOPE_RATE, _SHIFT_RATE = 0.005, 0.02
_LEAST_SLOPE = 0.2


class Calibration:
    """Scales and shifts each token's odds. A bundle has seen greedy decoding of older traffic."""

    def __init__(self) -> None:
        self.correction = NO_CORRECTION.copy()

    def apply(self, steps: Sequence[float]) -> list[float]:
        return [corrected(step, self.correction) for step in steps]

    def learn(self, steps: Sequence[float], accepted: int) -> None:
        """From a draft's accepted tokens, and its first rejected one."""
        for place, step in enumerate(steps[: accepted + 1]):
            error = (place < accepted) - corrected(step, self.correction)
            slope, shift = self.correction
            slope = max(_LEAST_SLOPE, slope + _SLOPE_RATE * error * log_odds(step))
            self.correction[:] = slope, shift + _SHIFT_RATE * error
