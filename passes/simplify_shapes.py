"""Replace shape arithmetic by what symbolic shapes already say.

y = Reshape(x: [N, 4, 5], Concat(Shape(x)[:1], [-1]))   ->  y = Reshape(x, [0, 20])
y = Where(Equal(s, -1), 1, s), with s = Shape(x)        ->  y = s
"""

from __future__ import annotations

import onnx_ir as ir

from irconv.core.builder import Builder, fixed_target
from irconv.core.graph import constant, dims, is_constant, required
from irconv.core.rewriting import Rules
from irconv.core.shapes import elements

rules = Rules()


def run(model: ir.Model) -> bool:
    return rules.apply(model)


@rules.on("Reshape")
def constant_target(b: Builder, node: ir.Node) -> ir.Value | None:
    x, shape = required(node), dims(node.outputs[0])
    if is_constant(node.inputs[1]) or fixed_target(dims(x), shape) is None:
        return None
    return b.reshape(x, shape)


@rules.on("Expand")
def constant_expansion(b: Builder, node: ir.Node) -> ir.Value | None:
    """A size that the input already has can be written as 1."""
    x, wanted = required(node), elements.as_dims(node.inputs[1])
    if is_constant(node.inputs[1]) or wanted is None:
        return None
    own = (*[1] * len(wanted), *dims(x))[-len(wanted) :]
    target = [1 if size == has else size for size, has in zip(wanted, own, strict=True)]
    return b.Expand(x, target) if all(isinstance(size, int) for size in target) else None


@rules.on("Where")
def settled_choice(b: Builder, node: ir.Node) -> ir.Value | None:
    condition = constant(node.inputs[0])
    if condition is None or condition.any() != condition.all():
        return None
    chosen = required(node, 1 if condition.all() else 2)
    return chosen if dims(chosen) == dims(node.outputs[0]) else None
