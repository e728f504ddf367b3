"""The one decode loop: propose, allocate, verify, commit."""

import time
from collections import deque
from collections.abc import Callable, Generator, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from hvd.allocation.costs import PassCosts, pass_costs
from hvd.base.settings import CacheSettings, DraftSettings
from hvd.base.tree import Tree
from hvd.bundle.manifest import WarmCache
from hvd.bundle.predictor import Predictor
from hvd.cache.successors import Successors
from hvd.drafters.interface import Drafter
from hvd.drafters.kinds import make_drafter, make_verifier
from hvd.drafters.recycling import TokenRecycling
from hvd.engine.last_turn import Turn
from hvd.engine.methods import DrafterName, Policy
from hvd.engine.tenant import Tenant
from hvd.native.logits import best_tokens
from hvd.requests.request import Cycle, Request
from hvd.requests.rules import FinishReason
from hvd.targets.interface import Block, Drafts
from hvd.targets.model import Model

_FIRST_OUTPUT_ROOM = 256

# Is shown the logits that chose each cycle's tokens.
Witness = Callable[[Request, Tensor], None]
Passes = Generator[None, None, None]


class Engine:
    """A target and its drafters. It learns nothing from requests, so tenants can share one."""

    def __init__(
        self,
        model: Model,
        tokenizer: Any = None,
        predictor: Predictor | None = None,
        drafter: DraftSettings | None = None,
    ) -> None:
        self.model = model
        self.tokenizer = tokenizer
        self._predictor = predictor
        self.cache_settings = CacheSettings()
        self.warm = WarmCache([], Successors.empty(model.vocabulary))
        if predictor:
            predictor.check_tokens(model.vocabulary, tokenizer)
            bundle = predictor.bundle
            self.cache_settings, drafter = bundle.manifest.cache, drafter or bundle.drafter()
            self.warm = bundle.warm_cache(model.vocabulary)
        self.fallback = make_drafter(drafter or DraftSettings(), model, tokenizer)

    @cached_property
    def costs(self) -> PassCosts:
        return pass_costs(self.model)

    @cached_property
    def allocator(self) -> Drafter:
        assert self._predictor
        branches = self.model.target.drafts == Drafts.TREES
        # Token Recycling's table is among the candidates anyway.
        helper = None if isinstance(self.fallback, TokenRecycling) else self.fallback
        return self._predictor.allocator(self.costs, branches, helper)

    @cached_property
    def verifier(self) -> Drafter:
        profile = self._predictor.bundle.manifest.sv if self._predictor else None
        assert profile
        return make_verifier(profile, self.model, self.tokenizer, self.costs)

    def drafter(self, name: DrafterName | None) -> Drafter | None:
        """Made when first needed, since that may load and time models."""
        return getattr(self, name) if name else None

    def new_memory(self, learns: bool = True) -> Tenant:
        return Tenant.of(self.cache_settings, self.warm, learns)

    @torch.inference_mode()
    def decode(
        self,
        requests: Sequence[Request],
        policy: Policy,
        memory: Tenant,
        rows: int = 1,
        witness: Witness | None = None,
    ) -> Passes:
        """Adds cycles to the requests, `rows` of them at a time, and yields after each pass."""
        started, target = time.perf_counter(), self.model.target
        if target.drafts == Drafts.NONE:
            policy = Policy()
        rows = min(rows, len(requests)) if target.batches else 1
        turn, shared = self._begin(requests, policy, memory, rows)
        session, drafting, _ = turn
        waiting, running = deque(requests), dict[int, Request]()
        try:
            while waiting or running:
                for row in (row for row in range(rows) if waiting and row not in running):
                    request = running[row] = waiting.popleft()
                    if policy.uses_cache:
                        request.lookup = memory.cache.open(request.tokens)
                    session.restart(row, shared)
                    if drafting:
                        drafting.start(row, session.lengths[row])

                trees = policy.allocate(running, drafting, lambda: self.costs)
                if target.drafts == Drafts.CHAINS:
                    trees = {row: tree.first_chain() for row, tree in trees.items()}

                blocks = {
                    row: Block(running[row].tokens[session.lengths[row] : -1], trees[row])
                    for row in sorted(running)
                }
                outcomes = {}
                for row, scores in session.verify(blocks).items():
                    request = running[row]
                    path, _ = outcomes[row] = accept(trees[row], scores.logits, request)
                    session.keep(row, path)
                    if request.lookup:
                        request.lookup.extend(request.tokens[-len(path) :])
                    if drafting:
                        drafting.observe(row, blocks[row], scores, path)
                    if witness:
                        witness(request, scores.logits[path])

                seconds = time.perf_counter() - started
                for row, (path, finish_reason) in outcomes.items():
                    _record(running[row], trees[row], path, seconds, finish_reason)
                    if finish_reason:
                        _close(running.pop(row), memory)
                if not running and len(requests) == 1 and memory.learns:
                    memory.last_turn.keep(target, turn, requests[0].tokens)
                yield
                started = time.perf_counter()
        finally:
            for request in running.values():
                _close(request, memory)

    def _begin(
        self, requests: Sequence[Request], policy: Policy, memory: Tenant, rows: int
    ) -> tuple[Turn, int]:
        """The sessions, and how many of a lone request's tokens they have seen."""
        expected = max(len(r.tokens) + min(r.room + 1, _FIRST_OUTPUT_ROOM) for r in requests)
        prompt = requests[0].tokens if len(requests) == 1 else ()
        turn, shared = memory.last_turn.resume(self.model.target, prompt, expected, policy.drafter)
        if turn is None:
            drafter = self.drafter(policy.drafter)
            session = self.model.target.open(rows, expected, drafter.taps if drafter else ())
            drafting = drafter.open(rows, memory.lessons) if drafter else None
            turn = Turn(session, drafting, policy.drafter)
        return turn, shared


def accept(tree: Tree, logits: Tensor, request: Request) -> tuple[list[int], FinishReason | None]:
    """Follow the target's choices down the tree, and commit them. Returns the path."""
    rules, tokens = request.rules, request.tokens
    best = best_tokens(logits) if rules.is_plain else None
    path: list[int] = []
    node: int | None = 0
    finish_reason = None
    while node is not None and finish_reason is None:
        path.append(node)
        tokens.append(best[node] if best else rules.choose(logits[node], tokens))
        finish_reason = rules.finish_reason(tokens)
        node = tree.child(node, tokens[-1])
    return path, finish_reason


def _record(
    request: Request, tree: Tree, path: list[int], seconds: float, finish: FinishReason | None
) -> None:
    sources = [tree.source_of(node) for node in path[1:]]
    tokens = request.tokens[-len(path) :]
    cycle = Cycle(tokens, [*sources, "none"], tree.source, len(tree) - 1, seconds, finish)
    request.cycles.append(cycle)


def _close(request: Request, memory: Tenant) -> None:
    if request.lookup:
        memory.cache.close(request.lookup)
        request.lookup = None
