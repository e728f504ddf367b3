"""The one decode loop. Every way of generating calls `add`, `step` and `abort`."""

import time
from collections import deque
from collections.abc import Mapping, Sequence

import torch

from hvd.allocation.context import DraftContext
from hvd.allocation.policy import Policy
from hvd.base.tree import Tree
from hvd.cache.retrieval.search import Retrieval
from hvd.engine.prefix_cache import cut
from hvd.engine.readout import Readout, read_out
from hvd.engine.rows import Rows
from hvd.engine.runtime import Runtime
from hvd.engine.tenant import Tenant
from hvd.requests.request import Request
from hvd.targets.handover import Handover
from hvd.targets.interface import Block, Drafts, Scores, Target
from hvd.targets.lean.session import LeanTarget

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
        prompt_chunk: int | None = None,  # for a server: the most prompt tokens in one step
    ) -> None:
        self._target = target = target or runtime.model.target
        self._runtime, self._tenant = runtime, tenant
        if target.drafts == Drafts.NONE:
            policy = Policy(reads_predictions=policy.reads_predictions)
        self._policy, self._output_room = policy, output_room
        self._drafter = drafter = runtime.drafter(policy.drafter)
        self._predicts = policy.reads_predictions or bool(drafter and drafter.reads_predictions)
        # A caller's cache holds no hidden states, and they are not worth a second pass over it.
        retrieves = policy.reads_states and not isinstance(target, Handover)
        self._taps = runtime.taps(policy, retrieves)
        self._key_columns = retrieves and len(runtime.model.key_taps) * runtime.model.width
        self._most_rows, self._chunk = (rows, prompt_chunk) if target.batches else (1, None)
        self._waiting = deque[Request]()
        self._contexts: dict[Request, DraftContext] = {}  # of those that run
        self._rows: Rows | None = None  # while any request runs
        self._has_drafted: set[Request] = set()  # those whose prompt the drafter has read
        self._is_sound = True  # unless a step was interrupted

    @property
    def requests(self) -> list[Request]:
        """Those that have neither finished nor been aborted."""
        return [*self._contexts, *self._waiting]

    @property
    def is_idle(self) -> bool:
        return not self._contexts and not self._waiting

    def add(self, *requests: Request) -> None:
        self._waiting.extend(requests)

    @torch.inference_mode()
    def step(self) -> dict[Request, Readout]:
        """One pass, which adds a cycle to each request whose prompt is read by its end.

        Returns what was read off it for those.
        """
        if self.is_idle:
            return {}
        started, self._is_sound = time.perf_counter(), False
        rows = self._admit()
        chunks = rows.next_chunks(self._chunk) if self._chunk else {}
        reading = {row: count for row, count in chunks.items() if count < rows.unread(row)}
        decoding = {row: rows.requests[row] for row in sorted(rows.requests.keys() - reading)}
        blocks = self._blocks(rows, self._allocate(rows, decoding), reading)
        scores, read = self._verify(rows, blocks, decoding)
        for row, block in blocks.items():
            self._commit(rows, row, block, scores[row], read[row], row in decoding)
        cycles = {row: request.cycles[-1] for row, request in decoding.items()}
        self._tenant.cache.rebuild_some(sum(len(cycle.tokens) for cycle in cycles.values()))
        seconds, self._is_sound = time.perf_counter() - started, True
        for row, cycle in cycles.items():
            cycle.seconds = seconds
            if cycle.finish_reason:
                self._release(rows, row)
        return {request: read[row] for row, request in decoding.items()}

    @torch.inference_mode()
    def abort(self, *requests: Request) -> None:
        """Their tokens so far stay with them. One that has ended is ignored."""
        aborted = set(requests)
        self._waiting = deque(request for request in self._waiting if request not in aborted)
        if rows := self._rows:
            for row in [row for row, request in rows.requests.items() if request in aborted]:
                self._release(rows, row)

    def _admit(self) -> Rows:
        rows = self._rows = self._enough_rows()
        for request in list(self._waiting) if len(rows.requests) < rows.count else ():
            prefixes = rows.known_prefixes(request.tokens, may_wait=bool(self._chunk))
            if prefixes is not None:
                row = rows.start(request, prefixes, self._expected_length(request))
                request.cached_tokens = rows.target.lengths[row]
                self._contexts[request] = self._open_context(request)
                self._waiting.remove(request)
            if len(rows.requests) == rows.count:
                break
        return rows

    def _enough_rows(self) -> Rows:
        """A server's lean rows follow its load: all take memory, and only a lone one has graphs."""
        count, moved = self._most_rows, {}
        if self._chunk and isinstance(self._target, LeanTarget):
            count = min(count, 1 << (len(self.requests) - 1).bit_length())
        if self._rows:
            if count == self._rows.count or 1 < count < self._rows.count:
                return self._rows
            moved = {it: self._rows.prefixes(row) for row, it in self._rows.requests.items()}
            self._rows = None  # so that two sessions are never held
        expected = max(map(self._expected_length, self.requests[: None if count > 1 else 1]))
        cache = self._runtime.prefix_cache
        rows = Rows(self._target, self._drafter, self._taps, self._tenant, cache, count, expected)
        for request, prefixes in moved.items():
            rows.start(request, cut(prefixes, len(request.tokens), is_shared=False), expected)
        return rows

    def _expected_length(self, request: Request) -> int:
        return len(request.tokens) + min(request.room + 1, self._output_room)

    def _open_context(self, request: Request) -> DraftContext:
        return self._tenant.open(
            request.tokens,
            request.rules.max_length,
            self._policy.uses_cache,
            request.hints,
            retrieval=Retrieval(self._tenant.states) if self._key_columns else None,
            is_sampled=bool(request.rules.sampler),
            branches=self._target.drafts == Drafts.TREES,
        )

    def _allocate(self, rows: Rows, requests: Mapping[int, Request]) -> dict[int, Tree]:
        if not requests:
            return {}
        contexts = {row: self._contexts[request] for row, request in requests.items()}
        propose = self._propose if rows.drafting else None
        trees = self._policy.plan(contexts, propose, lambda: self._runtime.costs)
        for row, request in requests.items() if self._policy.uses_cache or propose else ():
            if grammar := request.rules.grammar:
                trees[row] = grammar.fit_draft(trees[row], request.room)
        return trees

    def _propose(self, asking: Sequence[int]) -> tuple[Mapping[int, Tree], float]:
        """A first draft also reads the prompt, which says nothing of what later ones will cost."""
        assert self._rows and self._rows.drafting
        started, requests = time.perf_counter(), {row: self._rows.requests[row] for row in asking}
        trees = self._rows.drafting.propose(requests)
        if self._has_drafted.issuperset(requests.values()):
            self._tenant.drafting_seconds = (time.perf_counter() - started) / len(asking)
        self._has_drafted.update(requests[row] for row, tree in trees.items() if len(tree) > 1)
        return trees, self._tenant.drafting_seconds

    def _blocks(
        self, rows: Rows, trees: Mapping[int, Tree], reading: Mapping[int, int]
    ) -> dict[int, Block]:
        blocks = {}
        for row, request in sorted(rows.requests.items()):
            first = rows.target.lengths[row]
            if row in trees:
                blocks[row] = Block(request.tokens[first:-1], trees[row])
            elif reading[row]:
                blocks[row] = Block.of(request.tokens[first : first + reading[row]])
        return blocks

    def _verify(
        self, rows: Rows, blocks: Mapping[int, Block], decoding: Mapping[int, Request]
    ) -> tuple[dict[int, Scores], dict[int, Readout]]:
        started, scores = time.perf_counter(), rows.target.verify(blocks)
        read = read_out(decoding, blocks, scores, self._predicts, self._key_columns)
        if not any(block.unseen for block in blocks.values()):
            sizes = [rows.target.lengths[row] for row in blocks], [*map(len, blocks.values())]
            self._runtime.record_pass(*sizes, time.perf_counter() - started)
        return scores, read

    def _commit(
        self, rows: Rows, row: int, block: Block, scores: Scores, read: Readout, decodes: bool
    ) -> None:
        request, tree, path = rows.requests[row], block.tree, [0]
        context = self._contexts[request]
        if decodes:
            cycle = request.accept(tree, scores.logits, read.choices)
            context.commit(cycle.tokens)
            path = cycle.path
        rows.target.keep(row, path)
        if context.retrieval:
            end = len(request.tokens) - rows.unread(row)
            context.retrieval.own.extend(read.keys_along(tree, path, request.tokens, end))
        if decodes:
            self._policy.learn(context, tree, path, read.predictions)
        if rows.drafting:
            if self._key_columns and scores.hidden is not None:
                scores = Scores(scores.logits, scores.hidden[:, : -self._key_columns])
            rows.drafting.observe(row, block, scores, path, read.predictions)

    def _release(self, rows: Rows, row: int) -> None:
        request = rows.requests[row]
        self._has_drafted.discard(request)
        if context := self._contexts.pop(request, None):
            self._tenant.close(context)
        rows.end(row, keeps=self._is_sound)
        if not rows.requests:
            self._rows = None
