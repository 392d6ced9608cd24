"""Gemm, and MatMul with Add, become Linear where the weights are constant.

y = Add(MatMul(x, w), b)    ->  y = Linear(x, transpose(w), b)
y = Reshape(Linear(Reshape(x: [N, L, 8], [-1, 8]), w), [N, L, 4])   ->  y = Linear(x, w)
"""

from __future__ import annotations

import math
import re

import onnx_ir as ir

from irconv.core import weights
from irconv.core.builder import Builder, can_reshape
from irconv.core.graph import (
    attribute,
    dims,
    is_constant,
    is_float,
    made_by,
    made_only_for,
    operand,
    rank,
    required,
)
from irconv.core.ops import families
from irconv.core.ops.operators import LINEAR
from irconv.passes.registry import rule_pass

rules = rule_pass("raise-linear", "Gemm, and MatMul with Add, become Linear")


def _is_matrix(weight: ir.Value) -> bool:
    return is_constant(weight) and is_float(weight) and rank(weight) == 2


@rules.on("MatMul")
def matmul(b: Builder, node: ir.Node) -> ir.Value | None:
    x, weight = required(node), required(node, 1)
    if not _is_matrix(weight) or rank(x) < 2:
        return None
    return b.op(LINEAR, x, weights.transpose(weight, (1, 0)))


@rules.on("Gemm")
def gemm(b: Builder, node: ir.Node) -> ir.Value | None:
    x, weight, bias = required(node), required(node, 1), operand(node, 2)
    if not _is_matrix(weight):
        return None
    if attribute(node, "transA"):
        x = b.Transpose(x, perm=[1, 0])
    if not attribute(node, "transB"):
        weight = weights.transpose(weight, (1, 0))
    alpha, beta = attribute(node, "alpha", 1.0), attribute(node, "beta", 1.0)
    y = b.op(LINEAR, x, weight if alpha == 1 else b.Mul(weight, alpha))
    if bias is None or beta == 0:
        return y
    return b.Add(y, bias if beta == 1 else b.Mul(bias, beta))


@rules.on("Einsum")
def einsum(b: Builder, node: ir.Node) -> ir.Value | None:
    """Match an Einsum of the data's last axes with the weight's first, as in EinsumDense."""
    equation = attribute(node, "equation").replace(" ", "")
    plain = re.fullmatch(r"([\w.]+?)(\w+),\2(\w+)->\1\3", equation)
    if plain is None or not (is_constant(weight := required(node, 1)) and is_float(weight)):
        return None
    x, shape, letters = required(node), weights.shape_of(weight), "".join(plain.groups())
    summed, new = shape[: len(plain[2])], shape[len(plain[2]) :]
    kept = [0] * (rank(x) - len(summed))
    distinct = len(set(letters) - {"."}) == len(letters.replace(".", ""))
    if not distinct or not kept or dims(x)[len(kept) :] != summed or 0 in shape:
        return None
    rows = x if len(summed) == 1 else b.Reshape(x, [*kept, math.prod(summed)])
    matrix = weights.reshape(weight, [math.prod(summed), -1])
    y = b.op(LINEAR, rows, weights.transpose(matrix, (1, 0)))
    return y if len(new) == 1 else b.Reshape(y, [*kept, *new])


@rules.on("Add")
def bias_of_heads(b: Builder, node: ir.Node) -> ir.Value | None:
    """Absorb a bias that is added after the features are split into heads."""
    split, offset = made_only_for(node.inputs[0], "Reshape"), required(node, 1)
    linear = made_only_for(split.inputs[0], LINEAR) if split else None
    if split is None or linear is None or operand(linear, 2) or not is_constant(offset):
        return None
    *leading, _ = dims(linear.outputs[0])
    if dims(split.outputs[0]) != (*leading, *dims(offset)):
        return None
    y = b.like(linear, *linear.inputs, weights.reshape(offset, [-1]))
    return b.like(split, y, split.inputs[1])


@rules.on("Add")
def bias(b: Builder, node: ir.Node) -> ir.Value | None:
    for index in (0, 1):
        linear, offset = made_only_for(node.inputs[index], LINEAR), required(node, 1 - index)
        if linear is None or operand(linear, 2) is not None or not is_constant(offset):
            continue
        shape = dims(linear.outputs[0])
        if dims(offset) == (*[1] * (rank(offset) - 1), shape[-1]) and rank(offset) <= len(shape):
            return b.like(linear, *linear.inputs, weights.reshape(offset, [-1]))
    return None


@rules.on("Reshape")
def around_rows(b: Builder, node: ir.Node) -> ir.Value | None:
    """Drop the Reshapes around what was a Gemm, since Linear takes any rank."""
    linear = made_only_for(node.inputs[0], LINEAR)
    merge = made_by(linear.inputs[0], *families.RESHAPES) if linear else None
    if linear is None or merge is None or (x := required(merge)).shape is None:
        return None
    rows, (*leading, outputs) = dims(required(linear)), dims(node.outputs[0]) or [None]
    if len(rows) != 2 or len(leading) < 2 or outputs != dims(linear.outputs[0])[-1]:
        return None
    shape = *leading, rows[-1]
    if list(dims(x)[: len(leading)]) != leading or not can_reshape(dims(x), shape):
        return None
    return b.like(linear, b.reshape(x, shape), *linear.inputs[1:])
