"""The nodes of a TensorFlow graph whose gradients are not those of what they compute."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from typing import Any

import onnx_ir as ir
from tensorflow.python.framework import ops

from irconv.core.graph import walk
from irconv.frontends.tensorflow.body import Body, NodeDef

_OVERRIDE = "_gradient_op_type"
_CALLS = ("PartitionedCall", "StatefulPartitionedCall")  # which all have an override
_TRUE_GRADIENTS = ("swish", "recompute_grad")  # TensorFlow's own, which only save memory


def overrides(body: Body) -> Iterator[str]:
    """A noun phrase for each such node that the outputs need, other than a StopGradient."""
    for node in body.with_callees(body.nodes.values()):
        if node.op.startswith(("FakeQuant", "QuantizeAndDequantize")):
            yield "the straight-through gradient of a fake quantisation"
        elif _OVERRIDE in node.attr and node.op not in _CALLS and not _is_true_gradient(node):
            yield "a custom gradient"


def _is_true_gradient(node: NodeDef) -> bool:
    try:
        function: Any = ops.gradient_registry.lookup(node.attr[_OVERRIDE].s.decode())
        for name in ("tape_grad_fn", "grad_fn"):
            function = inspect.getclosurevars(function).nonlocals[name]
    except (LookupError, TypeError):
        return False
    is_own = str(getattr(function, "__module__", "")).startswith("tensorflow.")
    return is_own and function.__qualname__.partition(".")[0] in _TRUE_GRADIENTS


def stops(body: Body, model: ir.Model) -> tuple[list[ir.Node], bool]:
    """The Identities that the body's StopGradients became, and whether all were found."""
    names = {n.name for n in body.with_callees(body.nodes.values()) if n.op == "StopGradient"}
    found = [
        node for node in walk(model.graph) if node.op_type == "Identity" and node.name in names
    ]
    return found, names == {node.name for node in found}
