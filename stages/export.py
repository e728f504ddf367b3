"""prompts/, traces/, drafter/, text_model/, replay/, train/ -> export/"""

from hvd_train.common.config import Config
from hvd_train.common.target import model_identity
from hvd_train.export.write import export_bundle, trace_source

from .stage import Stage


def settings(config: Config) -> object:
    drafter = config.drafter.model and model_identity(config.drafter.model)
    sv = config.export.sv
    small = sv and [model_identity(sv.drafter), model_identity(sv.companion)]
    source = trace_source(config)
    return [config.target, source, config.cache, config.drafter, drafter, config.export, small]


READS = ("prompts", "traces", "drafter", "text_model", "replay", "train")
STAGE = Stage(__name__, READS, settings, export_bundle)
