"""prompts/ -> traces/"""

from hvd_train.traces.write import trace_settings, write_traces

from .stage import Stage

STAGE = Stage("traces", ("prompts",), trace_settings, write_traces)
