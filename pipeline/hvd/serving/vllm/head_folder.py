"""Hands vLLM an EAGLE3 head with every setting spelled out, so that it drafts as our decoder's."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from hvd.base.errors import HVDError, first_line
from hvd.base.files import atomic_file, cache_folder, digest
from hvd.base.settings import DraftSettings
from hvd.bundle.predictor import Predictor
from hvd.drafters.eagle3.config import read_head_config, read_head_tensors
from hvd.drafters.eagle3.head import checked_weights
from hvd.drafters.weights import weight_file
from hvd.targets.loading import context_limit

_LONGEST_CONTEXT = 2**20  # for a target that states none


def served_head(predictor: Predictor, given: str | None, target: Any) -> str | None:
    """A folder for `given`, or else for the bundle's head. A draft model has no place in vLLM."""
    settings = predictor.bundle.drafter()
    if given and not _is_same(given, settings.model):
        settings = DraftSettings(model=given)  # the bundle's settings are for its own head
    name = settings.model
    config = read_head_config(name, settings) if name else None
    if given and not config:
        raise HVDError(f"{given} is not an EAGLE3 head; give one, or serve without a head.")
    if not (name and config):
        return None
    target = target.get_text_config()
    layers = config.check_target(name, target)
    checked_weights(name, config, read_head_tensors(name))
    fields = config.model_copy(update={"target_layers": layers}).spelled_out()
    # vLLM 0.33 would stop the head for all requests while one is longer than this.
    fields["max_position_embeddings"] = min(context_limit(target), _LONGEST_CONTEXT)
    return str(_write_folder(fields, weight_file(name)))


def _is_same(name: str, other: str | None) -> bool:
    return other is not None and Path(name).resolve() == Path(other).resolve()


def _write_folder(fields: dict[str, Any], weights: Path) -> Path:
    """It is named by its contents, so a printed command stays valid and nothing piles up."""
    folder = cache_folder().absolute() / "heads" / digest([fields, weights.resolve()])[:16]
    try:
        with atomic_file(folder / "config.json", shared=True) as partial:
            partial.write_text(json.dumps(fields, indent=2))
        with suppress(FileExistsError):
            (folder / weights.name).symlink_to(weights.resolve())
    except OSError as error:
        raise HVDError(
            f"Cannot write the head's config to {folder} ({first_line(error)}); "
            "set XDG_CACHE_HOME to a writable folder."
        ) from error
    return folder
