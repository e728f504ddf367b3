"""What `hvd serve` tells the worker, and which vLLM both accept."""

from collections.abc import Mapping
from importlib.metadata import PackageNotFoundError, version
from typing import Any, Literal

from pydantic import ValidationError

from hvd.base.errors import HVDError
from hvd.base.settings import Settings, first_problem
from hvd.bundle.predictor import Predictor
from hvd.engine.methods import served_method

TESTED_VLLM = "0.33.0"
CONFIG_KEY = "hvd"  # in vLLM's --additional-config


class ServingSettings(Settings):
    bundle: str
    method: Literal["hvd", "hvd_tree"] | None = None  # None: the best that the bundle serves
    remember: bool = True

    def method_for(self, predictor: Predictor) -> str:
        return self.method or served_method(predictor)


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
