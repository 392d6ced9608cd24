"""Finds the nodes of a TensorFlow graph that stop or override their gradient."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from typing import Any

import onnx_ir as ir
from tensorflow.python.framework import ops

from irconv.core.graph import walk
from irconv.frontends.tensorflow.body import CALLS, Body, NodeDef, node_name

_OVERRIDE = "_gradient_op_type"  # every function call has one
_TRUE_GRADIENTS = ("swish", "recompute_grad")  # TensorFlow's own, which only save memory


def overrides(body: Body) -> Iterator[str]:
    """A noun phrase for each node with a custom or straight-through gradient."""
    for node in body.with_callees(body.nodes.values()):
        if node.op.startswith(("FakeQuant", "QuantizeAndDequantize")):
            yield "the straight-through gradient of a fake quantisation"
        elif _OVERRIDE in node.attr and node.op not in CALLS and not _is_true_gradient(node):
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
    """The Identity nodes that the body's StopGradients became, and whether all were found."""
    names = {n.name for n in body.with_callees(body.nodes.values()) if n.op == "StopGradient"}
    names -= _of_variances(body)
    found = [n for n in walk(model.graph) if n.op_type == "Identity" and n.name in names]
    return found, names == {node.name for node in found}


def _of_variances(body: Body) -> set[str]:
    """The StopGradients of `tf.nn.moments`, which have no effect on the gradient."""
    readers, found = body.readers(), set()

    def only_reader(node: NodeDef, operator: str) -> NodeDef | None:
        own = readers[node.name]
        is_inner = node.name not in map(node_name, body.outputs)
        return own[0] if is_inner and [item.op for item in own] == [operator] else None

    for stop in body.find("StopGradient"):
        mean, squares = body.producer(stop.input[0]), only_reader(stop, "SquaredDifference")
        variance = None if squares is None else only_reader(squares, "Mean")
        if mean.op != "Mean" or squares is None or variance is None:
            continue
        axes, others = (body.constant(node.input[1]) for node in (mean, variance))
        is_alike = axes is not None and others is not None and axes.tolist() == others.tolist()
        if is_alike and squares.input[0] == mean.input[0] and mean.attr["keep_dims"].b:
            found.add(stop.name)
    return found
