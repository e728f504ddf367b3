"""The one decode loop. Every way of generating calls `add`, `step` and `abort`."""

import time
from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np
import torch

from hvd.allocation.context import DraftContext
from hvd.allocation.outcomes import Ledger, Outcome
from hvd.allocation.policy import Policy
from hvd.base.errors import RequestFault
from hvd.base.tree import Tree
from hvd.cache.automaton import NONE
from hvd.cache.retrieval.search import Retrieval
from hvd.engine.admission import Admission
from hvd.engine.readout import Readout, read_out
from hvd.engine.rows import Rows
from hvd.engine.runtime import Runtime
from hvd.engine.tenant import Tenant
from hvd.native.logits import Predictions
from hvd.requests.request import Request, is_sound
from hvd.targets.handover import Handover
from hvd.targets.interface import Block, Drafts, Scores, Target

_FIRST_OUTPUT_ROOM = 256
_NO_NUMBERS = (
    "The model's logits are NaN or infinite after {} tokens; check its weights, or use bfloat16 "
    "or float32 if float16 overflows."
)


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
        target = target or runtime.model.target
        self._runtime, self._tenant = runtime, tenant
        if target.drafts == Drafts.NONE:
            policy = Policy(reads_predictions=policy.reads_predictions)
        self._policy, drafter = policy, runtime.drafter(policy.drafter)
        self._predicts = policy.reads_predictions or bool(drafter and drafter.reads_predictions)
        # A caller's cache holds no hidden states, and they are not worth a second pass over it.
        retrieves = policy.reads_states and not isinstance(target, Handover)
        self._key_columns = retrieves and len(runtime.model.key_taps) * runtime.model.width
        # A model that works on the caller's own cache cannot take a spoiled pass back.
        self._can_start_over = target.batches or not isinstance(target, Handover)
        opens = partial(_open_context, tenant, policy, target.drafts, bool(self._key_columns))
        taps = runtime.taps(policy, retrieves)
        self._admission = Admission(
            runtime, tenant, target, drafter, taps, opens, rows, output_room, prompt_chunk
        )
        self._may_draft = bool(drafter or policy.reading(tenant.learned))
        self.ledger = Ledger()
        self._is_sound = True  # unless a step was interrupted

    @property
    def requests(self) -> list[Request]:
        """Those that have neither finished nor been aborted."""
        return list(dict.fromkeys([*self._admission.contexts, *self._admission.waiting]))

    @property
    def is_idle(self) -> bool:
        return not self._admission.contexts and not self._admission.waiting

    def add(self, *requests: Request) -> None:
        self._admission.waiting.extend(requests)

    @torch.inference_mode()
    def step(self) -> dict[Request, Readout]:
        """One pass, which adds a cycle to each request whose prompt is read by its end.

        Returns what was read off it for those. A request that fails by itself ends with its
        `fault`. That is raised once the step is complete, so the others can go on.
        """
        if self.is_idle:
            return {}
        admission, started, self._is_sound = self._admission, time.perf_counter(), False
        admission.admit()
        stepped = self._pass(admission.rows, started) if admission.rows else {}
        faults, admission.faults, self._is_sound = admission.faults, [], True
        if faults:
            raise faults[0]
        return stepped

    @torch.inference_mode()
    def abort(self, *requests: Request) -> None:
        """Their tokens so far stay with them. One that has ended is ignored."""
        was_sound, self._is_sound = self._is_sound, False
        self._admission.release(dict.fromkeys(requests), keeps=was_sound)
        self._is_sound = was_sound

    def _pass(self, rows: Rows, started: float) -> dict[Request, Readout]:
        chunks = rows.next_chunks(chunk) if (chunk := self._admission.chunk) else {}
        reading = {row: count for row, count in chunks.items() if count < rows.unread(row)}
        decoding = {row: rows.requests[row] for row in sorted(rows.requests.keys() - reading)}
        blocks = self._blocks(rows, self._allocate(rows, decoding), reading)
        scores, read = self._verify(rows, blocks, decoding)
        spoiled = [row for row in decoding if not is_sound(scores[row].logits, 0, read[row].peaks)]
        for row in spoiled:
            del blocks[row], decoding[row]
        for row, block in blocks.items():
            self._commit(rows, row, block, scores[row], read[row], row in decoding)
        self._learn(decoding, read)
        cycles = [request.cycles[-1] for request in decoding.values()]
        self._tenant.cache.rebuild_some(sum(len(cycle.tokens) for cycle in cycles))
        seconds = time.perf_counter() - started
        for cycle in cycles:
            cycle.seconds = seconds
        if ended := [request for request in decoding.values() if request.finish_reason]:
            self._admission.release(ended, keeps=True)
        for row in spoiled:
            self._start_over(rows.requests[row], row)
        return {request: read[row] for row, request in decoding.items()}

    def _start_over(self, request: Request, row: int) -> None:
        """Even a masked NaN spreads, so a draft may be to blame. The request tries without any."""
        if request.may_draft and self._can_start_over:
            request.may_draft = False
            self._admission.start(request, row)
        else:
            self._admission.fail(request, RequestFault(_NO_NUMBERS.format(len(request.tokens))))

    def _allocate(self, rows: Rows, requests: Mapping[int, Request]) -> dict[int, Tree]:
        plain = {row: Tree.chain(request.tokens[-1]) for row, request in requests.items()}
        known = self._admission.contexts
        contexts = {row: known[it] for row, it in requests.items() if it.may_draft}
        if not contexts:
            return plain
        propose = partial(self._propose, rows) if rows.drafting else None
        trees = self._policy.plan(contexts, propose, lambda: self._runtime.costs)
        for row in contexts if self._may_draft else ():
            request = requests[row]
            grammar = request.rules.grammar
            if grammar and (fit := grammar.fit_draft(trees[row], request.room)) is not trees[row]:
                trees[row] = fit
                contexts[row].slot.hold(fit)
            if not self._admission.has_room(request, len(trees[row])):
                del trees[row]
        return plain | trees

    def _propose(self, rows: Rows, asking: Sequence[int]) -> tuple[Mapping[int, Tree], float]:
        """A first draft also reads the prompt, which says nothing of what later ones will cost."""
        assert rows.drafting
        started, requests = time.perf_counter(), {row: rows.requests[row] for row in asking}
        trees = rows.drafting.propose(requests)
        if rows.have_drafted.issuperset(asking):
            self._tenant.drafting_seconds = (time.perf_counter() - started) / len(asking)
        rows.have_drafted.update(row for row, tree in trees.items() if len(tree) > 1)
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
        context = self._admission.contexts[request]
        if decodes:
            path = request.accept(tree, scores.logits, read.choices, read.peaks).path
        rows.target.keep(row, path)
        if context.retrieval:
            end = len(request.tokens) - rows.unread(row)
            context.retrieval.own.extend(read.keys_along(tree, path, request.tokens, end))
        if rows.drafting:
            if self._key_columns and scores.hidden is not None:
                scores = Scores(scores.logits, scores.hidden[:, : -self._key_columns])
            rows.drafting.observe(row, block, scores, path, read.predictions)

    def _learn(self, requests: Mapping[int, Request], read: Mapping[int, Readout]) -> None:
        outcomes, told, first = [], [], 0
        for row, request in requests.items():
            cycle, context = request.cycles[-1], self._admission.contexts[request]
            size, predictions = len(cycle.tree), request.may_draft and read[row].predictions
            start = first if predictions else NONE
            outcomes.append(Outcome(context, cycle.tokens, len(cycle.tokens), size, start))
            if predictions:
                told.append(predictions)
                first += size
        joined = Predictions(*map(np.concatenate, zip(*told, strict=True))) if told else None
        self.ledger.commit(outcomes, joined)


def _open_context(
    tenant: Tenant, policy: Policy, drafts: Drafts, retrieves: bool, request: Request
) -> DraftContext:
    return tenant.open(
        policy,
        request.tokens,
        request.rules.max_length,
        request.hints,
        retrieval=Retrieval(tenant.states) if retrieves else None,
        is_sampled=bool(request.rules.sampler),
        branches=drafts == Drafts.TREES,
    )
