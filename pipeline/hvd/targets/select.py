"""Chooses the fastest way to run a model that gives the stock model's logits."""

import warnings
from typing import Any

import torch

from hvd.targets.fixed import CudaGraphs, FixedTarget
from hvd.targets.interface import Block, Drafts, Target
from hvd.targets.lean import LeanTarget
from hvd.targets.lean_model import LeanModel, is_supported
from hvd.targets.stock import StockTarget, evaluating
from hvd.tree import Tree

# The error allowed, as a share of the logits' spread.
_TOLERANCE = {torch.float32: 1e-3, torch.float16: 0.03, torch.bfloat16: 0.15}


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
    stock = StockTarget(model)
    if stock.drafts == Drafts.TREES and not _handles_trees(stock, model):
        stock.drafts = Drafts.CHAINS
    if stock.drafts == Drafts.NONE:
        warnings.warn(f"{name} cannot roll back its state, so nothing is drafted.", stacklevel=2)
    return stock


def _lean_target(model: LeanModel) -> LeanTarget:
    if model.device.type == "cuda":
        return FixedTarget(model, CudaGraphs(model.device))
    return LeanTarget(model)


def _handles_trees(stock: StockTarget, model: Any) -> bool:
    try:
        return agrees_with_stock(stock, model)
    except (RuntimeError, ValueError):  # it takes no mask of four dimensions
        return False


def agrees_with_stock(target: Target, model: Any) -> bool:
    """Verify a tree, keep its second branch, go on, and compare with one plain pass."""
    vocabulary = model.get_input_embeddings().weight.shape[0]
    *prompt, root, wrong, first, second, last = (
        vocabulary * step // 11 % vocabulary for step in range(1, 11)
    )
    session = target.open(1, 16)
    tree = Tree([root, wrong, first, wrong, second], [-1, 0, 0, 1, 2])
    on_path = session.verify([Block(prompt, tree)]).logits[[0, 2, 4]]
    session.keep([[0, 2, 4]])
    ours = torch.cat([on_path, session.verify([Block([], Tree.chain(last))]).logits]).float()

    plain = torch.tensor([[*prompt, root, first, second, last]], device=target.device)
    with evaluating(model):
        theirs = model(plain).logits[0, -4:].float()
    error = (ours - theirs).square().mean().sqrt()
    return bool(error <= _TOLERANCE.get(model.dtype, 1e-3) * theirs.std())
