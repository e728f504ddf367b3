"""prompts/ -> traces/"""

from hvd_train.traces.write import trace_settings, write_traces

from .stage import Stage

STAGE = Stage(__name__, ("prompts",), trace_settings, write_traces, resumes=True)
