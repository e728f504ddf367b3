"""What a pass of the target costs on this machine. It is measured once, and kept."""

import hashlib
import json
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat, ValidationError

from hvd.allocation.growth import LARGEST_TREE
from hvd.base.files import atomic_file
from hvd.base.machine import cache_folder, describe_machine
from hvd.base.settings import Settings
from hvd.base.tree import Tree
from hvd.cache.features import Floats
from hvd.native.logits import top_tokens
from hvd.targets.interface import Block, Drafts, Session
from hvd.targets.model import Model

# Numbers of draft tokens. Costs have steps, at a kernel's tile or a graph's width.
_SIZES = (0, 2, 3, 4, 5, 7, 8, 11, 15, 16, 23, 39, LARGEST_TREE - 1)
_PROBE = 15
_SHORT_CONTEXT = 16
_LONG_CONTEXT_ON_CPU = 512
_LONG_CONTEXT = 1024 - 2 * LARGEST_TREE  # every size then runs in one span of the CUDA graphs
_LEAST_ROUNDS, _MOST_ROUNDS, _ENOUGH_SECONDS = 2, 7, 5.0


class PassCosts(Settings):
    """In any one unit."""

    format_version: Literal[1] = 1
    by_size: list[PositiveFloat] = Field(min_length=1, max_length=LARGEST_TREE)  # from 0 drafted
    per_context_token: NonNegativeFloat = 0
    per_pair: NonNegativeFloat = 0  # of a context token and a draft token
    per_prompt_token: NonNegativeFloat = 0  # no wide pass costs less for each of its tokens

    def of_tokens(self, counts: np.ndarray) -> np.ndarray:
        """Passes over so many tokens in all, without context."""
        sizes = np.array(self.by_size)
        last, middle = len(sizes) - 1, (len(sizes) - 1) // 2
        slope = (sizes[last] - sizes[middle]) / max(1, last - middle)
        wide = np.maximum(sizes[last] + slope * (counts - 1 - last), self.per_prompt_token * counts)
        return np.asarray(np.where(counts <= len(sizes), sizes[np.minimum(counts - 1, last)], wide))

    def at(self, context: int, rows: int = 1) -> Floats:
        """A request's share of a pass over `rows` like it, by its number of draft tokens."""
        if rows not in self._curves:
            sizes = np.arange(len(self.by_size))
            base = self.of_tokens(rows * (sizes + 1)) / rows
            slope = self.per_context_token + self.per_pair * sizes
            self._curves[rows] = np.array([base, slope], np.float32)
        base, slope = self._curves[rows]
        costs: Floats = base + np.float32(context) * slope
        return costs

    @cached_property
    def _curves(self) -> dict[int, Any]:
        return {}


def pass_costs(model: Model) -> PassCosts:
    path = _kept_path(model)
    with suppress(OSError, ValidationError):
        return PassCosts.model_validate_json(path.read_bytes())
    costs = measure_costs(model)
    # A read-only home only means measuring again.
    with suppress(OSError), atomic_file(path, shared=True) as partial:
        partial.write_text(costs.model_dump_json())
    return costs


def _kept_path(model: Model) -> Path:
    target = model.target
    forward_pass = [
        file
        for part in ("targets", "native")
        for file in sorted((Path(__file__).parents[1] / part).rglob("*.py"))
    ]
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
    target, on_cpu = model.target, model.target.device.type == "cpu"
    sizes = [size for size in _SIZES if size < model.room_after(_SHORT_CONTEXT)]
    if target.drafts == Drafts.NONE or len(sizes) < 2:
        return PassCosts(by_size=[1])
    long_context = _LONG_CONTEXT_ON_CPU if on_cpu else _LONG_CONTEXT
    near = target.open(1, long_context + LARGEST_TREE)
    _read_up_to(near, _SHORT_CONTEXT)
    short_passes = [(near, size) for size in sizes]
    if model.room_after(long_context) < 2 * LARGEST_TREE:
        return PassCosts(by_size=_by_size(sizes, _time_passes(short_passes, model.rewinds)))

    # A shared CPU drifts, so both contexts take turns. A GPU's graphs serve one session only.
    far = target.open(1, long_context + LARGEST_TREE) if on_cpu else near
    times = [] if on_cpu else _time_passes(short_passes, model.rewinds)
    per_prompt_token = _read_up_to(far, long_context)
    passes = [*(short_passes if on_cpu else ()), (far, 0), (far, _PROBE)]
    *times, alone, drafted = times + _time_passes(passes, model.rewinds)
    by_size = _by_size(sizes, times)
    alone, drafted = (
        max(0, seconds - by_size[size]) / (long_context - _SHORT_CONTEXT)
        for seconds, size in ((alone, 0), (drafted, _PROBE))
    )
    return PassCosts(
        by_size=by_size,
        per_context_token=alone,
        per_pair=max(0, drafted - alone) / _PROBE,
        per_prompt_token=min(per_prompt_token, by_size[-1] / len(by_size)),
    )


def _by_size(sizes: Sequence[int], times: Sequence[float]) -> list[float]:
    # No pass is cheaper than a smaller one, so a higher time was a slow moment.
    rising = np.minimum.accumulate(times[::-1])[::-1]
    return list(np.interp(range(sizes[-1] + 1), sizes, rising))


def _read_up_to(session: Session, context: int) -> float:
    """Returns the seconds for each token."""
    tokens = context - session.lengths[0]
    return _time_block(session, Block.of([0] * tokens)) / tokens


def _time_passes(passes: Sequence[tuple[Session, int]], rewinds: bool) -> list[float]:
    """Each one's best time. They take turns, so that a slow moment hits them all alike."""
    rounds: list[list[float]] = []
    while len(rounds) < _LEAST_ROUNDS or (
        len(rounds) < _MOST_ROUNDS and np.sum(rounds) < _ENOUGH_SECONDS
    ):
        rounds.append([_time_pass(session, size, rewinds) for session, size in passes])
    return list(np.min(rounds, 0))


def _time_pass(session: Session, size: int, rewinds: bool) -> float:
    if rewinds:  # a recurrent state cannot, so there the context grows a little
        session.rewind(0, 1)
    return _time_block(session, Block([], Tree.chain(0, [0] * size)))


def _time_block(session: Session, block: Block) -> float:
    started = time.perf_counter()
    top_tokens(session.verify({0: block})[0].logits)
    session.keep(0, [0])
    return time.perf_counter() - started
