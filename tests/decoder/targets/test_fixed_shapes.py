"""The GPU path. Unmarked tests run its code on the CPU, with a stand-in for graph capture."""

import pytest
import torch

from heads import PROMPT, VECTORS, target
from hvd import Decoder
from hvd.targets.interface import Scores
from hvd.targets.lean import fixed
from hvd.targets.lean.fixed import FixedSession, FixedTarget
from hvd.targets.lean.model import LeanModel
from hvd.targets.model import Model
from hvd_train.evaluate.exactness import Exactness
from hvd_train.traces.generation import generate_batch
from passes import assert_verifies_like_a_plain_pass
from tiny import stock_greedy, tiny_model

HEAD = VECTORS / "llama" / "head"
METHODS = ["greedy", "drafter", "suffix", "frequency_hybrid"]


@pytest.fixture(autouse=True)
def short_spans(monkeypatch):
    monkeypatch.setattr(fixed, "SHORTEST_SPAN", 16)


def static_outputs(run):
    """Like a graph, it overwrites the same tensors on every replay."""
    outputs = run()

    def replay():
        for static, new in zip(outputs, run(), strict=True):
            if static is not None:
                static.copy_(new)
        return outputs

    return replay


def on_fixed_shapes(stock, capture=static_outputs, **options):
    decoder = Decoder(stock, **options)
    decoder._runtime.model.target = FixedTarget(LeanModel(stock), capture)
    return decoder


def test_padded_passes_score_trees_and_roll_back():
    model = tiny_model("qwen3")
    assert_verifies_like_a_plain_pass(FixedTarget(LeanModel(model), static_outputs), model)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("drafter", [None, HEAD])
def test_fixed_shapes_change_neither_tokens_nor_cycles(method, drafter):
    stock, captured = target(), []

    def counting(run):
        captured.append(run)
        return static_outputs(run)

    eager = Decoder(stock, method=method, drafter=drafter)
    padded = on_fixed_shapes(stock, counting, method=method, drafter=drafter)
    for prompt in (PROMPT * 5, PROMPT, PROMPT):
        expected, result = eager.generate(prompt, 40), padded.generate(prompt, 40)
        assert result.token_ids == stock_greedy(stock, prompt, 40)
        assert result.stats.cycles == expected.stats.cycles
    assert 0 < len(captured) <= 20
    assert padded._runtime.model.target.capture is counting


def test_a_request_captures_nothing_after_capture_all():
    stock, captured = tiny_model(), []
    decoder = on_fixed_shapes(stock, lambda run: captured.append(run) or run)
    decoder._runtime.model.target.capture_all(len(PROMPT) + 150, ())
    before = len(captured)
    assert decoder.generate(PROMPT, 150).token_ids == stock_greedy(stock, PROMPT, 150)
    assert len(captured) == before


def stale(run):
    outputs = Scores(run().logits, None)
    return lambda: outputs


def unavailable(run):
    raise RuntimeError("capture is not supported")


@pytest.mark.parametrize("capture", [stale, unavailable])
def test_a_bad_graph_falls_back_to_eager(capture):
    stock = tiny_model()
    with pytest.warns(UserWarning, match="running eagerly"):
        result = on_fixed_shapes(stock, capture).generate(PROMPT, 30)
    assert result.token_ids == stock_greedy(stock, PROMPT, 30)


def test_two_sessions_never_share_the_static_buffer():
    fixed_target = FixedTarget(LeanModel(tiny_model()), static_outputs)
    first, second = fixed_target.open(1, 8), fixed_target.open(1, 8)
    assert isinstance(first, FixedSession)
    assert not isinstance(second, FixedSession)
    del first
    assert isinstance(fixed_target.open(1, 8), FixedSession)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("drafter", [None, HEAD])
def test_every_dtype_stays_within_its_margin(device, dtype, drafter):
    stock = target().to(device, dtype)
    build = Decoder if device == "cuda" else on_fixed_shapes
    decoders = {method: build(stock, method=method, drafter=drafter) for method in METHODS}
    outputs = {name: each.generate(PROMPT, 60).token_ids for name, each in decoders.items()}
    model = decoders["drafter"]._runtime.model
    assert model.target.capture is not None
    exactness = Exactness(stock, model, None)
    assert exactness.check("the prompt", PROMPT, outputs) <= exactness.margin


@pytest.mark.gpu
def test_graphs_score_trees_and_roll_back():
    stock = tiny_model("qwen3", head_dim=64).cuda()
    graphs = Model(stock).target
    assert_verifies_like_a_plain_pass(graphs, stock, atol=1e-3)
    assert graphs.memory.shape[3] > fixed.SHORTEST_SPAN  # so it has dropped graphs, and made more
    assert graphs.capture is not None


@pytest.mark.gpu
def test_a_batch_of_traces_on_the_gpu():
    stock, prompts = tiny_model().cuda(), [[1, 2], PROMPT]
    outputs = [result.output_ids for result in generate_batch(Model(stock), prompts, 20, 2)]
    assert outputs == [stock_greedy(stock, prompt, 20) for prompt in prompts]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("method", "drafter", "waits"),
    [("greedy", None, 1), ("suffix", None, 1), ("drafter", None, 2), ("drafter", HEAD, 2)],
)
def test_host_waits_per_cycle(method, drafter, waits):
    decoder = Decoder(target().cuda(), method=method, drafter=drafter)
    for _ in range(3):  # until every shape is captured
        decoder.generate(PROMPT, 40)
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with pytest.warns(UserWarning, match="synchroniz") as caught:
            cycles = decoder.generate(PROMPT, 40).stats.cycles
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert len(caught) <= waits * cycles + 1
