"""prompts/, traces/, replay/, export/ -> evaluate/"""

from hvd.bundle.manifest import Bundle
from hvd_train.common.config import Config
from hvd_train.evaluate.timing import RECORD_NAME
from hvd_train.evaluate.write import evaluate_bundle

from .stage import Stage


def settings(config: Config) -> object:
    baseline = config.evaluate.baseline and Bundle(config.evaluate.baseline).manifest
    return [config.target, config.evaluate, baseline, config.train.threshold, config.export.costs]


STAGE = Stage(
    __name__,
    ("prompts", "traces", "replay", "export"),
    settings,
    evaluate_bundle,
    in_place=rf"metrics\.json|requests\.json|prompts/{RECORD_NAME}",
)
