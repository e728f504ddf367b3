"""Follows the server's requests from step to step, and gives each its next draft."""

import logging
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from hvd.allocation.calibrator import Calibration
from hvd.allocation.paper_rule import Need, Plan, Planner
from hvd.allocation.step_costs import StepCosts
from hvd.allocation.tree_allocator import CandidateSources
from hvd.base.errors import first_line
from hvd.bundle.predictor import Predictor
from hvd.engine.tenant import Tenant
from hvd.serving import counters
from hvd.serving.head_schedule import Head
from hvd.serving.step import Row, RunHead, Step
from hvd.serving.throttle import DraftThrottle
from hvd.serving.vllm.settings import ServingSettings

log = logging.getLogger("hvd")

# Each has a row of logits, and vLLM sets memory aside for only two rows a request.
_MOST_DRAFTED_IN_A_STEP = 512


@dataclass
class _Open:
    sources: CandidateSources
    plan: Plan | None = None  # made when its lookup last moved


class Proposer:
    """State goes by a request's name, so it holds when rows move or a request is preempted."""

    def __init__(
        self,
        settings: ServingSettings,
        vocabulary: int,
        most_drafted: int,
        head: Head | None = None,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        predictor = Predictor.load(settings.bundle)
        bundle = predictor.bundle
        self._memory = Tenant.of(
            bundle.manifest.cache, bundle.warm_cache(vocabulary), settings.remember
        )
        self._token_classes = predictor.token_classes
        self._vocabulary = vocabulary
        self._most_drafted = most_drafted
        self._head = head
        self._clock = clock
        self._planner = Planner(predictor, settings.method_for(predictor), head)
        self._costs = StepCosts(most_drafted)
        self._throttle = DraftThrottle()
        self._calibrations = {is_sampled: Calibration() for is_sampled in (False, True)}
        self._open: dict[str, _Open] = {}
        self._unfinished: set[str] = set()
        self._ended = 0.0

    def finish(self, names: Iterable[str]) -> None:
        """These requests have ended or were aborted. Unknown names are ignored."""
        for name in names:
            self._unfinished.discard(name)
            if request := self._open.pop(name, None):
                try:
                    self._memory.cache.close(request.sources.lookup)
                except Exception as error:
                    self._report(error)
        counters.OPEN_REQUESTS.set(len(self._open))

    def propose(
        self, read_step: Callable[[], Step], run_head: RunHead | None
    ) -> dict[str, list[int]]:
        """Drafts by request. It never raises."""
        try:
            if self._head and run_head:
                self._head.begin(run_head)
            try:
                drafts = self._propose(read_step())
            finally:
                if self._head:
                    self._head.end()
        except Exception as error:
            self._report(error)
            self._throttle.fail()
            self.finish(list(self._open))  # each is rebuilt from its tokens
            drafts = {}
        self._ended = self._clock()
        return drafts

    def _propose(self, step: Step) -> dict[str, list[int]]:
        started = self._clock()
        is_usual = self._time_step(step.rows, started)
        rests = self._throttle.take_rest()
        if rests and not any(row.draft for row in step.rows):
            return {}
        needs = self._take_in(step)
        if rests or not needs or self._throttle.take_probe():
            return {}
        plans = self._planner.plan(needs, self._costs.curve)
        if is_usual:
            contexts = [need.sources.lookup.length for need in needs.values()]
            saved = self._costs.saved_by([plan.chain for plan in plans.values()], contexts)
            self._throttle.judge(saved, (self._clock() - started) / self._costs.plain(contexts))
        drafts = {}
        for index, plan in plans.items():
            name = step.rows[index].name
            self._open[name].plan, drafts[name] = plan, list(plan.chain.tokens[1:])
        return drafts

    def _time_step(self, rows: Sequence[Row], now: float) -> bool:
        """Returns whether its times stand for those of the next steps."""
        follows_pause = self._unfinished.isdisjoint(row.name for row in rows)
        self._unfinished.update(row.name for row in rows)
        if follows_pause:
            return False
        of_prompts = sum(row.scheduled - 1 - len(row.draft) for row in rows)
        self._costs.record(
            [len(row.tokens) - row.gained for row in rows],
            [row.scheduled for row in rows],
            of_prompts,
            now - self._ended + (self._head.catching_up if self._head else 0),
        )
        is_usual = of_prompts <= 2 * self._costs.usual_prompt_tokens
        if self._head:
            self._head.is_timed = is_usual
        return is_usual

    def _take_in(self, step: Step) -> dict[int, Need]:
        ids, probabilities = step.predictions()
        needs, end = {}, 0
        most = min(self._most_drafted, max(1, _MOST_DRAFTED_IN_A_STEP // len(step.rows)))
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
            if (room := min(row.max_length - len(row.tokens) - 1, most)) > 0:
                needs[index] = Need(sources, room, self._calibrations[row.is_sampled])
        return needs

    def _begin(self, row: Row) -> _Open:
        lookup = self._memory.cache.open(self._known(row.tokens[: -row.gained]))
        sources = CandidateSources(lookup, self._memory.lessons.successors, self._token_classes)
        self._open[row.name] = _Open(sources)
        counters.OPEN_REQUESTS.set(len(self._open))
        return self._open[row.name]

    def _settle(self, request: _Open, row: Row) -> tuple[int, list[int]]:
        """How many planned tokens were verified, which may be few or none, and the true path."""
        plan, request.plan = request.plan, None
        verified = len(plan.chain.path_along(row.draft)) - 1 if plan else 0
        accepted = min(row.gained - 1, verified)
        if plan and verified:
            steps = plan.steps[:verified]
            calibration = self._calibrations[row.is_sampled]
            self._planner.learn(request.sources, calibration, steps, accepted)
            counters.count_draft(plan.sources[:verified], steps, accepted, row.is_sampled)
        return verified, list(range(accepted + 1))

    def _known(self, tokens: Iterable[int]) -> np.ndarray:
        """A prompt of embeddings has no true ids, and the kernels check no bounds."""
        return np.clip(np.array(tokens, np.int32), 0, self._vocabulary - 1)

    def _report(self, error: Exception) -> None:
        counters.FAULTS.inc()
        log.error(
            "HVD drafted nothing in this step: %s: %s.",
            type(error).__name__,
            first_line(error),
            exc_info=not self._throttle.has_failed,
        )
