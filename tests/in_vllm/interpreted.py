"""A plug-in that lets vLLM 0.35 and later run their Triton kernels through the interpreter.

Those versions need Triton on a CPU too, and its CPU backend is not on PyPI. `cpu_kernels.py`
installs this file.
"""

import os


def register():
    if os.environ.get("TRITON_INTERPRET") != "1":
        return
    from vllm.v1.sample.ops import topk_topp_sampler
    from vllm.v1.worker.gpu.sample import gumbel, logprob
    from vllm.v1.worker.gpu.spec_decode import rejection_sampler_utils

    topk_topp_sampler.HAS_TRITON = False  # the interpreter cannot run that kernel
    # It pays for each program and not for each number, so one block takes a whole vocabulary.
    launchers = gumbel.gumbel_sample, logprob.compute_token_logprobs, logprob.compute_topk_scores
    for launcher in (*launchers, rejection_sampler_utils.rejection_sample):
        code = launcher.__code__
        sizes = tuple(2**16 if value in (1024, 8192) else value for value in code.co_consts)
        launcher.__code__ = code.replace(co_consts=sizes)
