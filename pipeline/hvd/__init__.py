"""Hybrid Verified Decoding. These names are the public interface; submodules are internal."""

from hvd.decoder import Decoder
from hvd.errors import HVDError
from hvd.predictor import Predictor
from hvd.results import Result

__all__ = ["Decoder", "HVDError", "Predictor", "Result"]
