"""prompts/, traces/, replay/, export/ -> evaluate/"""

from hvd_train.common.config import Config
from hvd_train.evaluate.write import evaluate_bundle

from .stage import Stage


def settings(config: Config) -> object:
    return [config.target, config.evaluate, config.train.threshold]


STAGE = Stage(
    __name__, ("prompts", "traces", "replay", "export"), settings, evaluate_bundle, resumes=True
)
