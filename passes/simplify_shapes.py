"""Replace shape arithmetic by what symbolic shapes already say.

y = Reshape(x: [N, 4, 5], Concat(Shape(x)[:1], [-1]))   ->  y = Reshape(x, [0, 20])
y = Where(Equal(s, -1), 1, s), with s = Shape(x)        ->  y = s
y = Reshape(Transpose(Reshape(x, merged)), split)       ->  y = Transpose(x)
y = x[Range(N)[:, None, None], Range(L)[None, None, :]] ->  y = Unsqueeze(x, 1)
y = Add(x, Expand(m, Shape(x)))                         ->  y = Add(x, m)
"""

from __future__ import annotations

import onnx_ir as ir

from irconv.core import axes, families
from irconv.core.builder import Builder, fixed_target
from irconv.core.graph import (
    array,
    attribute,
    constant,
    dims,
    is_constant,
    is_ranked,
    kind,
    made_by,
    made_only_for,
    present,
    rank,
    required,
    transpose_perm,
)
from irconv.core.rewriting import Rules
from irconv.core.shapes import elements
from irconv.passes.idioms import positions
from irconv.passes.layout.reshapes import groups_of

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


@rules.on("Reshape")
def around_transpose(b: Builder, node: ir.Node) -> ir.Value | None:
    """Axes that are merged only to be transposed as one, and then split again."""
    transpose = made_only_for(node.inputs[0], "Transpose")
    merge = made_by(transpose.inputs[0], "Reshape") if transpose else None
    if transpose is None or merge is None or not is_ranked(merge):
        return None
    x, merged = required(merge), dims(merge.outputs[0])
    if rank(x) <= len(merged) or 0 in merged:
        return None
    groups = groups_of(dims(x), merged)
    if any(len(theirs) != 1 for _, theirs in groups):
        return None
    members = {theirs[0]: own for own, theirs in groups}
    order = [axis for place in transpose_perm(transpose) for axis in members.get(place, ())]
    shape = dims(node.outputs[0])
    if len(shape) != rank(x) or list(axes.permute(dims(x), order)) != [s for s in shape if s != 1]:
        return None
    moved, units = iter(order), (axis for axis in range(rank(x)) if axis not in order)
    return b.transpose(x, [next(units if size == 1 else moved) for size in shape])


@rules.on("GatherND")
def every_element(b: Builder, node: ir.Node) -> ir.Value | None:
    """Indices that count through each axis in turn take the tensor as it is."""
    x, indices, shape = required(node), required(node, 1), dims(node.outputs[0])
    if attribute(node, "batch_dims") or dims(indices)[-1] != rank(x):
        return None
    if is_constant(indices):
        columns = [positions.of_array(array(indices)[..., i]) for i in range(rank(x))]
    elif (join := made_by(indices, "Concat")) and attribute(join, "axis") in (-1, len(shape)):
        columns = [positions.formula(part) for part in present(join)]
    else:
        return None
    long = [axis for axis, size in enumerate(shape) if size != 1]
    if len(columns) != rank(x) or [shape[i] for i in long] != [s for s in dims(x) if s != 1]:
        return None
    counted = iter(long)
    for column, size in zip(columns, dims(x), strict=True):
        own = None if size == 1 else next(counted)
        if column is None or column.sides or column.offset != 0:
            return None
        if any(slope != (axis == own) for axis, slope in enumerate(column.slopes)):
            return None
    return b.Unsqueeze(b.Squeeze(x, _units(x)) if _units(x) else x, _units(node.outputs[0]))


def _units(value: ir.Value) -> list[int]:
    return [axis for axis, size in enumerate(dims(value)) if size == 1]


@rules.on("And", "Or")
def settled_operand(b: Builder, node: ir.Node) -> ir.Value | None:
    for x, other in (present(node), present(node)[::-1]):
        found = positions.formula(other) if dims(x) == dims(node.outputs[0]) else None
        if found and found.everywhere == (kind(node) == "And"):
            return x
    return None


@rules.on(*families.BROADCASTING - {"PRelu"})
def expanded_operand(b: Builder, node: ir.Node) -> ir.Value | None:
    """An operand need not be expanded to sizes that the others bring."""
    for index, value in enumerate(present(node)):
        if (expand := made_by(value, "Expand")) and is_ranked(expand):
            inputs = [*present(node)[:index], required(expand), *present(node)[index + 1 :]]
            brought = {place for x in inputs for place in enumerate(dims(x)[::-1])}
            needed = {place for place in enumerate(dims(value)[::-1]) if place[1] != 1}
            if needed <= brought and rank(value) <= max(map(rank, inputs)):
                return b.like(node, *inputs)
    return None


@rules.on("Shape")
def sizes_of_inputs(b: Builder, node: ir.Node) -> ir.Value | None:
    """A tensor need not be computed only to be measured."""
    x = required(node)
    measured = all(kind(reader) == "Shape" for reader in x.consumers())
    if x.producer() is None or x.is_graph_output() or not measured:
        return None
    ranked = [value for value in b.model.graph.inputs if value.shape is not None]
    places = {size: (value, i) for value in ranked[::-1] for i, size in enumerate(dims(value))}
    asked = dims(x)[attribute(node, "start") : attribute(node, "end")]
    if not all(isinstance(size, int) or size in places for size in asked):
        return None
    return b.vector(*(size if isinstance(size, int) else b.size(*places[size]) for size in asked))
