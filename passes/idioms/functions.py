"""Recognise the functions of `core.ops.formulas`, for a target that has them.

Neg(Softplus(Neg(x)))               ->  LogSigmoid(x)
Tanh(x / 2) * (Exp(x) + 1)          ->  Expm1(x)
"""

from __future__ import annotations

import functools

import onnx_ir as ir

from irconv.core.builder import Builder
from irconv.core.graph import is_float, made_by, rank
from irconv.core.ops.formulas import ARGUMENTS, FORMULAS, Formula
from irconv.core.rewriting import Rules
from irconv.passes.idioms.polynomials import near, number
from irconv.passes.registry import Goal, graph_pass

Found = dict[str, ir.Value]


@graph_pass(
    "raise-functions",
    "Recognise log1p, atan2 and others that ONNX lacks, for targets that have them",
    applies=lambda goal: any(name in goal.target.table.entries for name in FORMULAS),
)
def run(model: ir.Model, goal: Goal) -> bool:
    rules = Rules()
    for name, formula in FORMULAS.items():
        if name in goal.target.table.entries:
            rules.on(formula[0])(functools.partial(_raised, name))
    return rules.apply(model)


def _raised(name: str, b: Builder, node: ir.Node) -> ir.Value | None:
    found = match(FORMULAS[name], node.outputs[0], {}) if is_float(node.outputs[0]) else None
    return b.op(name, *(found[x] for x in ARGUMENTS if x in found)) if found else None


def match(formula: Formula, value: ir.Value | None, found: Found) -> Found | None:
    """Match a formula against a value. Returns `found` with the names newly bound, or None."""
    if value is None:
        return None
    if isinstance(formula, str):
        return found | {formula: value} if found.get(formula, value) is value else None
    if not isinstance(formula, tuple):
        return found if near(number(value), formula, value) and rank(value) == 0 else None
    node = made_by(value, formula[0])
    if node is None or len(node.inputs) != len(formula) - 1:
        return None
    for part, operand in zip(formula[1:], node.inputs, strict=True):
        if (more := match(part, operand, found)) is None:
            return None
        found = more
    return found
