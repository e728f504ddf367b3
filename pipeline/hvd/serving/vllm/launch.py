"""Builds the `vllm serve` command for a bundle, and runs it."""

import json
import os
import shlex
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from hvd.base.errors import HVDError
from hvd.base.settings import SERVED_DRAFT_TOKENS
from hvd.bundle.predictor import Predictor
from hvd.drafters.eagle3.config import read_head_config
from hvd.engine.methods import make_policy
from hvd.serving.settings import ServingSettings
from hvd.serving.vllm.settings import CONFIG_KEY, check_vllm
from hvd.targets.loading import load_config, load_tokenizer

WORKER = "hvd.serving.vllm_worker.Worker"
NO_HEAD = "hvd.serving.vllm_worker.NoHead"

_ENVIRONMENT = {"VLLM_USE_V2_MODEL_RUNNER": "0"}
_UNLESS_SET = {
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    **({"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}),
}
# With it, the server's /metrics also shows the counters of the worker's process.
_METRICS_FOLDER = "PROMETHEUS_MULTIPROC_DIR"
_OURS = (
    "--speculative-config",
    "-sc",
    "--spec-method",
    "--spec-model",
    "--spec-tokens",
    "--worker-cls",
    "--async-scheduling",
)


@dataclass(frozen=True)
class Launch:
    arguments: list[str]  # of `vllm serve`
    environment: dict[str, str]

    def as_text(self) -> str:
        words = [f"{name}={shlex.quote(value)}" for name, value in self.environment.items()]
        words.append(f'{_METRICS_FOLDER}="$(mktemp -d)"')
        return " ".join([*words, shlex.join(["vllm", "serve", *self.arguments])])

    def run(self) -> NoReturn:
        """vLLM takes this process's place, and so gets its signals."""
        check_vllm()
        environment = {**os.environ, **self.environment}
        if _METRICS_FOLDER not in environment:
            environment[_METRICS_FOLDER] = tempfile.mkdtemp(prefix="hvd-metrics-")
        command = [sys.executable, "-P", "-m", "vllm.entrypoints.cli.main", "serve"]
        os.execve(sys.executable, [*command, *self.arguments], environment)


def plan_launch(
    settings: ServingSettings,
    options: Sequence[str] = (),
    model: str | None = None,
    head: str | None = None,
    uses_head: bool = True,
    draft_tokens: int = SERVED_DRAFT_TOKENS,
) -> Launch:
    """`options` are the user's own for vLLM, and win over our defaults."""
    predictor = Predictor.load(settings.bundle)
    make_policy(settings.method_for(predictor), predictor)
    settings = settings.model_copy(update={"bundle": str(predictor.bundle.folder.absolute())})
    target = predictor.bundle.manifest.target
    if model:
        predictor.check_tokens(target.vocab_size, load_tokenizer(model))
    if head and not uses_head:
        raise HVDError("--head and --no-head are both given; remove one.")
    head = _find_head(predictor, head, model) if uses_head else None

    drafts: dict[str, Any] = {"method": "custom_class", "model": NO_HEAD}
    if head:
        drafts = {"method": "eagle3", "model": head, "disable_padded_drafter_batch": True}
    if options and not options[0].startswith("-"):
        raise HVDError(f"{options[0]} is not an option; to replace the target, use --model.")
    options, additional = _without_additional_config(options)
    given = {_name(option) for option in options}
    if clashes := given.intersection(_OURS):
        raise HVDError(f"hvd serve decides {min(clashes)} itself; remove it, or edit --print's.")
    defaults = {"--host": "127.0.0.1", "--dtype": target.dtype}
    if given.isdisjoint(("-cc", "--enforce-eager")):
        # With whole-step graphs, vLLM pads every step to a multiple of the longest draft.
        defaults["--compilation-config"] = json.dumps({"cudagraph_mode": "PIECEWISE"})
    if target.revision and not model:
        defaults["--revision"] = target.revision
    ours = {
        **{name: value for name, value in defaults.items() if name not in given},
        "--worker-cls": WORKER,
        "--speculative-config": json.dumps({**drafts, "num_speculative_tokens": draft_tokens}),
        "--additional-config": json.dumps(
            {**additional, CONFIG_KEY: settings.model_dump(exclude_defaults=True)}
        ),
    }
    words = [word for pair in ours.items() for word in pair]
    return Launch(
        [model or target.model, *words, "--no-async-scheduling", *options],
        {**_ENVIRONMENT, **{name: os.environ.get(name, it) for name, it in _UNLESS_SET.items()}},
    )


def _find_head(predictor: Predictor, given: str | None, model: str | None) -> str | None:
    """A bundle's drafter may also be a small model, which has no place in the server."""
    settings, target = predictor.bundle.drafter(), predictor.bundle.manifest.target
    name = given or settings.model
    config = read_head_config(name, settings) if name else None
    if given and not config:
        raise HVDError(f"{given} is not an EAGLE3 head; give one, or use --no-head.")
    if not (name and config):
        return None
    config.check_target(
        name, load_config(model or target.model, None if model else target.revision)
    )
    return str(Path(name).absolute()) if Path(name).is_dir() else name


def _name(option: str) -> str:
    return option.partition("=")[0].partition(".")[0].replace("_", "-")


def _without_additional_config(options: Sequence[str]) -> tuple[list[str], dict[str, Any]]:
    others, additional, words = [], dict[str, Any](), iter(options)
    for word in words:
        if _name(word) != "--additional-config":
            others.append(word)
            continue
        name, _, value = word.partition("=")
        try:
            if "." in name:
                raise ValueError(name)
            additional |= {**json.loads(value or next(words, ""))}
        except (TypeError, ValueError):
            raise HVDError("Give --additional-config as one JSON object.") from None
    return others, additional
