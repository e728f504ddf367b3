"""Verification on the lean model as one call of machine code, in float32 whatever its dtype."""

import time
from collections.abc import Mapping, Sequence
from itertools import count

import numpy as np
import torch
from torch import Tensor

from hvd.base.host_memory import zeros
from hvd.native import forward
from hvd.native.attention import scratch_size
from hvd.native.compact import INT8, PanelLinear
from hvd.native.int8_blocks import BLOCK, BLOCK_WORDS
from hvd.native.job import JOB, LAYER, QUERIES, ROW
from hvd.native.threads import ThreadBudget, on_all_threads, place, yield_address
from hvd.targets.interface import Block, Drafts, Scores, Session
from hvd.targets.lean.model import Layer, LeanModel
from hvd.targets.own_memory import OwnMemorySession
from hvd.targets.slots import PROMPT_CHUNK, by_row

_ALIGNMENT = 32  # the widest panel, and two vectors for the halves of a rotation
_LARGEST_HALF_KEY = 16  # up to it, float16 rounds a key by under 0.004


def runs_natively(model: LeanModel) -> bool:
    """The kernels check nothing, so every size is checked here."""
    size, dim = model.embedding.shape[1], model.head_dim
    queries, keys = model.heads * dim, model.kv_heads * dim
    for layer in model.layers:
        shapes = [m.shape for m in _matrices(layer) if isinstance(m, PanelLinear)]
        inner = shapes[-1][1] if shapes else 0
        wanted = [(queries + 2 * keys, size), (size, queries), (2 * inner, size), (size, inner)]
        if (
            shapes != wanted
            or inner % _ALIGNMENT
            or {layer.attention_norm.shape, layer.mlp_norm.shape} != {(size,)}
            or (layer.qk_norm is not None and layer.qk_norm.numel() != queries + keys)
        ):
            return False
    head = model.output_layer
    if not isinstance(head, PanelLinear) or {head.shape[1:], model.final_norm.shape} != {(size,)}:
        return False
    is_aligned = not (size % _ALIGNMENT or dim % _ALIGNMENT or queries % keys)
    return is_aligned and bool(model.layers) and 2 * len(model.frequencies) == dim


class NativeTarget:
    drafts = Drafts.TREES
    batches = True

    def __init__(self, model: LeanModel) -> None:
        self.model = model
        self.device = model.device
        self._norms = [
            [None if norm is None else norm.float().contiguous() for norm in norms]
            for norms in ((x.attention_norm, x.qk_norm, x.mlp_norm) for x in model.layers)
        ]
        records = [
            (
                *(m.matrix for m in _matrices(layer) if isinstance(m, PanelLinear)),
                *map(place, norms),
            )
            for layer, norms in zip(model.layers, self._norms, strict=True)
        ]
        self._layers = np.array(records, LAYER)
        self._lanes = int(self._layers[0]["qkv"]["lanes"])
        widths = (self._layers[name]["width"].max() for name in ("qkv", "output", "gate_up"))
        self._widest = int(max(widths))
        assert isinstance(model.output_layer, PanelLinear)
        self._head, self._final_norm = model.output_layer, model.final_norm.float().contiguous()
        self._threads = ThreadBudget()
        self.is_int8 = self._head.kind == INT8
        # Beside int8 weights, float32 keys and values would soon be most of what a pass reads.
        self._stores_halves = self.is_int8 and not _has_large_keys(model)

    def __deepcopy__(self, copies: object) -> "NativeTarget":
        return self  # it never changes, and a copy's records would point into this one's weights

    def open(self, rows: int, tokens: int, taps: Sequence[int] = ()) -> Session:
        return NativeSession(self, rows, tokens, taps)

    def new_memory(self, tokens: int) -> Tensor:
        model, dtype = self.model, torch.float16 if self._stores_halves else torch.float32
        shape = len(model.layers), 2 * model.kv_heads, tokens, model.head_dim
        return zeros(shape, dtype, self.device)

    def run(
        self, blocks: Sequence[tuple[Block, int, Tensor]], taps: Sequence[int]
    ) -> tuple[Tensor, Tensor]:
        """Each block with its start and memory. Returns the logits and the tapped hidden states."""
        model, threads = self.model, self._threads.threads(time.perf_counter())
        rows, queries = self._describe(blocks)
        tokens = torch.tensor([token for block, _, _ in blocks for token in block.tokens])
        positions = [start + depth for block, start, _ in blocks for depth in block.depths]
        # Torch would start its threads for these few numbers, and wait for each.
        angles = np.array(positions, np.float32)[:, None] * model.frequencies.numpy()
        rotation = np.hstack([np.cos(angles), np.sin(angles)]) * np.float32(model.rotation_scale)
        hidden = model.embedding.index_select(0, tokens).float()
        scratch = scratch_size(model.head_dim, self._lanes, int(rows["slot"].max()) + 1)
        nodes, logit_width = int(rows["node"].max()) + 1, self._head.padded_width
        steps = len(self._layers) * forward.STEPS + forward.LAST_STEPS
        words = len(rows) * self._widest // BLOCK * BLOCK_WORDS
        blocks_of_inputs = _floats(words) if self.is_int8 else None
        tensors = {
            "hidden": hidden,
            "rotation": torch.from_numpy(rotation),
            "narrow": _floats(len(rows) * self._widest),
            "wide": _floats(len(rows) * self._widest),
            "final_norm": self._final_norm,
            "logits": _floats(nodes, logit_width),
            "taps": torch.tensor(taps, dtype=torch.int64),
            "tapped": _floats(len(rows), len(taps) * hidden.shape[1]),
            "scratch": _floats(threads, scratch),
            "zeros": _floats(_ALIGNMENT).zero_(),
            "counters": torch.zeros(steps + 1, forward.COUNTER_WORDS, dtype=torch.int32),
        }
        fields = {name: place(tensor) for name, tensor in tensors.items()} | {
            "layers": place(self._layers),
            "layer_count": len(self._layers),
            "rows": place(rows),
            "row_count": len(rows),
            "queries": place(queries),
            "query_count": len(queries),
            "tap_count": len(taps),
            "size": hidden.shape[1],
            "heads": model.heads,
            "kv_heads": model.kv_heads,
            "dim": model.head_dim,
            "lanes": self._lanes,
            "stored": model.head_dim // (1 + self._stores_halves),
            "head": self._head.matrix,
            "blocks": place(blocks_of_inputs),
            "node_count": nodes,
            "epsilon": model.epsilon,
            "scratch_size": scratch,
            "give_way": yield_address(),
        }
        job = np.array(tuple(fields[name] for name in JOB.names or ()), JOB)
        started, used = time.perf_counter(), time.process_time()
        on_all_threads(forward.work, job, threads)
        now = time.perf_counter()
        self._threads.record(threads, now, now - started, time.process_time() - used)
        return tensors["logits"][:, : self._head.shape[0]], tensors["tapped"]

    def _describe(self, blocks: Sequence[tuple[Block, int, Tensor]]) -> tuple[np.ndarray, ...]:
        group, panel = self.model.heads // self.model.kv_heads, 2 * self._lanes
        rows: list[tuple[int, ...]] = []
        queries, nodes = [], count()
        for block, start, memory in blocks:
            first, unseen = len(rows), len(block.unseen)
            parents = [0] * unseen + [first + unseen + parent for parent in block.tree.parents]
            where = place(memory), memory.shape[2]
            for index, parent in enumerate(parents):
                node = next(nodes) if index >= unseen else -1
                rows.append((*where, start + index, start + min(index, unseen) + 1, parent, node))
            for query in range(first * group, len(rows) * group, panel):
                queries.append((query, min(panel, len(rows) * group - query)))
        return np.array(rows, ROW), np.array(queries, QUERIES)


class NativeSession(OwnMemorySession):
    def __init__(self, target: NativeTarget, rows: int, tokens: int, taps: Sequence[int]) -> None:
        super().__init__(rows, tokens, target.new_memory)
        self._target = target
        self._taps = taps

    def _to_share_a_pass(self, blocks: Mapping[int, Block]) -> Mapping[int, Block]:
        fits = sum(len(block.unseen) for block in blocks.values()) <= PROMPT_CHUNK
        return blocks if fits else super()._to_share_a_pass(blocks)

    def _score(self, blocks: Mapping[int, Block]) -> dict[int, Scores]:
        model = self._target.model
        logits, tapped = self._target.run(
            [(each, self.lengths[row], self._room(row, len(each))) for row, each in blocks.items()],
            self._taps,
        )
        return by_row(logits, tapped.to(model.dtype) if self._taps else None, blocks)


def _has_large_keys(model: LeanModel) -> bool:
    """A large bias leaves float16 too few digits for what tells one key from another.

    The query's bias then multiplies the error, and attention goes to the wrong tokens.
    """
    keys = slice(model.heads * model.head_dim, (model.heads + model.kv_heads) * model.head_dim)
    biases = (layer.qkv.bias[keys] for layer in model.layers if isinstance(layer.qkv, PanelLinear))
    return any(bias.abs().max() > _LARGEST_HALF_KEY for bias in biases)


def _matrices(layer: Layer) -> tuple[object, ...]:
    return layer.qkv, layer.output, layer.gate_up, layer.down


def _floats(*shape: int) -> Tensor:
    return torch.empty(shape, dtype=torch.float32, device="cpu")
