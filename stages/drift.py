"""`hvd-train --evaluate`: the stages that score an existing bundle on new data."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from hvd.base.errors import HVDError
from hvd.bundle.manifest import Bundle
from hvd.bundle.predictor import Predictor
from hvd_train.common.config import Config
from hvd_train.common.files import atomic_folder
from hvd_train.common.target import target_config, target_tokenizer
from hvd_train.evaluate.write import evaluate_bundle
from hvd_train.replay.states import write_replay

from . import evaluate, prompts, report, traces
from .stage import Stage


def bundle_sections(bundle: Bundle) -> dict[str, Any]:
    """The config that a bundle implies."""
    manifest = bundle.manifest
    return {
        **manifest.training,
        "target": manifest.target.model_dump(exclude={"vocab_size"}),
        "prompts": {"template_options": manifest.template_options},
    }


def drift_stages(bundle: Bundle, config: Config, output: Path) -> list[Stage]:
    """Every new prompt is a test prompt."""
    if (output / "train").exists() or (output / "export").exists():
        raise HVDError(f"{output} holds a training run; give --evaluate another --output.")
    vocabulary = target_config(config.target).vocab_size
    Predictor(bundle).check_tokens(vocabulary, target_tokenizer(config.target))

    def run_replay(config: Config, output: Path) -> None:
        with atomic_folder(output / "replay") as folder:
            write_replay(config, output, folder, bundle)

    return [
        replace(
            prompts.STAGE,
            settings=lambda config: [prompts.settings(config), "test"],
            run=partial(prompts.run, only_split="test"),
        ),
        traces.STAGE,
        Stage("replay", ("prompts", "traces"), lambda config: bundle.manifest, run_replay),
        Stage(
            "evaluate",
            ("prompts", "traces", "replay"),
            lambda config: [evaluate.settings(config), bundle.manifest, config.export.costs],
            partial(evaluate_bundle, bundle=bundle.folder),
        ),
        replace(
            report.STAGE,
            reads=("prompts", "replay", "evaluate"),
            settings=lambda config: [report.settings(config), bundle.folder.absolute()],
            run=partial(report.run, bundle=bundle.folder),
        ),
    ]
