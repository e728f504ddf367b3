import pytest
import torch

from hvd import Decoder
from hvd.targets.compact import CompactLinear, native_tile
from hvd.targets.linear import side_by_side
from hvd.targets.tiles import AVX2, AVX512
from tiny import stock_greedy, tiny_model

pytestmark = pytest.mark.skipif(not native_tile(), reason="needs AVX2 and torch's OpenMP")


def rounded(*shape):
    return torch.randn(shape).bfloat16().float()


@pytest.fixture(params=[1, 3])
def threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(before)


@pytest.mark.parametrize("tile", [AVX2, AVX512])  # LLVM splits vectors that are too wide
@pytest.mark.parametrize(("width", "depth"), [(1, 1), (32, 64), (45, 7), (300, 129)])
def test_it_multiplies_any_number_of_rows_to_the_same_bits(tile, width, depth, threads):
    torch.manual_seed(0)
    weight, bias, inputs = rounded(width, depth), torch.randn(width), torch.randn(140, depth)
    layer = CompactLinear(weight, bias, tile)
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
    assert isinstance(side_by_side([first, second]), CompactLinear)
    second[-1, -1] = 1 + 2**-9
    assert not isinstance(side_by_side([first, second]), CompactLinear)


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3"])
def test_a_bfloat16_checkpoint_in_float32_equals_generate(family):
    model, prompt = tiny_model(family, head_dim=8), [5, 9, 21, 5, 9]
    for weight in model.parameters():
        weight.data = weight.data.bfloat16().float()
    decoder = Decoder(model)
    assert isinstance(decoder._engine.model.target.model._head, CompactLinear)
    assert decoder.generate(prompt, 60).token_ids == stock_greedy(model, prompt, 60)
