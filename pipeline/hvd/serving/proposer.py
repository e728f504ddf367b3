"""Follows the server's requests from step to step, and gives each its next draft."""

import logging
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from hvd.allocator import Sources
from hvd.errors import first_line
from hvd.memory import Memory
from hvd.predictor import Predictor
from hvd.serving import counters
from hvd.serving.calibration import Calibration
from hvd.serving.head import Head
from hvd.serving.pace import Pace
from hvd.serving.planner import Need, Plan, Planner
from hvd.serving.settings import ServingSettings
from hvd.serving.step import Row, RunHead, Step
from hvd.serving.step_costs import StepCosts

log = logging.getLogger("hvd")


@dataclass
class _Open:
    sources: Sources
    plan: Plan | None = None  # made when its lookup last moved


class Proposer:
    """State goes by a request's name, so it holds when rows move or a request is preempted."""

    def __init__(
        self,
        settings: ServingSettings,
        vocabulary: int,
        most_drafted: int,
        head: Head | None = None,
        counts: bool = True,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        predictor = Predictor.load(settings.bundle)
        predictor.check_tokens(vocabulary, None)
        bundle = predictor.bundle
        self._memory = Memory.of(
            bundle.manifest.cache, bundle.warm_cache(vocabulary), settings.remember
        )
        self._token_classes = predictor.token_classes
        self._vocabulary = vocabulary
        self._most_drafted = most_drafted
        self._head = head
        self._counts = counts  # of several workers, only one does
        self._clock = clock
        self._planner = Planner(predictor, settings.method_for(predictor), head)
        self._costs = StepCosts(most_drafted)
        self._pace = Pace()
        self._calibrations = {is_sampled: Calibration() for is_sampled in (False, True)}
        self._open: dict[str, _Open] = {}
        self._decoding: set[str] = set()  # in the last step
        self._ended = 0.0

    def finish(self, names: Iterable[str]) -> None:
        """These requests have ended or were aborted. Unknown names are ignored."""
        for name in names:
            self._decoding.discard(name)
            if request := self._open.pop(name, None):
                try:
                    self._memory.cache.close(request.sources.lookup)
                except Exception as error:
                    self._report(error)
        if self._counts:
            counters.OPEN_REQUESTS.set(len(self._open))

    def propose(
        self, read_step: Callable[[], Step], run_head: RunHead | None
    ) -> dict[str, list[int]]:
        """Drafts by request. It never raises."""
        started, drafts = self._clock(), {}
        try:
            if self._head and run_head:
                self._head.begin(run_head)
            try:
                drafts = self._propose(read_step(), started)
            finally:
                if self._head:
                    self._head.end()
        except Exception as error:
            self._report(error)
            self._pace.fail()
            self.finish(list(self._open))  # each is rebuilt from its tokens
            drafts = {}
        self._ended = self._clock()
        return drafts

    def _propose(self, step: Step, started: float) -> dict[str, list[int]]:
        is_steady = self._time_step(step.rows, started)
        if self._pace.take_rest():
            return {}
        needs = self._take_in(step)
        if not needs or self._pace.take_probe():
            return {}
        plans = self._planner.plan(needs, self._costs.curve)
        if is_steady:
            contexts = [need.sources.lookup.length for need in needs.values()]
            saved = self._costs.saved_by([plan.chain for plan in plans.values()], contexts)
            self._pace.judge(saved, (self._clock() - started) / self._costs.plain(contexts))
        drafts = {}
        for index, plan in plans.items():
            name = step.rows[index].name
            self._open[name].plan, drafts[name] = plan, list(plan.chain.tokens[1:])
        return drafts

    def _time_step(self, rows: Sequence[Row], now: float) -> bool:
        """Returns False for a step that read a prompt or may have followed a pause."""
        is_steady = all(row.gained and row.name in self._decoding for row in rows)
        self._decoding = {row.name for row in rows if row.gained}
        if is_steady:
            seconds = now - self._ended + (self._head.catching_up if self._head else 0)
            contexts = [len(row.tokens) - row.gained for row in rows]
            self._costs.record(contexts, [len(row.draft) for row in rows], seconds)
        if self._head:
            self._head.is_timed = is_steady
        return is_steady

    def _take_in(self, step: Step) -> dict[int, Need]:
        ids, probabilities = step.predictions()
        needs, end = {}, 0
        for index, row in enumerate(step.rows):
            first, end = end, end + len(row.draft) + 1
            if not row.gained:
                continue
            request = self._open.get(row.name) or self._begin(row)
            sources, (verified, path) = request.sources, self._settle(request, row)
            tokens = self._known([row.tokens[-row.gained - 1], *row.draft[:verified]])
            learns = self._memory.learns
            sources.observe(tokens, ids[first:end], probabilities[first:end], path, learns)
            sources.lookup.extend(self._known(row.tokens[sources.lookup.length :]).tolist())
            if (room := min(row.max_length - len(row.tokens) - 1, self._most_drafted)) > 0:
                needs[index] = Need(sources, room, self._calibrations[row.is_sampled])
        return needs

    def _begin(self, row: Row) -> _Open:
        lookup = self._memory.cache.open(self._known(row.tokens[: -row.gained]))
        sources = Sources(lookup, self._memory.lessons.successors, self._token_classes)
        self._open[row.name] = _Open(sources)
        if self._counts:
            counters.OPEN_REQUESTS.set(len(self._open))
        return self._open[row.name]

    def _settle(self, request: _Open, row: Row) -> tuple[int, list[int]]:
        """How many planned tokens were verified, which may be few or none, and the true path."""
        plan, request.plan = request.plan, None
        verified = len(plan.chain.path_along(row.draft)) - 1 if plan else 0
        accepted = min(row.gained - 1, verified)
        path = list(range(accepted + 1))
        if plan and verified:
            steps = plan.steps[:verified]
            self._calibrations[row.is_sampled].learn(steps, accepted)
            self._planner.learn(request.sources, verified + 1, path)
            if self._counts:
                counters.count_draft(plan.sources[:verified], steps, accepted, row.is_sampled)
        return verified, path

    def _known(self, tokens: Iterable[int]) -> np.ndarray:
        """A prompt of embeddings has no true ids, and the kernels check no bounds."""
        return np.clip(np.array(tokens, np.int32), 0, self._vocabulary - 1)

    def _report(self, error: Exception) -> None:
        counters.FAULTS.inc(self._counts)
        log.error(
            "HVD drafted nothing in this step: %s: %s.",
            type(error).__name__,
            first_line(error),
            exc_info=not self._pace.has_failed,
        )
