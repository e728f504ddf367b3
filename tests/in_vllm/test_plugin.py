"""The plug-in inside a real engine in this process, where its workings can be seen."""

import shutil
import statistics

import pytest
import torch
from transformers import AutoModelForCausalLM

from hvd import Decoder, HVDError, Predictor
from hvd.requests.request import Request
from hvd.serving.head_schedule import HeadSchedule
from hvd.serving.vllm.settings import needs_own_worker
from runs import edit_manifest
from tiny import stock_greedy

pytestmark = pytest.mark.skipif(needs_own_worker(), reason="vLLM 0.33 has no plug-in interface")
TEXTS = [
    "def area(w, h):\n    return w * h\n\ndef area(w, h):\n    return",
    "one two three four five one two three four five one two",
    "The tides rise because",
    "SELECT name FROM users WHERE age > 3; SELECT name FROM",
]


@pytest.fixture(scope="module")
def changed(bundle, tmp_path_factory):
    """Its head has other settings than its config.json says."""
    folder = shutil.copytree(bundle, tmp_path_factory.mktemp("changed") / "export")
    drafter = {"model": "./drafter", "rope_theta": 50.0, "target_layers": [3, 14, 26]}
    edit_manifest(folder, method="hvd_tree", drafter={**drafter, "top_k": 1, "depth": 2})
    return folder


@pytest.fixture(scope="module")
def llm(changed):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
        from vllm import LLM
        from vllm.platforms.cpu import CpuPlatform

        def as_on_a_gpu(config, check=CpuPlatform.check_and_update_config):
            check(config)
            config.scheduler_config.async_scheduling = True  # which the servers' tests lack

        patch.setattr(CpuPlatform, "check_and_update_config", staticmethod(as_on_a_gpu))
        drafts = {"method": "hvd_eagle3", "speculator_options": {"bundle": str(changed)}}
        engine = LLM(
            Predictor.load(changed).bundle.manifest.target.model,
            dtype="float32",
            speculative_config=drafts,
            distributed_executor_backend="uni",
            enforce_eager=True,
            max_model_len=256,
            max_num_seqs=4,
            max_num_batched_tokens=128,
            kv_cache_memory_bytes=10**8,
        )
        engine.worker = (
            engine.llm_engine.engine_core.engine_core.model_executor.driver_worker.worker
        )
        yield engine


def generate(llm, texts, tokens):
    from vllm import SamplingParams

    results = llm.generate(texts, SamplingParams(temperature=0, max_tokens=tokens), use_tqdm=False)
    return [(it.prompt_token_ids, list(it.outputs[0].token_ids)) for it in results]


def test_vllms_dummy_runs_and_warm_up_teach_nothing(llm):
    from vllm.v1.worker.gpu.warmup import warmup_kernels

    runner = llm.worker.model_runner
    proposer = runner.speculator.reader.proposer
    outputs = len(proposer._tenant.cache.outputs)
    runner.profile_run()
    warmup_kernels(runner, llm.worker.execute_model, llm.worker.sample_tokens)
    assert len(proposer._tenant.cache.outputs) == outputs
    assert not proposer._open
    assert not proposer._throttle.has_failed


@torch.inference_mode()
def test_vllms_head_drafts_what_the_decoders_drafts(llm, changed, monkeypatch):
    head, drafted = HeadSchedule("lockstep"), []
    monkeypatch.setattr(head, "end", lambda: drafted.append(head._drafts))
    monkeypatch.setattr(llm.worker.model_runner.speculator.reader.proposer, "_head", head)
    [(prompt, output)] = generate(llm, TEXTS[:1], 2)

    decoder = Decoder.from_pretrained(changed, method="drafter", device="cpu")
    engine = decoder._engine_for([Request(prompt, decoder._runtime.model.rules_for(prompt, 9))])
    engine.step()
    ours = engine._propose([0])[0][0]
    assert ours.tokens == [output[0], *drafted[0].tokens[0]]
    assert ours.steps[1:].tolist() == pytest.approx(drafted[0].probabilities[0], rel=1e-3)


@pytest.fixture
def rows_of_exact_run(llm, monkeypatch):
    """Generates, compares with transformers, and gives what the proposer saw of later steps."""
    reader, steps = llm.worker.model_runner.speculator.reader, []
    read = reader._step
    monkeypatch.setattr(reader, "_step", lambda *given: steps.append(read(*given)) or steps[-1])

    def run(texts):
        results = generate(llm, texts, 24)
        stock = AutoModelForCausalLM.from_pretrained(llm.model_config.model, dtype=torch.float32)
        assert [ids for _, ids in results] == [stock_greedy(stock, it, 24) for it, _ in results]
        assert not reader.proposer._throttle.has_failed
        return [row for step in steps[3:] for row in step.rows]

    return run


def test_an_asynchronous_scheduler_verifies_padded_drafts(llm, rows_of_exact_run):
    assert llm.llm_engine.engine_core.engine_core.async_scheduling
    rows = rows_of_exact_run([text.upper() for text in TEXTS])
    assert {len(row.draft) for row in rows} == {8}
    assert sum(row.gained for row in rows) > 1.3 * len(rows)


def test_adaptive_verification_cuts_drafts_by_our_chances(llm, rows_of_exact_run, monkeypatch):
    """vLLM turns it on only with CUDA graphs, so its manager is put in place by hand."""
    from vllm.v1.worker.gpu.spec_decode.adaptive_verification import AdaptiveVerificationManager

    runner = llm.worker.model_runner
    manager = AdaptiveVerificationManager(
        runner.req_states, runner.input_buffers.query_start_loc, 1, 512
    )
    manager.set_cost_curves([(1, 0.1), (4, 0.1)], [(size, 1 + size / 16) for size in range(1, 129)])
    monkeypatch.setattr(runner, "adaptive_verification", manager)
    rows = rows_of_exact_run(TEXTS)
    longer, shorter = (
        [it.gained for it in rows if (len(it.draft) > 3) == kind] for kind in (True, False)
    )
    assert min(len(longer), len(shorter)) > 3
    assert statistics.mean(longer) > 2 * statistics.mean(shorter)


def test_a_changed_interface_is_named(llm, monkeypatch):
    from vllm.v1.worker.gpu.spec_decode.speculator import BaseSpeculator

    from hvd.serving.vllm.interface import check_interface

    states = llm.worker.model_runner.req_states
    monkeypatch.setattr(BaseSpeculator, "add_request", lambda self, req_index: None)
    with pytest.raises(HVDError, match="lacks new_req_data in add_request"):
        check_interface(states, True)
    monkeypatch.delattr(states, "total_len")
    with pytest.raises(HVDError, match=r"lacks RequestState\.total_len"):
        check_interface(states, True)
