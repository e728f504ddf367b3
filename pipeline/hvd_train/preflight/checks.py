"""Checks everything that a run will need before it starts, and names all failures together."""

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from hvd.base.errors import HVDError
from hvd.drafters.eagle3.config import read_head_config
from hvd.drafters.eagle3.head import weight_shapes
from hvd.drafters.eagle3.weights import weight_file
from hvd.drafters.kinds import check_same_tokens
from hvd.targets.loading import load_config, pick_device
from hvd_train.common.config import Config
from hvd_train.common.target import target_config, target_tokenizer
from hvd_train.preflight.footprint import GB, Footprint, free_bytes
from hvd_train.workloads.reading import check_reachable

_PARALLEL_CHECKS = 8  # they mostly wait for the hub


def preflight(config: Config, needs_hub_data: bool, needs_weights: bool) -> None:
    """Once the prompts are written, a run no longer depends on the hub's datasets."""
    problems = _model_problems(config, needs_weights and config.traces.source == "model")
    checks = {
        name: partial(check_reachable, workload, config.prompts.root)
        for name, workload in config.prompts.workloads.items()
        if needs_hub_data or workload.path
    }
    with ThreadPoolExecutor(_PARALLEL_CHECKS) as pool:
        for name, found in zip(checks, pool.map(_problems, checks.values()), strict=True):
            problems += [f"Workload {name}: {problem}" for problem in found]
    if len(problems) > 1:
        listed = " ".join(f"({number}) {problem}" for number, problem in enumerate(problems, 1))
        raise HVDError(f"{len(problems)} problems: {listed}")
    if problems:
        raise HVDError(problems[0])


def _problems(check: Callable[[], object]) -> list[str]:
    try:
        check()
    except HVDError as error:
        return [str(error)]
    return []


def _model_problems(config: Config, needs_weights: bool) -> list[str]:
    target = config.target
    problems = _problems(partial(load_config, target.model, target.revision))
    has_target = not problems
    if has_target:
        problems += _problems(partial(target_tokenizer, target))
    problems += _problems(partial(pick_device, target.device))
    if needs_weights:
        if not problems:
            problems += _problems(partial(_check_fit, config))
        if has_target:
            problems += _problems(partial(_check_local_weights, target.model))
    if config.drafter.model and config.traces.source == "model":
        problems += _problems(partial(_check_drafter, config, has_target))
    if (sv := config.export.sv) and has_target and not problems:
        for name in (sv.drafter, sv.companion):
            problems += _problems(partial(_check_small_model, config, name))
    return problems


def _check_small_model(config: Config, name: str) -> None:
    _check_local_weights(name)
    vocabularies = (load_config(name), target_config(config.target))
    sizes = [each.get_text_config().vocab_size for each in vocabularies]
    check_same_tokens(name, sizes, target_tokenizer(config.target))


def _check_local_weights(name: str) -> None:
    folder = Path(name)
    if folder.is_dir() and not any(f.suffix in (".safetensors", ".bin") for f in folder.iterdir()):
        raise HVDError(f"The model {name} has no weights; add them, or set traces.source=logged.")


def _check_drafter(config: Config, has_target: bool) -> None:
    name, target = str(config.drafter.model), config.target
    head = read_head_config(name, config.drafter)
    if head is None:
        _check_local_weights(name)
        return
    if has_target:
        head.check_target(name, load_config(target.model, target.revision).get_text_config())
    if Path(name).is_dir():
        weight_file(name)


def drafter_bytes(config: Config, target: Footprint) -> int:
    name = config.drafter.model
    if not name or _problems(partial(read_head_config, name, config.drafter)):
        return 0
    if head := read_head_config(name, config.drafter):
        return target.bytes_per_number * sum(map(math.prod, weight_shapes(head).values()))
    return Footprint.of(load_config(name), config.target.dtype).weight_bytes


def _check_fit(config: Config) -> None:
    target, device = config.target, pick_device(config.target.device)
    size = Footprint.of(load_config(target.model, target.revision), target.dtype)
    tokens = config.traces.max_new_tokens + (config.prompts.max_tokens or 0)
    needed = size.bytes_needed(device, tokens) + drafter_bytes(config, size)
    if needed > (free := free_bytes(device)):
        raise HVDError(
            f"{target.model} does not fit: in {target.dtype} with {tokens} tokens it needs about "
            f"{needed / GB:.1f} GB, and {device} has {free / GB:.1f} GB free; use a larger "
            "device, a smaller target.dtype, or fewer tokens."
        )
