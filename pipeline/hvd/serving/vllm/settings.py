"""How the settings reach the worker, and which vLLM both ends accept."""

from collections.abc import Mapping
from importlib.metadata import PackageNotFoundError, version
from typing import Any

from pydantic import ValidationError

from hvd.base.errors import HVDError
from hvd.base.settings import first_problem
from hvd.serving.settings import ServingSettings

TESTED_VLLM = "0.33.0"
CONFIG_KEY = "hvd"  # in vLLM's --additional-config


def read_settings(additional_config: Mapping[str, Any]) -> ServingSettings:
    try:
        return ServingSettings.model_validate(additional_config.get(CONFIG_KEY, {}))
    except ValidationError as error:
        raise HVDError(
            f"Cannot use the settings for serving ({first_problem(error)}); "
            "`hvd serve --print` shows a whole command."
        ) from error


def check_vllm() -> None:
    """The hooks are private to vLLM, and may change with any release."""
    cure = f"run `pip install vllm=={TESTED_VLLM}`"
    try:
        found = version("vllm")
    except PackageNotFoundError:
        raise HVDError(f"vLLM is not installed; {cure}.") from None
    if found.partition("+")[0] != TESTED_VLLM:
        raise HVDError(f"HVD has not been tested with vLLM {found}; {cure}.")
