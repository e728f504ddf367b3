"""Hybrid Verified Decoding. These names are the public interface; submodules are internal."""

from hvd.api.decoder import Decoder
from hvd.base.errors import HVDError
from hvd.bundle.predictor import Predictor
from hvd.requests.results import Result

__all__ = ["Decoder", "HVDError", "Predictor", "Result"]
