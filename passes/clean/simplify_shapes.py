"""Replace shape arithmetic by what symbolic shapes already say.

y = Reshape(x: [N, 4, 5], Concat(Shape(x)[:1], [-1]))   ->  y = Reshape(x, [0, 20])
y = Where(Equal(s, -1), 1, s), with s = Shape(x)        ->  y = s
y = Reshape(Transpose(Reshape(x, merged)), split)       ->  y = Transpose(x)
y = Add(x, Expand(m, Shape(x)))                         ->  y = Add(x, m)
y = Greater(Shape(x)[1], 1), given L > 1                ->  y = true
"""

from __future__ import annotations

import functools

import numpy as np
import onnx_ir as ir

from irconv.core import axes
from irconv.core.builder import Builder, fixed_target
from irconv.core.graph import (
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
    reduced_axes,
    required,
    scalar,
    transpose_perm,
    walk,
)
from irconv.core.ops import families
from irconv.core.rewriting import Rules, attempt
from irconv.core.shapes import elements
from irconv.core.shapes.sizes import propagate
from irconv.core.shapes.symbols import Symbols, expression, is_minted, may_be_empty
from irconv.passes.clean import (
    clean_up,
    fold_constants,
    simplify_assignments,
    simplify_indexing,
    simplify_masks,
)
from irconv.passes.idioms import positions
from irconv.passes.layout.reshapes import groups_of
from irconv.passes.registry import Goal, Position, graph_pass

rules = Rules()


@graph_pass("simplify-shapes", "Replace shape arithmetic by constants", position=Position.ANYWHERE)
def run(model: ir.Model, goal: Goal) -> bool:
    """CastLike, ReduceProd and comparisons hide constants, so folding repeats after the rules."""
    hiding = any(kind(node) in ("CastLike", "ReduceProd") for node in walk(model.graph))
    has_masks = simplify_masks.rules.apply(model)
    hiding = hiding or has_masks or bool(Symbols.of(model).assumptions)
    is_rebuilt = _rebuild_shape_arithmetic(model)
    again = changed = is_rebuilt | has_masks | rules.apply(model)
    while (hiding or is_rebuilt) and again:
        again = fold_constants.run(model, goal) | _rebuild_shape_arithmetic(model)
        again |= simplify_masks.rules.apply(model) | rules.apply(model)
    changed |= simplify_indexing.rules.apply(model)
    return simplify_assignments.rules.apply(model) | changed


def _rebuild_shape_arithmetic(model: ir.Model) -> bool:
    """Rebuild shape arithmetic whose result is now better known, so that its readers benefit."""
    changed = False
    for node in walk(model.graph):
        known = elements.as_dims(node.outputs[0])
        fold_constants.try_infer(model, node)
        if known is not None and any(map(is_minted, known)):
            propagate(node, Symbols.of(model))
            if elements.as_dims(node.outputs[0]) != known:
                changed |= attempt(model, node, lambda b, old: b.like(old, *old.inputs))
    return changed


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
def constant_condition(b: Builder, node: ir.Node) -> ir.Value | None:
    condition = constant(node.inputs[0])
    if condition is None or condition.any() != condition.all():
        return None
    chosen = required(node, 1 if condition.all() else 2)
    return chosen if dims(chosen) == dims(node.outputs[0]) else None


@rules.on("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual")
def constant_comparison(b: Builder, node: ir.Node) -> ir.Value | None:
    """Fold a comparison of sizes that the model's conditions decide. An If on it then folds too."""
    known = Symbols.of(b.model).assumptions
    if not known and (kind(node), scalar(node.inputs[1])) != ("Less", 0):
        return None
    sides = [elements.as_dims(value) or [] for value in node.inputs]
    if any(len(side) != 1 or may_be_empty(side[0]) for side in sides):
        return None
    left, right = (expression(side[0]) for side in sides)
    gap = right - left if kind(node).startswith("Less") else left - right
    if kind(node) == "Equal":
        holds = known.is_nonnegative(gap) and known.is_nonnegative(-gap)
        fails = known.is_nonnegative(gap - 1) or known.is_nonnegative(-gap - 1)
    else:
        gap -= 0 if kind(node).endswith("OrEqual") else 1
        holds, fails = known.is_nonnegative(gap), known.is_nonnegative(-gap - 1)
    return b.constant(np.full([1] * rank(node.outputs[0]), holds)) if holds or fails else None


@rules.on("Abs", "Max", "Min")
def decided_extreme(b: Builder, node: ir.Node) -> ir.Value | None:
    """The operand that is the result at every size, as a remainder is in `max(H % 2, 0)`."""
    y, known = node.outputs[0], elements.as_dims(node.outputs[0])
    equal = (x for x in present(node) if dims(x) == dims(y) and elements.as_dims(x) == known)
    return next(equal, None) if known else None


rules.on("CastLike")(clean_up.cast_like)


@rules.on("ReduceProd")
def product_of_sizes(b: Builder, node: ir.Node) -> ir.Value | None:
    """Use pairwise Mul, which shape inference and the source printers can follow."""
    x, known = required(node), elements.as_dims(node.inputs[0])
    if known is None or rank(x) != 1 or reduced_axes(node) != [0]:
        return None
    product = functools.reduce(b.Mul, (b.slice(x, 0, i, i + 1) for i in range(len(known))))
    return product if attribute(node, "keepdims", 1) else b.Squeeze(product, [0])


@rules.on("Reshape", "Squeeze")
def around_transpose(b: Builder, node: ir.Node) -> ir.Value | None:
    """Drop reshapes that merge or add axes only for a Transpose, and are undone after it."""
    transpose = made_only_for(node.inputs[0], "Transpose")
    first = made_by(transpose.inputs[0], "Reshape", "Unsqueeze") if transpose else None
    if transpose is None or first is None or not is_ranked(first):
        return None
    x, between, shape = required(first), dims(required(node)), dims(node.outputs[0])
    groups = groups_of(between, shape)
    if 0 in between or any(len(own) != 1 or not parts for own, parts in groups):
        return None
    places = sorted(groups, key=lambda group: transpose_perm(transpose)[group[0][0]])
    order = [axis for _, parts in places for axis in parts]
    if len(order) + shape.count(1) != len(shape):
        return None
    wanted = axes.permute(shape, order)
    if len(shape) == rank(x) and wanted == tuple(size for size in dims(x) if size != 1):
        moved, units = iter(order), (axis for axis, size in enumerate(shape) if size == 1)
        return b.transpose(x, axes.inverse([next(units if s == 1 else moved) for s in dims(x)]))
    merged = any(len(own) > 1 for own, _ in groups_of(dims(x), dims(first.outputs[0])))
    if merged and 1 not in shape and fixed_target(dims(x), wanted) is not None:
        return b.transpose(b.reshape(x, wanted), axes.inverse(order))
    return None


@rules.on("Transpose")
def transposes_around_reshape(b: Builder, node: ir.Node) -> ir.Value | None:
    """A map that is flattened channels first, only to be put channels last again, is reshaped."""
    reshape = made_only_for(node.inputs[0], "Reshape")
    first = made_only_for(reshape.inputs[0], "Transpose") if reshape else None
    if reshape is None or first is None or not is_ranked(first):
        return None
    x, before, after = required(first), dims(required(reshape)), dims(required(node))
    if 0 in before or fixed_target(dims(x), dims(node.outputs[0])) is None:
        return None
    groups = sorted(groups_of(before, after), key=lambda group: transpose_perm(first)[group[0][0]])
    stored = [transpose_perm(first)[axis] for own, _ in groups for axis in own]
    wanted = [axis for axis in transpose_perm(node) if after[axis] != 1]
    is_undone = stored == sorted(stored) and wanted == [a for _, new in groups for a in new]
    return b.reshape(x, dims(node.outputs[0])) if is_undone else None


@rules.on("And", "Or")
def neutral_mask(b: Builder, node: ir.Node) -> ir.Value | None:
    for x, other in (present(node), present(node)[::-1]):
        found = positions.formula(other) if dims(x) == dims(node.outputs[0]) else None
        if found and found.uniform_value == (kind(node) == "And"):
            return x
    return None


@rules.on(*families.BROADCASTING - {"PRelu"})
def expanded_operand(b: Builder, node: ir.Node) -> ir.Value | None:
    """Drop an Expand if broadcasting with the other operands gives the same sizes."""
    for index, value in enumerate(present(node)):
        if (expand := made_by(value, "Expand")) and is_ranked(expand):
            inputs = [*present(node)[:index], required(expand), *present(node)[index + 1 :]]
            brought = {place for x in inputs for place in enumerate(dims(x)[::-1])}
            needed = {place for place in enumerate(dims(value)[::-1]) if place[1] != 1}
            if needed <= brought and rank(value) <= max(map(rank, inputs)):
                return b.like(node, *inputs)
    return None


@rules.on("Shape")
def sizes_of_first_input(b: Builder, node: ir.Node) -> ir.Value | None:
    """Where conditions make the sizes of two inputs equal, all tensors have the first one's."""
    x = required(node)
    own = dims(x)[attribute(node, "start") : attribute(node, "end")]
    sizes = tuple(map(Symbols.of(b.model).simplified, own)) if x.is_graph_input() else own
    is_renamed = sizes != own and [*map(type, sizes)] == [*map(type, own)]
    return simplify_indexing.input_sizes(b, sizes) if is_renamed else None


@rules.on("Shape")
def sizes_of_inputs(b: Builder, node: ir.Node) -> ir.Value | None:
    """Where a tensor is computed only for its shape, read the sizes from earlier tensors."""
    x = required(node)
    measured = all(kind(reader) == "Shape" for reader in x.consumers())
    if x.producer() is None or x.is_graph_output() or not measured:
        return None
    sizes = dims(x)[attribute(node, "start") : attribute(node, "end")]
    operands = present(x.producer())  # type: ignore[arg-type]
    return simplify_indexing.input_sizes(b, sizes, operands)
