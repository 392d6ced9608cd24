"""Recognises a decoder with a key/value cache, and makes inputs that fit each other for it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from irconv.core import decoding
from irconv.core.graph import attribute, kind, operand
from irconv.verification.analysis import MOVERS, reached_from
from irconv.verification.inputs import roles, values
from irconv.verification.inputs.roles import Input
from irconv.verification.inputs.sizes import Sizes
from irconv.verification.inputs.values import Feed

GROUPED = "com.microsoft.GroupQueryAttention"
# What an input is, by the operand that it becomes.
_OPERANDS = {
    (GROUPED, 5): "last",
    (GROUPED, 6): "total",
    (GROUPED, 9): "positions",
    ("com.microsoft.RotaryEmbedding", 1): "positions",
}

Cache = dict[int, np.ndarray]  # by the position of its input


@dataclass(frozen=True)
class Decoder:
    """What each input of a decoder is for. Inputs are keyed by their position."""

    inputs: Sequence[Input]
    parts: dict[int, str]  # "tokens", "mask", "positions", "last" or "total"
    presents: dict[int, str]  # for each input of the cache, the output to feed it in the next step
    windows: Sequence[int] = ()  # those that only an attribute states
    is_declared: bool = True  # by --kv-cache, as opposed to found by its attention operator

    def shape(self, part: str) -> tuple[int | str, ...]:
        """The shape of the first input that is this part, or () if there is none."""
        found = (self.inputs[i].shape for i, own in self.parts.items() if own == part)
        return next(found, None) or ()

    def sizes(self, batch: int, new: int, past: int) -> Sizes:
        """The free sizes for a step. An axis that nothing explains counts all tokens."""
        shapes = [item.shape or () for item in self.inputs]
        sizes = {dim: past + new for shape in shapes for dim in shape}
        sizes |= {shape[0]: batch for shape in shapes if shape}
        sizes |= {shapes[i][2]: past for i in self.presents} | {self.shape("tokens")[1]: new}
        return {dim: size for dim, size in sizes.items() if isinstance(dim, str)}

    def feed(self, mask: np.ndarray, new: int, cache: Cache, turn: int) -> Feed:
        """The inputs for the last `new` tokens of `mask`. Without a `cache`, it is all zeros."""
        batch, total = mask.shape
        feed = values.generate(self.inputs, self.sizes(batch, new, total - new), 0, turn)
        for i in self.presents:
            feed[i] = cache[i] if cache else np.zeros_like(feed[i])
        known = {
            "mask": mask,
            "positions": np.maximum(mask.cumsum(1) - 1, 0)[:, -new:],
            "last": mask.sum(1) - 1,
            "total": np.array(total),
        }
        for i, part in self.parts.items():
            if part in known:
                shape = mask.shape if part == "mask" else feed[i].shape
                feed[i] = np.resize(known[part], shape).astype(feed[i].dtype)
        return feed


def find(model: ir.Model, inputs: Sequence[Input]) -> Decoder | None:
    """The decoder that `--kv-cache` made, or one whose GroupQueryAttention shows its cache."""
    if not decoding.has_cache(model):
        return _of_grouped_attention(model.graph, inputs)
    presents = (str(value.name) for value in model.graph.outputs[1:])
    parts = dict(enumerate(("tokens", "mask", "positions")))
    return Decoder(inputs, parts, dict(enumerate(presents, len(parts))))


def _of_grouped_attention(graph: ir.Graph, inputs: Sequence[Input]) -> Decoder | None:
    nodes = [node for node in graph if kind(node) == GROUPED]
    if not nodes or any(item.shape is None or item.dtype is None for item in inputs):
        return None
    lengths = {operand(node, 5) for node in nodes}
    parts, presents = {}, {}
    for i, (value, item) in enumerate(zip(graph.inputs, inputs, strict=True)):
        uses, count = list(roles.uses(value)), len(item.shape or ())
        pasts = [(node, index) for node, index in uses if node in nodes and index in (3, 4)]
        named = [part for node, index in uses if (part := _OPERANDS.get((kind(node), index)))]
        if pasts and count == 4 and (present := _present(*pasts[0])):
            presents[i] = present
        elif named:
            parts[i] = named[0]
        elif count == 2 and not lengths.isdisjoint(reached_from(graph, [value])):
            parts[i] = "mask"
        elif count >= 2 and not pasts and "tokens" not in parts.values():
            parts[i] = "tokens"
        elif item.needs_data or pasts:
            return None
    windows = {attribute(node, "local_window_size", -1) for node in nodes}
    decoder = Decoder(inputs, parts, presents, sorted(windows - {-1}), is_declared=False)
    return decoder if decoder.shape("tokens") else None


def _present(node: ir.Node, index: int) -> str | None:
    """The graph's output that continues the cache which is this operand."""
    pending = list(node.outputs[index - 2 : index - 1])
    while pending:
        if (value := pending.pop()).is_graph_output():
            return value.name
        pending += [reader.outputs[0] for reader in value.consumers() if kind(reader) in MOVERS]
    return None
