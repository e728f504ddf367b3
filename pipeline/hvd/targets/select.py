"""Chooses the fastest way to run a model that is known to give the logits of `generate`."""

import warnings
from contextlib import suppress
from typing import Any, NamedTuple, Self

import torch

from hvd.base.errors import HVDError, first_line, is_out_of_memory
from hvd.base.tree import Tree
from hvd.targets.interface import Block, Drafts, Target
from hvd.targets.lean.fixed import CudaGraphs, FixedTarget
from hvd.targets.lean.model import LeanModel, is_supported
from hvd.targets.lean.session import LeanTarget
from hvd.targets.limits import longest_probed_limit, trusted_drafts
from hvd.targets.loading import context_limit
from hvd.targets.masked import MaskedTarget, takes_masks
from hvd.targets.native import NativeTarget, runs_natively
from hvd.targets.stepwise import StepwiseTarget, plain_generate
from hvd.targets.stock import OwnPass, StockTarget, evaluating

# The error allowed, as a share of the logits' spread.
_TOLERANCE = {torch.float32: 1e-3, torch.float16: 0.03, torch.bfloat16: 0.15}
# How a model says that it takes no such mask, or that its cache cannot roll back.
_REFUSALS = (AssertionError, AttributeError, LookupError, RuntimeError, TypeError, ValueError)
_SHORTEST_PROMPT, _STEPS = 6, 4


@torch.inference_mode()
def make_target(model: Any, only_drafts: bool = False) -> Target:
    """A model that `only_drafts` may be wrong past its windows, since its tokens are verified."""
    name = type(model).__name__
    if is_supported(model):
        lean = _lean_target(LeanModel(model))
        if _Probe.in_one_pass(model).passes(lean):
            return lean
        warnings.warn(
            f"The fast path disagrees with this {name}; using the model's own forward pass.",
            stacklevel=2,
        )
    if model.config.is_encoder_decoder:
        raise _refusal(model, "it has an encoder")
    config = model.config.get_text_config()
    most, setting = (Drafts.TREES, "") if only_drafts else trusted_drafts(config)
    limit = longest_probed_limit(config) if most and not only_drafts else 0
    try:
        # The draft straddles a multiple of the limit, far enough out for many keys to be hidden.
        length = min(max(2 * limit - 2, _SHORTEST_PROMPT), context_limit(config) - 2 * _STEPS)
        probe = _Probe.by_generate(model, max(length, 2))
    except _REFUSALS as error:
        if is_out_of_memory(error):
            raise
        raise _refusal(model, f"its generate fails on text ({first_line(error)})") from error
    with suppress(*_REFUSALS):
        masks = most == Drafts.TREES and takes_masks(OwnPass(model))
        if masks and probe.passes(target := MaskedTarget(model)):
            return target
    with suppress(*_REFUSALS):
        if most and probe.passes(chains := StockTarget(model)):
            return chains
    with suppress(*_REFUSALS):
        if probe.passes(stepwise := StepwiseTarget(model)):
            cause = "cannot verify a draft and roll it back"
            if not most:
                cause = f"may verify a draft wrongly past its {setting}"
            warnings.warn(f"{name} {cause}, so nothing is drafted.", stacklevel=2)
            return stepwise
    raise _refusal(model, "its generate works in a way of its own")


def _refusal(model: Any, cause: str) -> HVDError:
    return HVDError(
        f"HVD cannot run {type(model).__name__} ({model.config.model_type}), as {cause}; "
        "use a causal language model of text."
    )


def _lean_target(model: LeanModel) -> Target:
    if model.device.type == "cuda":
        return FixedTarget(model, CudaGraphs(model.device))
    return NativeTarget(model) if runs_natively(model) else LeanTarget(model)


class _Probe(NamedTuple):
    """Some tokens, and the stock model's logits after each of the last few."""

    tokens: list[int]
    logits: torch.Tensor
    tolerance: float

    @classmethod
    def in_one_pass(cls, model: Any) -> Self:
        """Enough for the families that we implement, which are causal and have no window."""
        tokens = _varied_tokens(model, _SHORTEST_PROMPT + _STEPS - 1)
        with evaluating(model):
            logits = model(torch.tensor([tokens], device=model.device)).logits[0, -_STEPS:]
        return cls(tokens, logits, _TOLERANCE.get(model.dtype, 1e-3))

    @classmethod
    def by_generate(cls, model: Any, length: int) -> Self:
        tokens = _varied_tokens(model, length + _STEPS)
        output = plain_generate(
            model,
            tokens[:length],
            max_new_tokens=_STEPS,
            prefix_allowed_tokens_fn=lambda _, ids: [tokens[len(ids)]],
            output_logits=True,
            return_dict_in_generate=True,
        )
        return cls(tokens[:-1], torch.cat(output.logits), _TOLERANCE.get(model.dtype, 1e-3))

    def passes(self, target: Target) -> bool:
        """Verify a draft, keep a part of it, and go on."""
        *prompt, root, first, second, last = self.tokens
        wrong = prompt[0]
        if target.drafts == Drafts.NONE:
            steps = [(Tree.chain(token), [0]) for token in (root, first, second, last)]
        elif target.drafts == Drafts.CHAINS:
            steps = [(Tree.chain(root, [first, wrong, wrong]), [0, 1]), (Tree.chain(second), [0])]
            steps.append((Tree.chain(last, [wrong]), [0]))
        else:
            steps = [(Tree([root, wrong, first, wrong, second], [-1, 0, 0, 1, 2]), [0, 2, 4])]
            steps.append((Tree.chain(last, [wrong]), [0]))
        session, rows = target.open(1, len(self.tokens) + 2 * _STEPS), []
        for tree, path in steps:
            rows.append(session.verify({0: Block([] if rows else prompt, tree)})[0].logits[path])
            session.keep(0, path)
        # Some models ban tokens with the lowest number that there is.
        counted = self.logits.float() > -1e4
        ours, theirs = torch.cat(rows).float()[counted], self.logits.float()[counted]
        error = (ours - theirs).square().mean().sqrt()
        return not len(theirs) or bool(error <= self.tolerance * theirs.std())


def _varied_tokens(model: Any, count: int) -> list[int]:
    """From the middle of the vocabulary, as both its ends hold special tokens."""
    quarter = len(model.get_input_embeddings().weight) // 4
    generator = torch.Generator().manual_seed(0)
    return torch.randint(quarter, 3 * quarter + 1, (count,), generator=generator).tolist()
