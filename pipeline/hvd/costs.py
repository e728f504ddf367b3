"""What a pass of the target costs on this machine. It is measured once, and kept."""

import hashlib
import json
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat, ValidationError

from hvd.cache.features import Floats
from hvd.cache.growth import LARGEST_TREE
from hvd.machine import cache_folder, describe_machine
from hvd.models import Model
from hvd.settings import Settings
from hvd.targets.interface import Block, Drafts, Session, top_tokens
from hvd.tree import Tree

# Numbers of draft tokens. Costs have steps, at a kernel's tile or a graph's width.
_SIZES = (0, 1, 3, 5, 7, 8, 11, 15, 16, 23, 39, LARGEST_TREE - 1)
_SHORT_CONTEXT = 16
_LONG_CONTEXT_ON_CPU = 512
_LONG_CONTEXT = 1024 - LARGEST_TREE  # every size then runs in one span of the CUDA graphs
_LEAST_ROUNDS, _MOST_ROUNDS, _ENOUGH_SECONDS = 2, 7, 3.0


class PassCosts(Settings):
    """In any one unit."""

    format_version: Literal[1] = 1
    by_size: list[PositiveFloat] = Field(min_length=1, max_length=LARGEST_TREE)  # from 0 drafted
    per_context_token: NonNegativeFloat = 0
    per_pair: NonNegativeFloat = 0  # of a context token and a draft token

    def at(self, context: int) -> Floats:
        """By the number of draft tokens."""
        base, slope = self._curves
        return base + np.float32(context) * slope

    @cached_property
    def _curves(self) -> tuple[Floats, Floats]:
        slope = self.per_context_token + self.per_pair * np.arange(len(self.by_size))
        return np.array(self.by_size, np.float32), slope.astype(np.float32)


def pass_costs(model: Model) -> PassCosts:
    path = _kept_path(model)
    with suppress(OSError, ValidationError):
        return PassCosts.model_validate_json(path.read_bytes())
    costs = measure_costs(model)
    with suppress(OSError):  # a read-only home only means measuring again
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            partial = Path(scratch) / path.name
            partial.write_text(costs.model_dump_json())
            partial.replace(path)
    return costs


def _kept_path(model: Model) -> Path:
    target = model.target
    forward_pass = sorted((Path(__file__).parent / "targets").glob("*.py"))
    conditions = [
        describe_machine(target.device),
        torch.backends.cpu.get_cpu_capability(),
        [model.config.to_json_string(), model.config.name_or_path, str(model.dtype)],
        model.config._attn_implementation,
        [type(target).__name__, target.drafts, *(source.read_text() for source in forward_pass)],
    ]
    name = hashlib.sha256(json.dumps(conditions).encode()).hexdigest()[:16]
    return cache_folder() / "costs" / f"{name}.json"


@torch.inference_mode()
def measure_costs(model: Model) -> PassCosts:
    """In seconds."""
    room = model.room_after(_SHORT_CONTEXT)
    sizes = [size for size in _SIZES if size < room]
    if model.target.drafts == Drafts.NONE or len(sizes) < 2:
        return PassCosts(by_size=[1])
    long_context = _LONG_CONTEXT_ON_CPU if model.target.device.type == "cpu" else _LONG_CONTEXT
    session = model.target.open(1, long_context + LARGEST_TREE)
    short = _time_passes(session, _SHORT_CONTEXT, sizes)
    # No pass is cheaper than a smaller one, so a higher time was a slow moment.
    short = np.minimum.accumulate(short[::-1])[::-1]
    by_size = np.interp(range(sizes[-1] + 1), sizes, short).tolist()
    if model.room_after(long_context) < LARGEST_TREE:
        return PassCosts(by_size=by_size)
    probe = sizes[len(sizes) // 2]
    longer = _time_passes(session, long_context, [0, probe]) - (by_size[0], by_size[probe])
    alone, drafted = np.maximum(longer, 0) / (long_context - _SHORT_CONTEXT)
    per_pair = max(0, drafted - alone) / probe
    return PassCosts(by_size=by_size, per_context_token=alone, per_pair=per_pair)


def _time_passes(session: Session, context: int, sizes: Sequence[int]) -> np.ndarray:
    """Each size's best time. They take turns, so that a slow moment hits them all alike."""
    session.verify([Block([0] * (context - session.lengths[0] - 1), Tree.chain(0))])
    session.keep([[0]])
    rounds: list[list[float]] = []
    while len(rounds) < _LEAST_ROUNDS or (
        len(rounds) < _MOST_ROUNDS and np.sum(rounds) < _ENOUGH_SECONDS
    ):
        rounds.append([_time_pass(session, size) for size in sizes])
    best: np.ndarray = np.min(rounds, 0)
    return best


def _time_pass(session: Session, size: int) -> float:
    session.rewind(1)
    started = time.perf_counter()
    top_tokens(session.verify([Block([], Tree.chain(0, [0] * size))]).logits)
    session.keep([[0]])
    return time.perf_counter() - started
