"""Decides in which steps the proposer drafts nothing."""

_STEPS_PER_PROBE = 128
_FIRST_PROBES = (2, 3, 12)
_REST_STEPS, _LONGEST_REST = 32, 256
_NOTICEABLE_SHARE = 0.05  # of a step; under that, drafting is never worth stopping
_SMOOTHING = 0.1
_WORST_PROFIT = -0.4  # so that one stall does not stop it


class DraftThrottle:
    def __init__(self) -> None:
        self.has_failed = False
        self._rest = self._rest_after_fault = self._steps = 0
        self._profit = 0.0

    @property
    def is_resting(self) -> bool:
        return self._rest > 0

    def take_rest(self) -> bool:
        rests, self._rest = self._rest > 0, max(0, self._rest - 1)
        return rests

    def take_probe(self) -> bool:
        """A step without drafts, now and then, shows what drafts cost."""
        self._steps += 1
        return self._steps in _FIRST_PROBES or self._steps % _STEPS_PER_PROBE == 0

    def judge(self, saved: float, spent: float) -> None:
        """In plain steps. Under heavy load, drafting itself can take more than its drafts save."""
        self._rest_after_fault = 0
        self._profit += _SMOOTHING * (max(saved - spent, _WORST_PROFIT) - self._profit)
        if self._profit < -_NOTICEABLE_SHARE:
            self._rest, self._profit = _REST_STEPS, 0.0

    def fail(self) -> None:
        """A fault that keeps coming back must not fill the log."""
        self.has_failed = True
        self._rest = self._rest_after_fault
        self._rest_after_fault = min(2 * self._rest + 1, _LONGEST_REST)
