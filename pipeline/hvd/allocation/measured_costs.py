"""Times the target's pass on this machine, once, and keeps the result."""

import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch

from hvd.allocation.costs import PassCosts
from hvd.base.files import SEAL_BYTES, atomic_file, cache_folder, digest, is_sealed, seal
from hvd.base.machine import describe_machine
from hvd.base.settings import LARGEST_TREE
from hvd.base.source_code import code_digest
from hvd.base.tree import Tree
from hvd.native.logits import top_tokens
from hvd.targets.interface import Block, Drafts, Session
from hvd.targets.model import Model

# Numbers of draft tokens. Costs have steps, at a kernel's tile or a graph's width.
_SIZES = (0, 2, 3, 4, 5, 7, 8, 11, 15, 16, 23, 39, LARGEST_TREE - 1)
_WIDE = [2**power for power in range(7, 17)]  # tokens in a pass; too slow to time
_PROBE = 15
_SHORT_CONTEXT = 16
_LONG_CONTEXT_ON_CPU = 512
_LONG_CONTEXT = 1024 - 2 * LARGEST_TREE  # every size then runs in one span of the CUDA graphs
_LEAST_ROUNDS, _MOST_ROUNDS, _ENOUGH_SECONDS = 2, 7, 5.0


def pass_costs(model: Model) -> PassCosts:
    path = _kept_path(model)
    if is_sealed(path):
        return PassCosts.model_validate_json(path.read_bytes()[:-SEAL_BYTES])
    costs = measure_costs(model)
    # A read-only home only means measuring again.
    with suppress(OSError), atomic_file(path, shared=True) as partial:
        partial.write_text(costs.model_dump_json())
        seal(partial)
    return costs


def _kept_path(model: Model) -> Path:
    target, config = model.target, model.config
    conditions = [
        [describe_machine(target.device), torch.backends.cpu.get_cpu_capability()],
        [config.to_json_string(), config.name_or_path, str(model.dtype)],
        [config._attn_implementation, type(target).__name__, target.drafts, code_digest(__name__)],
    ]
    return cache_folder() / "costs" / f"{digest(conditions)[:16]}.json"


@torch.inference_mode()
def measure_costs(model: Model) -> PassCosts:
    """In seconds."""
    target, on_cpu = model.target, model.target.device.type == "cpu"
    sizes = [size for size in _SIZES if size < model.room_after(_SHORT_CONTEXT)]
    if target.drafts == Drafts.NONE or len(sizes) < 2:
        return PassCosts.linear(1)
    long_context = _LONG_CONTEXT_ON_CPU if on_cpu else _LONG_CONTEXT
    near = target.open(1, long_context + LARGEST_TREE)
    _read_up_to(near, _SHORT_CONTEXT)
    short_passes = [(near, size) for size in sizes]
    if model.room_after(long_context) < 2 * LARGEST_TREE:
        return _by_tokens(sizes, _time_passes(short_passes, model.rewinds))

    # A shared CPU drifts, so both contexts take turns. A GPU's graphs serve one session only.
    far = target.open(1, long_context + LARGEST_TREE) if on_cpu else near
    times = [] if on_cpu else _time_passes(short_passes, model.rewinds)
    per_prompt_token = _read_up_to(far, long_context)
    passes = [*(short_passes if on_cpu else ()), (far, 0), (far, _PROBE)]
    *times, alone, drafted = times + _time_passes(passes, model.rewinds)
    costs = _by_tokens(sizes, times, per_prompt_token)
    alone, drafted = (
        max(0, seconds - costs.of_pass(size + 1)) / (long_context - _SHORT_CONTEXT)
        for seconds, size in ((alone, 0), (drafted, _PROBE))
    )
    per_pair = max(0, drafted - alone) / _PROBE
    return costs.model_copy(update={"per_context_token": alone, "per_pair": per_pair})


def _by_tokens(sizes: list[int], times: list[float], per_prompt_token: float = 0) -> PassCosts:
    """A wide pass goes on at the last slope, but costs no less a token than a prompt does."""
    # No pass is cheaper than a smaller one, so a higher time was a slow moment.
    costs, tokens = list(np.minimum.accumulate(times[::-1])[::-1]), [size + 1 for size in sizes]
    last, most = costs[-1], tokens[-1]
    slope = (last - np.interp(most / 2, tokens, costs)) / (most / 2)
    least = min(per_prompt_token, last / most)
    wide = [max(last + slope * (count - most), least * count) for count in _WIDE]
    return PassCosts(tokens=tokens + _WIDE, costs=costs + wide)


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
