"""prompts/ -> traces/"""

from hvd_train.common.config import Config
from hvd_train.traces.store import TRACE_SHARD
from hvd_train.traces.write import trace_settings, write_traces

from .stage import Stage


def settings(config: Config) -> object:
    return [trace_settings(config), config.prompts.strict, config.traces.sample_tokens]


STAGE = Stage(__name__, ("prompts",), settings, write_traces, in_place=TRACE_SHARD)
