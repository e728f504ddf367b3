"""Speculative Verification (arXiv 2509.24328): a companion tells which drafted tokens to verify."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from hvd.allocation.batch_budget import fit_budget
from hvd.allocation.context import LearnedState
from hvd.allocation.costs import PassCosts
from hvd.base.tree import Tree
from hvd.bundle.manifest import CompanionProfile
from hvd.drafters.draft_model import DraftModel
from hvd.drafters.draft_session import DraftModelSession
from hvd.requests.request import Request
from hvd.targets.interface import Block, Scores, to_device
from hvd.targets.model import Model


def agreement(drafted: Tensor, companion: Tensor, tokens: Sequence[int]) -> np.ndarray:
    """S and A of each token, from the two models' distributions at its position."""
    at = to_device(tokens, drafted.device)[:, None]
    ratios = (companion.gather(1, at) / drafted.gather(1, at))[:, 0].clamp(max=1)
    return (
        torch.stack([torch.minimum(drafted, companion).sum(1), ratios]).nan_to_num().cpu().numpy()
    )


@dataclass(frozen=True)
class CompanionDrafter:
    drafter: DraftModel
    companion: Model
    profile: CompanionProfile
    costs: PassCosts
    taps: Sequence[int] = ()

    def open(self, rows: int, lessons: LearnedState) -> "CompanionDrafting":
        return CompanionDrafting(self, rows, lessons)


class CompanionDrafting:
    def __init__(self, verifier: CompanionDrafter, rows: int, lessons: LearnedState) -> None:
        self._verifier = verifier
        self._drafting = verifier.drafter.open(rows, lessons)
        self._companion = DraftModelSession(verifier.companion, verifier.drafter.vocabulary, rows)

    def start(self, row: int, shared: int) -> None:
        self._drafting.start(row, shared)
        self._companion.start(row, shared)

    def propose(self, requests: Mapping[int, Request]) -> dict[int, Tree]:
        verifier, started = self._verifier, time.perf_counter()
        trees = {row: Tree.chain(request.tokens[-1]) for row, request in requests.items()}
        chains = self._drafting.chains(requests)
        blocks = {
            row: self._companion.catch_up(row, requests[row].tokens, chain.tokens[:-1])
            for row, chain in chains.items()
            if 0 < len(chain.tokens) <= verifier.companion.room_after(len(requests[row].tokens))
        }
        for row, logits in self._companion.read(blocks).items():
            chain = chains[row]
            scores = agreement(torch.stack(chain.distributions), logits.softmax(1), chain.tokens)
            steps = verifier.profile.chances(*scores).tolist()
            trees[row] = Tree.chain(requests[row].tokens[-1], chain.tokens, "drafter", steps)
        # Reading a prompt is no cost of the cycles to come.
        is_first = any(not request.cycles for request in requests.values())
        spent = 0.0 if is_first else time.perf_counter() - started
        contexts = {row: len(request.tokens) for row, request in requests.items()}
        return fit_budget(trees, contexts, verifier.costs, spent)

    def observe(self, row: int, block: Block, scores: Scores, path: Sequence[int]) -> None:
        """It needs only the tokens, which `propose` is given."""
