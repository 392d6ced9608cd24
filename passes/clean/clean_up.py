"""Drop dead, no-op and duplicate nodes.

y = Transpose(Transpose(Identity(x), p), inverse(p))    ->  y = x
a = Relu(x); b = Relu(x)                                ->  b = a
"""

from __future__ import annotations

import dataclasses
import itertools
from collections import ChainMap

import numpy as np
import onnx_ir as ir

from irconv.core import axes, provenance, weights
from irconv.core.builder import Builder, fixed_target
from irconv.core.graph import (
    array,
    attribute,
    attributes,
    dims,
    dtype,
    is_constant,
    is_float,
    is_ranked,
    is_used,
    kind,
    made_by,
    made_only_for,
    operand,
    pad_pairs,
    present,
    rank,
    reduced_axes,
    required,
    scalar,
    slice_steps,
    static_shape,
    subgraphs,
    transpose_perm,
    unit_axes,
    walk,
)
from irconv.core.indices import multiplies_positions
from irconv.core.names import is_made_up
from irconv.core.ops import families
from irconv.core.ops.limits import PRIMITIVE_DTYPES
from irconv.core.ops.resizing import Resizing
from irconv.core.ops.windows import Window
from irconv.core.rewriting import Results, Rules, attempt, prune, replace
from irconv.core.shapes import elements
from irconv.core.shapes.elements import is_size_like
from irconv.core.shapes.symbols import Symbols
from irconv.passes.registry import Goal, Position, graph_pass

rules = Rules()

_NEVER_MERGED = families.RANDOM | families.TRAINING | {"Identity"}


@graph_pass("clean-up", "Drop dead, no-op and duplicate nodes", position=Position.ANYWHERE)
def run(model: ir.Model, goal: Goal) -> bool:
    nodes, constants = list(walk(model.graph)), len(model.graph.initializers)
    prune(model, nodes)
    for name, value in list(model.graph.initializers.items()):
        if not is_used(value):
            del model.graph.initializers[name]
    for node in walk(model.graph):
        if kind(node) == "Identity":
            attempt(model, node, _drop_identity)  # unlike `rules`, also at unknown ranks
    changed = rules.apply(model) | any(node.graph is None for node in nodes)
    _merge_equal_weights(model)
    changed |= len(model.graph.initializers) < constants
    return _merge_duplicates(model, model.graph, ChainMap()) | changed


def _drop_identity(b: Builder, node: ir.Node) -> ir.Value | None:
    x, y = required(node), node.outputs[0]
    needed = x.producer() is None or x.is_graph_output() or x.graph is not y.graph
    return None if y.is_graph_output() and needed else x


@rules.on("Dropout")
def dropout(b: Builder, node: ir.Node) -> Results | None:
    x, training = required(node), operand(node, 2)
    if training is not None and scalar(training) is not False and scalar(operand(node, 1)) != 0:
        return None
    kept = b.model.meta.get("trainable") and scalar(operand(node, 1))
    if kept and not any(map(is_used, node.outputs[1:])):
        return None if training is None else b.like(node, x, node.inputs[1])
    return [x, b.Expand(True, b.Shape(x))]


@rules.on("CastLike")
def cast_like(b: Builder, node: ir.Node) -> ir.Value:
    return b.Cast(node.inputs[0], to=node.outputs[0].dtype, **attributes(node))


@rules.on("Cast")
def noop_cast(b: Builder, node: ir.Node) -> ir.Value | None:
    earlier = made_by(node.inputs[0], "Cast")
    was_boolean = earlier is not None and required(earlier).dtype == ir.DataType.BOOL
    if earlier and was_boolean and dtype(required(node)).name in PRIMITIVE_DTYPES:
        return b.like(node, earlier.inputs[0])
    return node.inputs[0] if required(node).dtype == node.outputs[0].dtype else None


@rules.on("Cast")
def cast_round_trip(b: Builder, node: ir.Node) -> ir.Value | None:
    """Drop a cast to integers and back, if a quantiser's decomposition marked it as lossless."""
    earlier = made_by(node.inputs[0], "Cast")
    if earlier is None or not earlier.meta.get("is_lossless") or not is_float(node.outputs[0]):
        return None
    provenance.inherit(required(earlier), required(node))  # verification replays from there
    return b.cast(required(earlier), node.outputs[0])


@rules.on("Transpose")
def transposes(b: Builder, node: ir.Node) -> ir.Value | None:
    x, perm = required(node), transpose_perm(node)
    if earlier := made_by(x, "Transpose"):
        return b.transpose(required(earlier), axes.permute(transpose_perm(earlier), perm))
    return x if axes.is_identity(perm) else None


@rules.on(*families.RESHAPES, "Expand", "Tile")
def same_shape(b: Builder, node: ir.Node) -> ir.Value | None:
    simplified = Symbols.of(b.model).simplified
    before, after = (list(map(simplified, dims(x))) for x in (required(node), node.outputs[0]))
    return node.inputs[0] if before == after else None


@rules.on("Reshape")
def noop_reshape(b: Builder, node: ir.Node) -> ir.Value | None:
    """If all other sizes stay the same, the size given as -1 does too, whatever its symbol."""
    before, after = dims(required(node)), dims(node.outputs[0])
    kept = [old for old, new in zip(before, after, strict=False) if old == new]
    if len(before) != len(after) or len(kept) != len(before) - 1:
        return None
    is_inferred = -1 in (elements.as_dims(node.inputs[1]) or ())
    return node.inputs[0] if is_inferred and 0 not in kept else None


@rules.on(*families.RESHAPES)
def reshapes(b: Builder, node: ir.Node) -> ir.Value | None:
    earlier, shape = made_by(node.inputs[0], *families.RESHAPES), dims(node.outputs[0])
    if earlier is None or (x := required(earlier)).shape is None:
        return None
    merges = kind(node) == "Reshape" and fixed_target(dims(x), shape) is not None
    return b.reshape(x, shape) if merges or dims(x) == shape else None


@rules.on("Flatten", "Reshape", "Squeeze")
def drop_keepdims(b: Builder, node: ir.Node) -> ir.Value | None:
    reduction = made_only_for(node.inputs[0], *families.REDUCTIONS)
    if reduction is None or not is_ranked(reduction) or not attribute(reduction, "keepdims", 1):
        return None
    reduced = reduced_axes(reduction) or ()
    left = tuple(size for axis, size in enumerate(dims(required(node))) if axis not in reduced)
    fits = reduced and left == dims(node.outputs[0])
    return b.like(reduction, *reduction.inputs, keepdims=0) if fits else None


@rules.on("Unsqueeze")
def merge_unsqueezes(b: Builder, node: ir.Node) -> ir.Value | None:
    earlier = made_by(node.inputs[0], "Unsqueeze")
    if earlier is None or not all(is_constant(step.inputs[1]) for step in (earlier, node)):
        return None
    kept = [axis for axis in range(rank(node.outputs[0])) if axis not in unit_axes(node)]
    added = sorted([*unit_axes(node), *(kept[axis] for axis in unit_axes(earlier))])
    return b.Unsqueeze(earlier.inputs[0], added)


@rules.on("Transpose")
def transposes_around_unit_axes(b: Builder, node: ir.Node) -> ir.Value | None:
    unit = made_by(node.inputs[0], "Unsqueeze")
    first = made_by(unit.inputs[0], "Transpose") if unit else None
    if unit is None or first is None or not is_constant(unit.inputs[1]):
        return None
    sources, added = iter(transpose_perm(first)), unit_axes(unit)
    order = [-1 if axis in added else next(sources) for axis in range(rank(required(node)))]
    final = axes.permute(order, transpose_perm(node))
    if not axes.is_identity([axis for axis in final if axis >= 0]):
        return None
    return b.Unsqueeze(first.inputs[0], [place for place, axis in enumerate(final) if axis < 0])


@rules.on("Not")
def double_negation(b: Builder, node: ir.Node) -> ir.Value | None:
    earlier = made_by(node.inputs[0], "Not")
    return earlier.inputs[0] if earlier else None


@rules.on("Slice")
def whole_slice(b: Builder, node: ir.Node) -> ir.Value | None:
    return same_shape(b, node) if set(slice_steps(node) or [0]) == {1} else None  # type: ignore[return-value]


@rules.on("Resize")
def same_size(b: Builder, node: ir.Node) -> ir.Value | None:
    plan = Resizing.of(node)
    is_exact = plan and plan.coordinates in ("align_corners", "asymmetric", "half_pixel")
    return node.inputs[0] if plan and is_exact and set(plan.factors or ()) == {1} else None


@rules.on("Pad")
def no_padding(b: Builder, node: ir.Node) -> ir.Value | None:
    pairs = pad_pairs(node)
    return node.inputs[0] if pairs is not None and not any(map(any, pairs)) else None


@rules.on("AveragePool", "MaxPool")
def noop_ceil_mode(b: Builder, node: ir.Node) -> Results | None:
    """Drop a `ceil_mode` that adds no window. Before opset 22, onnx infers one too many for it."""
    if not attribute(node, "ceil_mode") or any(Window.of(node).overhang):
        return None
    return b.multi_like(node, len(node.outputs), *node.inputs, ceil_mode=None)


@rules.on("Concat")
def empty_parts(b: Builder, node: ir.Node) -> ir.Value | None:
    parts = [x for x in present(node) if dims(x)[attribute(node, "axis")] != 0] or present(node)[:1]
    if len(parts) == 1:
        return parts[0]
    return b.like(node, *parts) if len(parts) < len(node.inputs) else None


@rules.on("Concat")
def nested_parts(b: Builder, node: ir.Node) -> ir.Value | None:
    parts, count = [], rank(node.outputs[0])
    for x in present(node):
        inner = made_only_for(x, "Concat") if is_float(x) else None
        is_along = inner and (attribute(inner, "axis") - attribute(node, "axis")) % count == 0
        parts += present(inner) if inner and is_along else [x]
    return b.like(node, *parts) if len(parts) > len(node.inputs) else None


@rules.on("Exp")
def exp_of_zeros(b: Builder, node: ir.Node) -> ir.Value | None:
    """A flow that learns no scale multiplies by `exp(-zeros_like(x))`."""
    negation = made_by(node.inputs[0], "Neg")
    zeros = made_by((negation or node).inputs[0], "ConstantOfShape")
    if zeros is None or attribute(zeros, "value", 0) != 0:
        return None
    return b.like(zeros, *zeros.inputs, value=np.ones(1, dtype(required(node))))


@rules.on("LogSoftmax", "Softmax")
def shifted_scores(b: Builder, node: ir.Node) -> ir.Value | None:
    """Softmax subtracts the largest score by itself."""
    shift = made_only_for(node.inputs[0], "Sub")
    largest = made_by(shift.inputs[1], "ReduceMax") if shift else None
    if shift is None or largest is None or largest.inputs[0] is not shift.inputs[0]:
        return None
    axis = attribute(node, "axis", -1) % rank(required(node))
    is_own = attribute(largest, "keepdims", 1) and list(reduced_axes(largest) or ()) == [axis]
    return b.like(node, shift.inputs[0]) if is_own else None


@rules.on("Split")
def one_part(b: Builder, node: ir.Node) -> ir.Value | None:
    return node.inputs[0] if len(node.outputs) == 1 else None


@rules.on("Sum")
def pair_sum(b: Builder, node: ir.Node) -> ir.Value | None:
    return b.Add(*node.inputs) if len(node.inputs) == 2 else None


@rules.on("Add", "Sub", "Mul", "Div", "Pow")
def neutral_operand(b: Builder, node: ir.Node) -> ir.Value | None:
    neutral = 0 if kind(node) in ("Add", "Sub") else 1
    for index in (1, 0) if kind(node) in ("Add", "Mul") else (1,):
        x, other = required(node, 1 - index), required(node, index)
        if (filled := made_by(other, "ConstantOfShape")) and dims(other) == dims(x):
            is_neutral = attribute(filled, "value", 0) == neutral
        else:
            is_neutral = scalar(other) == neutral and not provenance.is_trained(other)
        if is_neutral and dims(x) == dims(node.outputs[0]):
            return x
    return None


def _merge_equal_weights(model: ir.Model) -> None:
    """Merge the copies of a shared weight, such as those made by transposing it for each layer."""
    firsts: dict[object, ir.Value] = {}
    for name, value in list(model.graph.initializers.items()):
        if (first := firsts.setdefault(weights.identity(value), value)) is not value:
            value.replace_all_uses_with(first)
            del model.graph.initializers[name]


def _merge_duplicates(model: ir.Model, graph: ir.Graph, seen: ChainMap[object, ir.Node]) -> bool:
    changed = False
    for node in graph:
        if bodies := subgraphs(node):
            for body in bodies:
                changed |= _merge_duplicates(model, body, seen.new_child())
        elif _is_mergeable(node):
            key = kind(node), tuple(map(_operand_key, node.inputs)), _settings(node)
            first = seen.setdefault(key, node)
            if first.graph is None:
                seen[key] = node
            elif first is not node:
                _share_scope(first, node)
                replace(Builder(model, node), node, first.outputs)
                changed = True
    return changed


def _share_scope(kept: ir.Node, dropped: ir.Node) -> None:
    """Move a node that now serves several modules, such as a mask, to their common parent."""
    origin, other = provenance.node_origin(kept), provenance.node_origin(dropped)
    pairs = zip(origin.scope, other.scope, strict=False)
    shared = (name for name, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))
    provenance.set_node_origin(kept, dataclasses.replace(origin, scope=tuple(shared)))


def _is_mergeable(node: ir.Node) -> bool:
    return (
        node.domain in ("", "irconv")
        and kind(node) not in _NEVER_MERGED
        and not attribute(node, "dropout")
        and not provenance.node_origin(node).behaviours
        and all(value.name for value in node.outputs)
    )


def _operand_key(value: ir.Value | None) -> object:
    """Equal scalars and sizes count as one operand. Equal weights do not: they train separately."""
    if value is None or not is_constant(value) or provenance.is_trained(value):
        return value
    if static_shape(value) == () or is_size_like(value) or _are_frequencies(value):
        return value.dtype, static_shape(value), array(value).tobytes()
    return value


def _are_frequencies(value: ir.Value) -> bool:
    """Whether it is one layer's unnamed copy of the frequencies of rotary embedding."""
    origin = provenance.weight_origin(value)
    is_unnamed = origin is None or is_made_up(origin.name)
    return is_unnamed and multiplies_positions(value)


def _settings(node: ir.Node) -> object:
    """Arrays are compared by their bytes, because their `repr` is rounded."""
    exact = {
        name: (item.dtype, item.shape, item.tobytes()) if isinstance(item, np.ndarray) else item
        for name, item in attributes(node).items()
    }
    return len(node.outputs), provenance.kink(node), repr(sorted(exact.items()))
