"""Rewrite each node that the target turns down into nodes that it takes.

In order of preference: the remedy for the target's particular objection, irconv's decomposition
of the operator, ONNX's own function body. Whatever is left is refused, all at once.
"""

from __future__ import annotations

import collections
import contextlib
import functools
from collections.abc import Callable

import onnx_ir as ir

from irconv.core import provenance
from irconv.core.builder import Builder
from irconv.core.errors import UnsupportedError
from irconv.core.graph import attribute, is_constant, is_ranked, kind, made_by, walk
from irconv.core.interfaces.target import Target
from irconv.core.ops import limits, support
from irconv.core.ops.support import Limit
from irconv.core.rewriting import Results, attempt
from irconv.core.shapes import ShapeError, infer_node
from irconv.core.training import Kind, Training, drop_flag
from irconv.passes.clean import clean_up, fold_constants, simplify_shapes
from irconv.passes.training import lost_behaviour

MOST_ROUNDS = 32  # each round undoes one level of decomposition
_QUANTISED = {"ConvInteger", "MatMulInteger", "QLinearConv", "QLinearMatMul"}


def expand_composites(model: ir.Model, target: Target) -> None:
    """Fused and quantised operators hide convolutions and weights from the other passes."""
    _rewrite(model, target, _is_composite)


def _is_composite(node: ir.Node) -> bool:
    if kind(node) == "DequantizeLinear":
        return is_constant(node.inputs[0])
    return node.domain == "com.microsoft" or kind(node) in _QUANTISED


def _rewrite(model: ir.Model, target: Target, chosen: Callable[[ir.Node], bool]) -> None:
    for _ in range(MOST_ROUNDS):
        changed = False
        for node in walk(model.graph):
            if not is_ranked(node):  # what was just rewritten may have told the missing ranks
                with contextlib.suppress(ShapeError):
                    infer_node(model, node)
            if chosen(node) and (objection := target.objection(node)) is not None:
                changed |= attempt(model, node, functools.partial(_lower, objection=objection))
        if not changed:
            break
        fold_constants.run(model)
        simplify_shapes.run(model)
        clean_up.run(model)


def run(model: ir.Model, target: Target) -> None:
    _rewrite(model, target, lambda node: True)
    if problems := unsupported(model, target):
        lines = [f"  {problem}: {_listed(names)}" for problem, names in problems.items()]
        advice = "Cut the graph short of them with --output-tensor or --input."
        if any(_rank_rests_on_sizes(node) for node in walk(model.graph)):
            advice += "\nWhere a rank depends on a free size, fix that with --input NAME:SHAPE."
        if flags := _flags_that_avoid(model, target):
            advice += f"\nSome run only in training. To train without that code, add:\n  {flags}"
        raise UnsupportedError(
            "\n".join([f"The {target.name} target cannot take:", *lines, advice]),
            problems={text: list(dict.fromkeys(names)) for text, names in problems.items()},
        )
    Training.of(model).drop_or_refuse(lost_behaviour.find(model), target.name)


def _flags_that_avoid(model: ir.Model, target: Target) -> str:
    """The `--drop-training` flags for training branches that hold a node which the target lacks."""
    owners = []
    for node in walk(model.graph):
        mode = made_by(node.inputs[0], Kind.MODE) if kind(node) == "If" else None
        if mode and any(map(target.objection, walk(attribute(node, "then_branch")))):
            owners += [item.owner for item in provenance.node_origin(mode).behaviours]
    return " ".join(map(drop_flag, dict.fromkeys(owners)))


def _rank_rests_on_sizes(node: ir.Node) -> bool:
    """Exporters write `squeeze` of a free axis as an If, or as a Squeeze without axes."""
    unranked = any(isinstance(y.type, ir.TensorType) and y.shape is None for y in node.outputs)
    return kind(node) in ("If", "Squeeze") and unranked


def _lower(b: Builder, node: ir.Node, objection: Limit) -> Results | None:
    # Imported late, since many models need none of its thirty modules.
    from irconv.passes.decompose import DECOMPOSITIONS, REMEDIES, dtypes, function_bodies

    remedy = dtypes.widen if isinstance(objection, limits.DtypeLimit) else REMEDIES.get(objection)
    if remedy is not None and (results := remedy(b, node)) is not None:
        return results
    if DECOMPOSITIONS.objection(node) is None:
        return DECOMPOSITIONS.call(b, node)
    return function_bodies.expand(b, node)


def unsupported(model: ir.Model, target: Target) -> dict[str, list[str]]:
    """The source's nodes by what is wrong with them. Mere consequences are left out."""
    causes: dict[str, list[str]] = collections.defaultdict(list)
    consequences: dict[str, list[str]] = collections.defaultdict(list)
    for node in walk(model.graph):
        if (objection := target.objection(node)) is None:
            continue
        from irconv.passes.decompose import DECOMPOSITIONS

        if kind(node) in DECOMPOSITIONS.entries:
            usual = Limit("these operands") if objection is support.NO_ENTRY else objection
            objection = DECOMPOSITIONS.objection(node) or usual
        origin = provenance.node_origin(node)
        problem = kind(node)
        if objection is not support.NO_ENTRY:
            problem += f" with {objection.description}"
        if origin.operator != kind(node):
            problem = f"{origin.operator}, which needs {problem}"
        (consequences if objection is support.UNKNOWN_RANK else causes)[problem].append(origin.name)
    return dict(causes or consequences)


def _listed(names: list[str]) -> str:
    return ", ".join(map(repr, dict.fromkeys(names)))
