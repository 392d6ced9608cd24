"""Rewrite each node that the target turns down into nodes that it takes.

In order of preference: the remedy for the target's particular objection, irconv's decomposition
of the operator, ONNX's own function body. Whatever is left is refused, all at once.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

import onnx_ir as ir

from irconv.core.builder import Builder
from irconv.core.graph import is_constant, is_ranked, kind, walk
from irconv.core.ops import limits
from irconv.core.ops.support import Limit
from irconv.core.rewriting import Results, attempt
from irconv.passes import refusal
from irconv.passes.clean import clean_up, fold_constants, simplify_shapes
from irconv.passes.registry import Goal, graph_pass

NAME = "legalise"
MOST_ROUNDS = 32  # each round undoes one level of decomposition
_QUANTISED = {"ConvInteger", "MatMulInteger", "QLinearConv", "QLinearMatMul"}


@graph_pass(
    "expand-composites", "Spell out the fused and quantised operators that the target lacks"
)
def expand_composites(model: ir.Model, goal: Goal) -> bool:
    """Runs early, since these operators hide convolutions and weights from the other passes."""
    return _rewrite(model, goal, _is_composite)


def _is_composite(node: ir.Node) -> bool:
    if kind(node) == "DequantizeLinear":
        return is_constant(node.inputs[0])
    return node.domain == "com.microsoft" or kind(node) in _QUANTISED


def _rewrite(model: ir.Model, goal: Goal, chosen: Callable[[ir.Node], bool]) -> bool:
    """Decompose the chosen nodes that the target lacks, and return whether any was decomposed."""
    for count in range(MOST_ROUNDS):
        changed = False
        for node in walk(model.graph):
            if not is_ranked(node):  # an earlier rewrite may have revealed the missing ranks
                fold_constants.try_infer(model, node)
            if chosen(node) and (objection := goal.target.objection(node)) is not None:
                changed |= attempt(model, node, functools.partial(_lower, objection=objection))
        if not changed:
            return count > 0
        for cleaning in (fold_constants, simplify_shapes, clean_up):
            cleaning.run(model, goal)
    return True


@graph_pass(NAME, "Rewrite what the target lacks into what it has", required=True)
def run(model: ir.Model, goal: Goal) -> bool:
    changed = _rewrite(model, goal, lambda node: True)
    refusal.check(model, goal.target)
    return changed


def _lower(b: Builder, node: ir.Node, objection: Limit) -> Results | None:
    # Imported late, since many models need none of its thirty modules.
    from irconv.passes.decompose import DECOMPOSITIONS, REMEDIES, dtypes, function_bodies

    remedy = dtypes.widen if isinstance(objection, limits.DtypeLimit) else REMEDIES.get(objection)
    if remedy is not None and (results := remedy(b, node)) is not None:
        return results
    if DECOMPOSITIONS.objection(node) is None:
        return DECOMPOSITIONS.call(b, node)
    return function_bodies.expand(b, node)
