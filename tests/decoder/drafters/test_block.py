import json

import pytest
import safetensors.torch
import torch
from transformers import MuseGlimmerAssistantConfig, MuseGlimmerAssistantModel

from blocks import DFLASH, DSPARK, LAYER, MASK, save_block
from hvd import Decoder, HVDError
from hvd.base.settings import DraftSettings
from hvd.drafters.block.config import BlockConfig
from hvd.drafters.kinds import find_drafter
from hvd.requests.request import Request
from hvd.requests.rules import Rules
from hvd.targets.interface import Block
from hvd.targets.model import Model
from tiny import VOCABULARY, native_model, stock_greedy, tiny_model

TOKENS = list(range(3, 24))


@torch.inference_mode()
def proposals(stock, folder, texts, **settings):
    """The target reads each text in two passes, with a draft between that must leave no trace."""
    model = Model(stock)
    drafter = find_drafter(DraftSettings(model=str(folder), **settings)).load(model, None)
    drafting = drafter.open(len(texts), None, False)
    session = model.target.open(len(texts), 8, drafter.taps)
    for end in (5, None):
        requests = {row: Request(text[:end], Rules(99)) for row, text in enumerate(texts)}
        for row, request in requests.items():
            block = Block.of(request.tokens[session.lengths[row] : -1])
            drafting.observe(row, block, session.verify({row: block})[row], [0], None)
            session.keep(row, [0])
        trees = drafting.propose(requests)
    return trees


@torch.inference_mode()
def oracle_states(stock, folder, layers, block_size):
    sizes = {key: it for key, it in LAYER.items() if key not in ("model_type", "rope_theta")}
    config = MuseGlimmerAssistantConfig(
        **sizes,
        rope_parameters={"rope_type": "default", "rope_theta": LAYER["rope_theta"]},
        target_layer_ids=layers,
        mask_token_id=MASK,
    )
    names = {
        "fc.weight": "encoder.fc.weight",
        "hidden_norm.weight": "encoder.output_norm_enc.weight",
    }
    tensors = safetensors.torch.load_file(folder / "model.safetensors")
    oracle = MuseGlimmerAssistantModel(config).eval()
    oracle.load_state_dict(
        {
            names.get(key, key): it
            for key, it in tensors.items()
            if "head" not in key and key != "d2t"
        }
    )
    hidden = stock(torch.tensor([TOKENS[:-1]]), output_hidden_states=True).hidden_states
    return oracle(
        noise_embeds=stock.get_input_embeddings()(
            torch.tensor([[TOKENS[-1], *[MASK] * (block_size - 1)]])
        ),
        context_hidden_states=torch.cat([hidden[layer + 1] for layer in layers], -1),
    ).last_hidden_state[0]


@torch.inference_mode()
def test_dflash_offers_the_oracles_distribution_at_every_position(tmp_path):
    stock, folder = tiny_model(), save_block(tmp_path, DFLASH)
    expected = stock.lm_head(oracle_states(stock, folder, [0, 1], 6)[1:]).softmax(1).topk(3)
    offers = proposals(stock, folder, [TOKENS], depth=9, top_k=3)[0].offers
    levels = [offers[1:4][None], *offers[4:].reshape(-1, 3, 3)]
    assert len(levels) == 5
    for level, tokens, steps in zip(levels, expected.indices, expected.values, strict=True):
        for children in level:
            assert children["token"].tolist() == tokens.tolist()
            assert children["step"].tolist() == pytest.approx(steps.tolist(), rel=1e-3)


@pytest.mark.parametrize("is_confident", [True, False])
@pytest.mark.parametrize("has_own_vocabulary", [True, False])
@torch.inference_mode()
def test_dspark_drafts_the_chain_of_a_plain_reference(tmp_path, is_confident, has_own_vocabulary):
    stock, fields, own = tiny_model(), DSPARK | {"enable_confidence_head": is_confident}, {}
    ids, output = torch.arange(VOCABULARY), stock.lm_head.weight
    if has_own_vocabulary:
        ids, output, fields["draft_vocab_size"] = 2 * torch.arange(99), torch.randn(99, 32), 99
        own = {"lm_head.weight": output, "d2t": torch.arange(99)}
    folder = save_block(tmp_path, fields, **own)
    tensors = safetensors.torch.load_file(folder / "model.safetensors")
    tokens, steps = TOKENS[-1:], []
    for state in oracle_states(stock, folder, [0], 5):  # the root's own row predicts too
        previous = tensors["markov_head.markov_w1.weight"][tokens[-1]]
        logits = output @ state + tensors["markov_head.markov_w2.weight"] @ previous
        tokens.append(int(ids[logits.argmax()]))
        steps.append(logits.softmax(0).max().item())
        if is_confident:
            odds = tensors["confidence_head.proj.weight"] @ torch.cat([state, previous])
            steps[-1] = (odds + tensors["confidence_head.proj.bias"]).sigmoid().item()
    chain = proposals(stock, folder, [TOKENS], depth=9, top_k=1)[0]
    assert chain.tokens == tokens
    assert chain.steps[1:].tolist() == pytest.approx(steps, rel=1e-3)


@pytest.mark.parametrize("fields", [DFLASH, DSPARK])
def test_requests_that_draft_together_get_the_trees_that_they_get_alone(tmp_path, fields):
    stock, folder, texts = tiny_model(), save_block(tmp_path, fields), [TOKENS, TOKENS[9:]]
    for row, tree in proposals(stock, folder, texts).items():
        alone = proposals(stock, folder, [texts[row]])[0]
        assert (tree.tokens, tree.parents) == (alone.tokens, alone.parents)
        assert tree.chances == pytest.approx(alone.chances, rel=1e-3)


@pytest.mark.parametrize("fields", [DFLASH, DSPARK])
@pytest.mark.parametrize(
    "make", [native_model, lambda: tiny_model("qwen3"), lambda: tiny_model("mistral")]
)
def test_the_output_is_exact(tmp_path, fields, make, predictor, cheap_drafts):
    stock, folder, prompts = make(), save_block(tmp_path, fields), [TOKENS, TOKENS[:3], [7]]
    expected = [stock_greedy(stock, prompt, 24) for prompt in prompts]
    for method in ("drafter", "hvd", "hvd_tree"):
        decoder = Decoder(stock, drafter=folder, predictor=predictor, method=method)
        results = [*decoder.generate_batch(prompts, 24, batch_size=2), decoder.generate(TOKENS, 24)]
        assert [result.token_ids for result in results] == [*expected, expected[0]]
        assert all(result.stats.drafted for result in results)


def test_the_layout_of_speculators_and_our_own_give_the_same_drafter(tmp_path):
    stock, folder = tiny_model(), save_block(tmp_path, DFLASH)
    expected = proposals(stock, folder, [TOKENS])[0]
    nested = {
        "speculators_model_type": "dflash",
        "transformer_layer_config": LAYER,
        "aux_hidden_state_layer_ids": [1, 2],
        "block_size": 6,
        "mask_token_id": MASK,
    }
    for fields in (find_drafter(DraftSettings(model=str(folder))).config.spelled_out(), nested):
        (folder / "config.json").write_text(json.dumps(fields))
        tree = proposals(stock, folder, [TOKENS])[0]
        assert (tree.tokens, tree.chances) == (expected.tokens, expected.chances)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_target_layers": 36}, r"layers 36, not 2"),
        ({"vocab_size": 300}, "vocabulary 300, not 260"),
        ({"dflash_config": {"mask_token_id": 1, "target_layer_ids": [0, 7]}}, "the target has 2"),
        ({"dflash_config": {"target_layer_ids": [0, 1]}}, "mask_token_id"),
        ({"layer_types": ["sliding_attention"] * 2}, "a sliding window"),
        ({"architectures": ["DFlash2DraftModel"]}, "the architecture DFlash2DraftModel"),
        ({"num_hidden_layers": 1}, "has the tensor layers.1"),
        ({"markov_rank": 4}, "markov_w1.weight is missing"),
        ({"block_size": 1}, "block_size"),
    ],
)
def test_an_unusable_drafter_is_named(tmp_path, changes, message):
    folder = save_block(tmp_path, DFLASH)
    (folder / "config.json").write_text(json.dumps(DFLASH | changes))
    with pytest.raises(HVDError, match=message):
        Decoder(tiny_model(), drafter=folder)


@pytest.mark.parametrize("ids", [[0, 1], [0.0, 1.0], ["0", "1"]])
def test_layer_ids_name_outputs_however_they_are_spelled(ids):
    fields = DFLASH | {"dflash_config": DFLASH["dflash_config"] | {"target_layer_ids": ids}}
    assert BlockConfig.parse("block", fields, DraftSettings()).target_layers == [1, 2]
