"""The one decode loop. Every way of generating calls `add`, `step` and `abort`."""

import time
from collections import deque
from collections.abc import Mapping, Sequence

import torch

from hvd.allocation.context import DraftContext
from hvd.allocation.policy import Policy
from hvd.base.tree import Tree
from hvd.cache.retrieval.search import Retrieval
from hvd.engine.last_turn import Sessions
from hvd.engine.readout import Readout, read_out
from hvd.engine.runtime import Runtime
from hvd.engine.tenant import Tenant
from hvd.requests.request import Cycle, Request
from hvd.targets.handover import Handover
from hvd.targets.interface import Block, Drafts, Scores, Session, Target
from hvd.targets.slots import MOST_UNSEEN

_FIRST_OUTPUT_ROOM = 256


class Engine:
    """Decodes up to `rows` requests in each pass. More may be added between any two steps."""

    def __init__(
        self,
        runtime: Runtime,
        policy: Policy,
        tenant: Tenant,
        rows: int = 1,
        target: Target | None = None,  # the runtime's, wrapped to go on from a caller's cache
        output_room: int = _FIRST_OUTPUT_ROOM,  # that a row starts with; past it, memory is copied
    ) -> None:
        self._target = target = target or runtime.model.target
        self._runtime, self._tenant = runtime, tenant
        if target.drafts == Drafts.NONE:
            policy = Policy(reads_predictions=policy.reads_predictions)
        self._policy, self._output_room = policy, output_room
        drafter = runtime.drafter(policy.drafter)
        self._predicts = policy.reads_predictions or bool(drafter and drafter.reads_predictions)
        # A caller's cache holds no hidden states, and they are not worth a second pass over it.
        retrieves = policy.reads_states and not isinstance(target, Handover)
        self._taps = runtime.taps(policy, retrieves)
        self._key_columns = retrieves and len(runtime.model.key_taps) * runtime.model.width
        self._rows = rows if target.batches else 1
        self._waiting = deque[Request]()
        self._running: dict[int, Request] = {}  # by row
        self._contexts: dict[int, DraftContext] = {}
        self._sessions: Sessions | None = None  # while any request runs
        self._has_drafted: set[int] = set()  # rows whose prompt the drafter has read

    @property
    def requests(self) -> list[Request]:
        """Those that have neither finished nor been aborted."""
        return [*self._running.values(), *self._waiting]

    @property
    def is_idle(self) -> bool:
        return not self._running and not self._waiting

    def add(self, *requests: Request) -> None:
        self._waiting.extend(requests)

    @torch.inference_mode()
    def step(self) -> dict[Request, Readout]:
        """One pass, which adds a cycle to each running request. Returns what was read off it."""
        if self.is_idle:
            return {}
        started, sessions = time.perf_counter(), self._admit()
        propose = self._propose if sessions.drafting else None
        trees = self._policy.plan(self._contexts, propose, lambda: self._runtime.costs)  # allocate
        blocks = {
            row: Block(request.tokens[sessions.target.lengths[row] : -1], trees[row])
            for row, request in sorted(self._running.items())
        }
        scores, read = self._verify(blocks, sessions.target)
        cycles = {row: self._commit(row, blocks[row], scores[row], read[row]) for row in blocks}
        readouts = {self._running[row]: read[row] for row in blocks}
        self._tenant.cache.rebuild_some(sum(len(cycle.tokens) for cycle in cycles.values()))
        self._record(cycles, time.perf_counter() - started, sessions)
        return readouts

    def abort(self, *requests: Request) -> None:
        """Their tokens so far stay with them. One that has ended is ignored."""
        aborted = set(requests)
        self._waiting = deque(request for request in self._waiting if request not in aborted)
        for row in [row for row, request in self._running.items() if request in aborted]:
            self._release(row)

    def _admit(self) -> Sessions:
        sessions, shared = (self._sessions, 0) if self._sessions else self._open_sessions()
        self._sessions, branches = sessions, self._target.drafts == Drafts.TREES
        for row in (row for row in range(self._rows) if self._waiting and row not in self._running):
            request = self._waiting.popleft()
            rules, uses_cache = request.rules, self._policy.uses_cache
            how = {"is_sampled": bool(rules.sampler), "branches": branches}
            retrieval = Retrieval(self._tenant.states) if self._key_columns else None
            self._contexts[row] = self._tenant.open(
                request.tokens,
                rules.max_length,
                uses_cache,
                request.hints,
                retrieval=retrieval,
                **how,
            )
            self._running[row] = request
            sessions.target.restart(row, shared)
            if sessions.drafting:
                sessions.drafting.start(row, sessions.target.lengths[row])
        return sessions

    def _open_sessions(self) -> tuple[Sessions, int]:
        """Also returns how many of a lone request's tokens they have seen in its last turn."""
        coming = self._waiting if self._rows > 1 else [self._waiting[0]]
        expected = max(len(r.tokens) + min(r.room + 1, self._output_room) for r in coming)
        expected += MOST_UNSEEN if self._rows > 1 else 0  # rows are padded to a short new prompt
        prompt, role = coming[0].tokens if self._rows == 1 else (), self._policy.drafter
        if kept := self._tenant.last_turn.resume(self._target, prompt, expected, role, self._taps):
            return kept
        drafter, learned = self._runtime.drafter(role), self._tenant.learned
        session = self._target.open(self._rows, expected, self._taps)
        drafting = drafter.open(self._rows, learned.successors, learned.learns) if drafter else None
        return Sessions(session, drafting, role, self._taps), 0

    def _propose(self, rows: Sequence[int]) -> tuple[Mapping[int, Tree], float]:
        """A first draft also reads the prompt, which says nothing of what later ones will cost."""
        assert self._sessions and self._sessions.drafting
        started = time.perf_counter()
        trees = self._sessions.drafting.propose({row: self._running[row] for row in rows})
        if self._has_drafted.issuperset(rows):
            self._tenant.drafting_seconds = (time.perf_counter() - started) / len(rows)
        self._has_drafted.update(row for row, tree in trees.items() if len(tree) > 1)
        return trees, self._tenant.drafting_seconds

    def _verify(
        self, blocks: Mapping[int, Block], session: Session
    ) -> tuple[dict[int, Scores], dict[int, Readout]]:
        started, scores = time.perf_counter(), session.verify(blocks)
        read = read_out(self._running, blocks, scores, self._predicts, self._key_columns)
        if not any(block.unseen for block in blocks.values()):
            sizes = [session.lengths[row] for row in blocks], [*map(len, blocks.values())]
            self._runtime.record_pass(*sizes, time.perf_counter() - started)
        return scores, read

    def _commit(self, row: int, block: Block, scores: Scores, read: Readout) -> Cycle:
        sessions = self._sessions
        assert sessions
        request, context, tree = self._running[row], self._contexts[row], block.tree
        path, finish_reason = request.accept(tree, scores.logits, read.choices)
        tokens = request.tokens[-len(path) :]
        sessions.target.keep(row, path)
        context.commit(tokens)
        if context.retrieval:
            context.retrieval.own.extend(read.keys_along(tree, path, request.tokens))
        self._policy.learn(context, tree, path, read.predictions)
        if sessions.drafting:
            if self._key_columns and scores.hidden is not None:
                scores = Scores(scores.logits, scores.hidden[:, : -self._key_columns])
            sessions.drafting.observe(row, block, scores, path, read.predictions)
        sources = [tree.source_of(node) for node in path[1:]]
        return Cycle(tokens, [*sources, "none"], tree.source, len(tree) - 1, finish_reason)

    def _record(self, cycles: Mapping[int, Cycle], seconds: float, sessions: Sessions) -> None:
        for row, cycle in cycles.items():
            request, cycle.seconds = self._running[row], seconds
            request.cycles.append(cycle)
            if cycle.finish_reason:
                self._release(row)
                if self._rows == 1 and self._tenant.learns:
                    self._tenant.last_turn.keep(self._target, sessions, request.tokens)

    def _release(self, row: int) -> None:
        del self._running[row]
        self._has_drafted.discard(row)
        self._tenant.close(self._contexts.pop(row))
        if not self._running:
            self._sessions = None
