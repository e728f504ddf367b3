"""Chooses the fastest way to run a model that gives the stock model's logits."""

import warnings
from contextlib import suppress
from typing import Any

import torch

from hvd.base.tree import Tree
from hvd.targets.interface import Block, Drafts, Target
from hvd.targets.lean.fixed import CudaGraphs, FixedTarget
from hvd.targets.lean.model import LeanModel, is_supported
from hvd.targets.lean.session import LeanTarget
from hvd.targets.masked import MaskedTarget, takes_masks
from hvd.targets.native import NativeTarget, runs_natively
from hvd.targets.stock import OwnPass, StockTarget, evaluating

# The error allowed, as a share of the logits' spread.
_TOLERANCE = {torch.float32: 1e-3, torch.float16: 0.03, torch.bfloat16: 0.15}
# How a model says that it takes no such mask, or that its cache cannot roll back.
_REFUSALS = (AttributeError, LookupError, RuntimeError, TypeError, ValueError)


@torch.inference_mode()
def make_target(model: Any) -> Target:
    name = type(model).__name__
    if is_supported(model):
        lean = _lean_target(LeanModel(model))
        if agrees_with_stock(lean, model):
            return lean
        warnings.warn(
            f"The fast path disagrees with this {name}; using the model's own forward pass.",
            stacklevel=2,
        )
    own_pass = OwnPass(model)
    with suppress(*_REFUSALS):
        if takes_masks(own_pass) and agrees_with_stock(MaskedTarget(model), model):
            return MaskedTarget(model)
    with suppress(*_REFUSALS):
        if own_pass.only_attends or agrees_with_stock(StockTarget(model), model):
            return StockTarget(model)
    warnings.warn(f"{name} cannot roll back its state, so nothing is drafted.", stacklevel=2)
    return StockTarget(model, Drafts.NONE)


def _lean_target(model: LeanModel) -> Target:
    if model.device.type == "cuda":
        return FixedTarget(model, CudaGraphs(model.device))
    return NativeTarget(model) if runs_natively(model) else LeanTarget(model)


def agrees_with_stock(target: Target, model: Any) -> bool:
    """Verify a draft, keep a part of it, go on, and compare with one plain pass."""
    vocabulary = model.get_input_embeddings().weight.shape[0]
    *prompt, root, wrong, first, second, last = (
        vocabulary * step // 11 % vocabulary for step in range(1, 11)
    )
    tree, path = Tree([root, wrong, first, wrong, second], [-1, 0, 0, 1, 2]), [0, 2, 4]
    if target.drafts == Drafts.CHAINS:
        tree, path = Tree.chain(root, [first, second, wrong, wrong]), [0, 1, 2]
    session = target.open(1, 16)
    on_path = session.verify({0: Block(prompt, tree)})[0].logits[path]
    session.keep(0, path)
    after = session.verify({0: Block([], Tree.chain(last, [wrong]))})[0].logits[:1]
    ours = torch.cat([on_path, after]).float()

    plain = torch.tensor([[*prompt, root, first, second, last]], device=target.device)
    with evaluating(model):
        theirs = model(plain).logits[0, -4:].float()
    error = (ours - theirs).square().mean().sqrt()
    return bool(error <= _TOLERANCE.get(model.dtype, 1e-3) * theirs.std())
