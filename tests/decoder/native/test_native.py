import pytest
import torch

from hvd.base.tree import Tree
from hvd.native.compact import CompactLinear
from hvd.native.logits import top_tokens
from hvd.native.processor import AVX2, AVX512
from hvd.native.threads import native_lanes
from hvd.targets import slots
from hvd.targets.interface import Block
from hvd.targets.lean import linear
from hvd.targets.lean.linear import side_by_side
from hvd.targets.lean.session import LeanTarget
from hvd.targets.native import NativeTarget
from hvd.targets.select import make_target
from passes import LLAMA3_ROPE, assert_verifies_like_a_plain_pass
from tiny import native_model

pytestmark = pytest.mark.skipif(not native_lanes(), reason="needs AVX2 and torch's OpenMP")


def rounded(*shape):
    return torch.randn(shape).bfloat16().float()


@pytest.fixture(params=[1, 3])
def threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(before)


@pytest.mark.parametrize("lanes", [AVX2, AVX512])  # LLVM splits vectors that are too wide
@pytest.mark.parametrize(("width", "depth"), [(1, 1), (32, 64), (45, 7), (300, 129)])
def test_it_multiplies_any_number_of_rows_to_the_same_bits(lanes, width, depth, threads):
    torch.manual_seed(0)
    weight, bias, inputs = rounded(width, depth), torch.randn(width), torch.randn(140, depth)
    layer = CompactLinear(weight, bias, lanes)
    whole = layer(inputs)
    exact = inputs.double() @ weight.double().T + bias
    torch.testing.assert_close(whole, exact.float(), atol=1e-4, rtol=0)
    for rows in [*range(20), 48, 49, 65]:
        assert torch.equal(layer(inputs[:rows]), whole[:rows])
    assert torch.equal(layer(inputs[::2]), whole[::2])


def test_bfloat16_rows_give_bfloat16_rows():
    weight, inputs = rounded(40, 24), rounded(5, 24)
    outputs = CompactLinear(weight.bfloat16(), None, AVX2)(inputs.bfloat16())
    torch.testing.assert_close(outputs, (inputs @ weight.T).bfloat16())


def test_rows_of_another_length_never_reach_the_kernel():
    with pytest.raises(ValueError, match="rows of 8"):
        CompactLinear(rounded(16, 8), None, AVX2)(torch.zeros(2, 7))


def test_weights_are_never_rounded():
    first, second = rounded(16, 8), rounded(16, 8)
    short = side_by_side([first, second])
    second[-1, -1] = 1 + 2**-9
    whole = side_by_side([first, second])
    assert whole.panels.nbytes == 2 * short.panels.nbytes
    assert torch.equal(whole(torch.eye(8)), torch.cat([first, second]).T)


@pytest.mark.parametrize(
    ("family", "changes", "lanes"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True, "rope_parameters": LLAMA3_ROPE}, AVX2),
        ("qwen2", {"num_attention_heads": 6, "head_dim": 64}, AVX2),
        ("qwen3", {"num_key_value_heads": 4}, AVX2),
        ("qwen3", {"num_attention_heads": 6}, AVX512),
    ],
)
def test_the_native_pass_scores_trees_and_rolls_back(family, changes, lanes, threads, monkeypatch):
    monkeypatch.setattr(linear, "native_lanes", lambda: lanes)
    monkeypatch.setattr(slots, "PROMPT_CHUNK", 17)
    model = native_model(family, **changes)
    target = make_target(model)
    assert isinstance(target, NativeTarget)
    assert_verifies_like_a_plain_pass(target, model, rows=3)


@torch.inference_mode()
def test_a_tokens_logits_are_the_same_bits_in_any_tree_and_batch():
    target, prompt = make_target(native_model()), list(range(70))
    tree = Tree([5, 6, 7, 8, 9], [-1, 0, 0, 1, 2])
    together = target.open(2, 8).verify({0: Block([3], tree), 1: Block(prompt, tree)})[1].logits
    session = target.open(1, 8)
    for token in [*prompt, 5, 7, 9]:
        alone = session.verify({0: Block.of([token])})[0].logits
        session.keep(0, [0])
    assert torch.equal(alone[0], together[4])


def test_layers_may_differ_in_width():
    model = native_model()
    model.model.layers[1].mlp = native_model(intermediate_size=4096).model.layers[1].mlp
    target = make_target(model)
    assert isinstance(target, NativeTarget)
    assert_verifies_like_a_plain_pass(target, model, atol=1e-4)


def test_sizes_that_the_kernels_cannot_take_go_to_torch():
    assert type(make_target(native_model(head_dim=8))) is LeanTarget


@pytest.mark.parametrize("vocabulary", [3, 16, 260, 4099])
def test_top_tokens_are_torchs(vocabulary):
    torch.manual_seed(0)
    logits = 30 * torch.randn(4, vocabulary)
    logits[0] /= 30
    logits[1, 0] = -torch.inf
    ids, probabilities = top_tokens(logits)
    expected = logits.topk(min(8, vocabulary)).indices
    assert ids[[0, 2, 3]].tolist() == expected[[0, 2, 3]].tolist()
    wanted = logits.softmax(1).gather(1, expected)
    torch.testing.assert_close(torch.from_numpy(probabilities), wanted, atol=1e-6, rtol=1e-5)
