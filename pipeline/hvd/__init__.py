"""Hybrid Verified Decoding. These names are the public interface; submodules are internal."""

from importlib import import_module
from typing import TYPE_CHECKING

from hvd.base.errors import HVDError

if TYPE_CHECKING:
    from hvd.api.decoder import Decoder
    from hvd.bundle.predictor import Predictor
    from hvd.requests.results import Result

__all__ = ["Decoder", "HVDError", "Predictor", "Result"]
_MODULES = {"Decoder": "api.decoder", "Predictor": "bundle.predictor", "Result": "requests.results"}


def __getattr__(name: str) -> object:
    """They load on first use, since torch takes seconds to import."""
    if name not in _MODULES:
        raise AttributeError(f"module 'hvd' has no attribute {name!r}")
    return getattr(import_module(f"hvd.{_MODULES[name]}"), name)
