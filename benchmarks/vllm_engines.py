"""vLLM engines in processes of their own, which work only when told to."""

import os
import subprocess
import sys
import time
from collections import deque
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from types import SimpleNamespace


class Remote:
    """Calls the methods of an `Engine` in another process."""

    def __init__(self, arguments):
        # A fresh interpreter: on a CPU, vLLM fails to start in one that has imported numba.
        self._pipe, theirs = Pipe()
        command = [sys.executable, __file__, str(theirs.fileno()), *arguments]
        subprocess.Popen(command, pass_fds=[theirs.fileno()])
        theirs.close()

    def __getattr__(self, method):
        def call(*arguments):
            self._pipe.send((method, arguments))
            return self._pipe.recv()

        return call


def _obey(pipe, arguments):
    os.environ |= {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_LOGGING_LEVEL": "ERROR"}
    engine = Engine(arguments)
    with suppress(EOFError):
        while True:
            method, arguments = pipe.recv()
            pipe.send(getattr(engine, method)(*arguments))


class Engine:
    def __init__(self, arguments):
        from vllm import EngineArgs, LLMEngine
        from vllm.utils.argparse_utils import FlexibleArgumentParser

        parser = EngineArgs.add_cli_args(FlexibleArgumentParser())
        options = EngineArgs.from_cli_args(parser.parse_args(arguments))
        options.disable_log_stats = True
        self._engine = LLMEngine.from_engine_args(options)
        core = self._engine.engine_core.engine_core
        self._scheduler, self._worker = core.scheduler, core.model_executor.driver_worker.worker

        from hvd.serving.vllm.worker import mend_sampling

        mend_sampling()  # the peers need it too

    def begin(self, prompts, sampling, concurrency, warm_outputs, setting):
        """Nothing of earlier requests is left, and every cache holds the same earlier outputs."""
        from vllm import SamplingParams

        self._configure(warm_outputs, **setting)
        self._waiting = deque(
            (str(number), {"prompt_token_ids": prompt}, SamplingParams(**sampling, seed=number))
            for number, prompt in enumerate(prompts)
        )
        self._concurrency, self._lengths, self._paused = concurrency, {}, time.perf_counter()
        # A step counts once for each request that it advances.
        self._progress = SimpleNamespace(seconds=0.0, tokens=0, steps=0, outputs={})

    def _configure(self, warm_outputs, tokens=None, **attributes):
        drafter = getattr(self._worker.model_runner, "drafter", None)
        if tokens:
            self._scheduler.num_spec_tokens = drafter.num_speculative_tokens = tokens
        for name, value in attributes.items():
            assert hasattr(drafter, name), name
            setattr(drafter, name, value)
        if hooks := getattr(self._worker, "hooks", None):
            from hvd.serving.vllm.worker import make_proposer

            hooks.proposer = make_proposer(self._worker.vllm_config)
        elif hasattr(drafter, "suffix_cache"):
            cache = drafter.suffix_cache = type(drafter.suffix_cache)(drafter.max_tree_depth)
            for number, output in enumerate(warm_outputs):
                cache.start_request(f"warm {number}", [])
                cache.add_active_response(f"warm {number}", output)
                cache.stop_request(f"warm {number}")

    def advance(self, tokens):
        """Works until it has made so many tokens in all, or has finished."""
        progress, started = self._progress, time.perf_counter()
        if hooks := getattr(self._worker, "hooks", None):
            hooks.proposer._ended += started - self._paused  # others' turns are not its steps
        while progress.tokens < tokens and (self._waiting or self._lengths):
            while self._waiting and len(self._lengths) < self._concurrency:
                name, prompt, sampling = self._waiting.popleft()
                self._engine.add_request(name, prompt, sampling)
                self._lengths[name] = 0
            for output in self._engine.step():
                name, ids = output.request_id, output.outputs[0].token_ids
                progress.tokens += len(ids) - self._lengths[name]
                progress.steps += 1
                self._lengths[name] = len(ids)
                if output.finished:
                    progress.outputs[name] = list(ids)
                    del self._lengths[name]
        self._paused = time.perf_counter()
        progress.seconds += self._paused - started
        return progress


if __name__ == "__main__":
    _obey(Connection(int(sys.argv[1])), sys.argv[2:])
