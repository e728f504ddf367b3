"""Checks everything that a run will need before it starts, and names all failures together."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

from hvd.base.errors import HVDError
from hvd.base.settings import DraftSettings
from hvd.drafters.kinds import find_drafter
from hvd.targets.loading import check_local_weights, load_config, pick_device
from hvd_train.common.config import Config, TargetConfig
from hvd_train.common.footprint import GB, Footprint, free_bytes
from hvd_train.common.target import target_config, target_tokenizer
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
    target, drafters = config.target, list[DraftSettings]()
    problems = _problems(partial(target_config, target))
    problems = problems or _problems(partial(target_tokenizer, target))
    has_target = not problems
    problems += _problems(partial(pick_device, target.device))
    if needs_weights and not problems:
        problems += _problems(partial(_check_fit, config))
        problems += _problems(partial(check_local_weights, target.model))
    if config.traces.source == "model":
        drafters.append(config.drafter)
    if sv := config.export.sv:
        drafters += [DraftSettings(model=name) for name in (sv.drafter, sv.companion)]
    for settings in drafters:
        problems += _problems(partial(_check_drafter, settings, target if has_target else None))
    return problems


def _check_drafter(settings: DraftSettings, target: TargetConfig | None) -> None:
    kind = find_drafter(settings)
    if target:
        kind.check(target_config(target), target_tokenizer(target))


def drafter_bytes(config: Config, target: Footprint) -> int:
    with suppress(HVDError):  # `_check_drafter` names the cause
        return target.bytes_per_number * find_drafter(config.drafter).count_parameters()
    return 0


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
