"""Tells whether a model still runs the code that transformers ships, which our pass stands in for.

Comparing logits cannot tell, since a replacement may act only on long texts. A patch may also be
older than HVD's import, so each function is judged by where it was defined.
"""

import sys
from functools import partial
from types import BuiltinFunctionType, FunctionType
from typing import Any

from torch import nn
from torch.nn import functional

_FAMILIES = ("Llama", "Qwen2", "Qwen3")
_LIBRARIES = ("transformers", "torch", "kernels")  # transformers decorates with the last
_LINEAR = ("torch.nn.modules.linear.Linear", "hvd.targets.lean.linear.Int8Projection")
_EMBEDDING = ("torch.nn.modules.sparse.Embedding", "hvd.targets.lean.int8.StoredEmbedding")
_SILU = ("transformers.activations.SiLUActivation", "torch.nn.modules.activation.SiLU")
_NORMS = ("norm", "input_layernorm", "post_attention_layernorm", "q_norm", "k_norm")
_HELPERS = ("apply_rotary_pos_emb", "rotate_half", "repeat_kv", "create_causal_mask")


def is_original(model: Any) -> bool:
    """Whether it is of one of our families, with no module, function or hook of anyone else's."""
    family = type(model).__name__.removesuffix("ForCausalLM")
    home = f"transformers.models.{family.lower()}.modeling_{family.lower()}"
    if family not in _FAMILIES or type(model).__module__ != home:
        return False
    parts = {"": "ForCausalLM", "model": "Model", "self_attn": "Attention", "mlp": "MLP"}
    parts |= {"rotary_emb": "RotaryEmbedding", "0": "DecoderLayer"} | dict.fromkeys(
        _NORMS, "RMSNorm"
    )
    classes: dict[str, tuple[str, ...]] = {
        name: (f"{home}.{family}{it}",) for name, it in parts.items()
    }
    classes |= {"lm_head": _LINEAR, "proj": _LINEAR, "embed_tokens": _EMBEDDING, "act_fn": _SILU}
    found: set[tuple[type, str]] = set()
    for path, module in model.named_modules(remove_duplicate=False):
        if _is_patched(module):
            return False
        name = path.rpartition(".")[2]
        found.add(
            (type(module), "0" if name.isdigit() else "proj" if name.endswith("_proj") else name)
        )
    return (
        all(_is_class(kind, classes[name]) for kind, name in found if name in classes)
        and _has_own_helpers(sys.modules[home], model.config._attn_implementation)
        and not (
            nn.modules.module._global_forward_hooks or nn.modules.module._global_forward_pre_hooks
        )
    )


def _is_patched(module: nn.Module) -> bool:
    """Whether this one module has a hook or a `forward` of its own."""
    own = vars(module)
    if "forward" in own and own["forward"] != type(module).forward.__get__(module):
        return True
    hooks = [*module._forward_hooks.values(), *module._forward_pre_hooks.values()]
    # Those of transformers only record hidden states.
    return (
        "_hf_hook" in own
        or "_call_impl" in own
        or not all(_is_from(it, "transformers") for it in hooks)
    )


def _is_class(kind: Any, names: tuple[str, ...]) -> bool:
    """A subclass or a copy can borrow a class's name, but not the place of its `forward`."""
    name = f"{kind.__module__}.{kind.__qualname__}"
    is_at_home = kind is getattr(sys.modules.get(kind.__module__), kind.__name__, None)
    *wrappers, forward = _layers_of(vars(kind).get("forward"))
    return (
        name in names
        and is_at_home
        and _place_of(forward) == f"{name}.forward"
        and all(_place_of(it).partition(".")[0] in _LIBRARIES for it in wrappers)
        and _is_from(kind.__call__, *_LIBRARIES)
        and _is_from(kind._call_impl, *_LIBRARIES)
    )


def _has_own_helpers(home: Any, attention: str | None) -> bool:
    attend = home.ALL_ATTENTION_FUNCTIONS.get(attention, home.eager_attention_forward)
    functions = [attend, *(getattr(home, name) for name in _HELPERS if hasattr(home, name))]
    torchs = [functional.scaled_dot_product_attention, functional.linear, functional.silu]
    return all(_is_from(function, *_LIBRARIES) for function in functions + torchs)


def _is_from(function: Any, *libraries: str) -> bool:
    return all(_place_of(it).partition(".")[0] in libraries for it in _layers_of(function))


def _layers_of(function: Any) -> list[Any]:
    """The function and all that it wraps, outermost first."""
    if isinstance(function, partial):
        return _layers_of(function.func)
    inner = getattr(function, "__wrapped__", None)
    return [function, *(_layers_of(inner) if inner else ())]


def _place_of(function: Any) -> str:
    """`functools.wraps` copies a function's names, but neither its code nor its globals."""
    if isinstance(function, FunctionType):
        return f"{function.__globals__.get('__name__')}.{function.__code__.co_qualname}"
    is_built_in = isinstance(function, BuiltinFunctionType)
    return str((function if is_built_in else type(function)).__module__)
