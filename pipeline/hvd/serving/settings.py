"""What `hvd serve` tells the proposer, in any server."""

from typing import Literal

from hvd.base.settings import Settings
from hvd.bundle.predictor import Predictor
from hvd.engine.methods import served_method


class ServingSettings(Settings):
    bundle: str
    method: Literal["hvd", "hvd_tree"] | None = None  # None: the best that the bundle serves
    remember: bool = True

    def method_for(self, predictor: Predictor) -> str:
        return self.method or served_method(predictor)
