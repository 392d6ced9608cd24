"""Keep a gradient finite where the source's is, though ONNX's spelling has an infinite slope.

    y = Sqrt(v), from torch.std                 ->  y = Sqrt(Where(v == 0, 0, v))
    p = Softmax(s); y = Where(IsNaN(p), 0, p)   ->  p = Softmax(Where(s == -inf, -inf, s))

The values stay as they are. The second is attention in which a query may see no key.
"""

from __future__ import annotations

import math

import onnx_ir as ir

from irconv.core import kinks, provenance
from irconv.core.builder import Builder
from irconv.core.graph import is_ranked, kind, required, walk
from irconv.core.kinks import Kink
from irconv.core.rewriting import attempt


def run(model: ir.Model) -> None:
    for node in list(walk(model.graph)):
        if kind(node) in ("Pow", "Sqrt") and provenance.kink(node) is Kink.FLAT:
            attempt(model, node, _flat_at_zero)
        elif kind(node) == "Softmax" and is_ranked(node):
            attempt(model, node, _fully_masked_rows)


def _flat_at_zero(b: Builder, node: ir.Node) -> ir.Value:
    return b.like(node, kinks.stopped_at(b, required(node), 0), *node.inputs[1:])


def _fully_masked_rows(b: Builder, node: ir.Node) -> ir.Value | None:
    if not any(kind(reader) == "IsNaN" for reader in node.successors()):
        return None
    return b.like(node, kinks.stopped_at(b, required(node), -math.inf))
