"""Adds nodes to a graph, with shapes inferred, constants folded and provenance kept."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from irconv.core import axes, dtypes, folding, provenance, weights, work_limits
from irconv.core.graph import Dim, attributes, dims, dtype, is_constant, kind, rank
from irconv.core.names import Namespace
from irconv.core.ops import operators, schemas
from irconv.core.shapes import elements
from irconv.core.shapes.inference import disconnect, infer_node
from irconv.core.shapes.symbols import ShapeError, may_be_empty

Operand = Any  # a value, None for an absent input, or a Python or numpy literal
END = np.iinfo(np.int64).max


def value_names(model: ir.Model) -> Namespace:
    """The names that the model's values have or had."""
    if "names" not in model.meta:
        taken = ir.convenience.create_value_mapping(model.graph)
        model.meta["names"] = Namespace(taken)
    return model.meta["names"]


class Builder:
    """`b.Add(x, 1)`, `b.Concat(x, y, axis=1)`: any standard operator, by its name.

    A literal takes the dtype of the inputs that share its type in the operator's schema; on its
    own it is int64, float32 or bool. An attribute that is None is left out.
    """

    def __init__(self, model: ir.Model, before: ir.Node, graph: ir.Graph | None = None) -> None:
        """New nodes go in front of `before`, or at the end of `graph`, and take its origin."""
        self.model, self.opset = model, model.opset_imports[""]
        self.origin = provenance.node_origin(before)
        self.created: list[ir.Node] = []
        self._before, self._graph = before, graph

    def __getattr__(self, operator: str) -> Callable[..., ir.Value]:
        if not operator[0].isupper():
            raise AttributeError(operator)
        return functools.partial(self.op, operator)

    def op(self, operator: str, /, *inputs: Operand, **settings: Any) -> ir.Value:
        """Add a node with one output. Use it where the name is no identifier or is computed."""
        return self.multi(operator, 1, *inputs, **settings)[0]

    def multi(
        self, operator: str, count: int, /, *inputs: Operand, **settings: Any
    ) -> list[ir.Value]:
        """Add a node with `count` outputs."""
        domain, _, op_type = operator.rpartition(".")
        values = self._operands(op_type, list(inputs))
        given = {
            name: _attribute(name, item) for name, item in settings.items() if item is not None
        }
        node = ir.node(op_type, values, given, domain=domain, num_outputs=count)
        for value in node.outputs:
            value.name = value_names(self.model).claim(f"{self.origin.name}/{op_type}")
        node.name = node.outputs[0].name
        provenance.set_node_origin(node, self.origin)
        with contextlib.suppress(ShapeError):  # it may be in a branch that never runs
            infer_node(self.model, node)
        budget = folding.Budget.of(self.model.graph, "rewrites")
        if (folded := budget.fold_made(node, self.opset) or known_sizes(node)) is not None:
            disconnect(node)
            return folded
        self._insert(node)
        return list(node.outputs)

    def like(self, node: ir.Node, *inputs: Operand, **changes: Any) -> ir.Value:
        """Add a copy of `node`, with its origin, on other inputs and with changed attributes."""
        return self.multi_like(node, 1, *inputs, **changes)[0]

    def multi_like(
        self, node: ir.Node, count: int, *inputs: Operand, **changes: Any
    ) -> list[ir.Value]:
        """As `like`, for a node with `count` outputs."""
        own, self.origin = self.origin, provenance.node_origin(node)
        results = self.multi(kind(node), count, *inputs, **(attributes(node) | changes))
        self.origin = own
        return results

    def constant(self, contents: Any, like: ir.Value | np.dtype | type | None = None) -> ir.Value:
        """A constant of the dtype of `like`."""
        if like is None and not isinstance(contents, np.ndarray | np.generic):
            guess = np.asarray(contents)
            if not guess.size or dtypes.is_signed(guess.dtype):
                like = np.int64
            elif dtypes.is_float(guess.dtype):
                like = np.float32
        element = dtype(like) if isinstance(like, ir.Value) else like
        with np.errstate(over="ignore"):
            return weights.from_array(np.asarray(contents, element))

    def adopt(self, value: ir.Value) -> ir.Value:
        """Register a new constant as an initializer. All constants live in the main graph."""
        if is_constant(value) and not value.is_initializer():
            value.name = value_names(self.model).claim(value.name or "constant")
            self.model.graph.register_initializer(value)
        return value

    def subgraph(
        self, inputs: Sequence[ir.Value], build: Callable[..., Sequence[ir.Value]]
    ) -> ir.Graph:
        """A branch or a loop's body: `build(builder, *inputs)` gives its outputs."""
        for value in inputs:
            value.name = value_names(self.model).claim(value.name or f"{self.origin.name}/state")
        graph = ir.Graph(inputs, [], nodes=[], name=value_names(self.model).claim("body"))
        inner = Builder(self.model, self._before, graph)
        inner.origin = self.origin
        results = build(inner, *inputs)
        graph.outputs.extend(inner.alias(value) for value in results)
        return graph

    def alias(self, value: ir.Value) -> ir.Value:
        """An Identity that is never folded: each output of a graph needs a node of its own."""
        node = ir.node("Identity", [value])
        node.name = node.outputs[0].name = value_names(self.model).claim(value.name or "constant")
        provenance.set_node_origin(node, self.origin)
        infer_node(self.model, node)
        self._insert(node)
        return node.outputs[0]

    def cast(self, x: ir.Value, like: ir.Value | np.dtype | type) -> ir.Value:
        """Cast `x` to the dtype of `like`, unless it already has it."""
        element = dtype(like) if isinstance(like, ir.Value) else np.dtype(like)
        return x if dtype(x) == element else self.Cast(x, to=ir.DataType.from_numpy(element))

    def size(self, x: ir.Value, axis: int) -> ir.Value:
        """The size of one axis, as a vector of one element."""
        axis %= rank(x)
        if isinstance(known := dims(x)[axis], int):
            return self.constant([known])
        return self.Shape(x, start=axis, end=axis + 1)

    def vector(self, *parts: Operand) -> ir.Value:
        """Concatenate ints, lists of ints and int64 vectors into one vector."""
        lists = [[part] if isinstance(part, int) else part for part in parts]
        return self.Concat(*lists, axis=0) if lists else self.constant([])

    def transpose(self, x: ir.Value, perm: Sequence[int]) -> ir.Value:
        """Transpose `x`, unless `perm` is the identity."""
        return x if axes.is_identity(perm) else self.Transpose(x, perm=perm)

    def slice(
        self, x: ir.Value, axis: int, start: Operand, end: Operand = END, step: int = 1
    ) -> ir.Value:
        """Slice one axis. `start` and `end` are ints or vectors of one element."""
        return self.Slice(x, self.vector(start), self.vector(end), [axis], [step])

    def pad(
        self, x: ir.Value, pairs: Sequence[tuple[Operand, Operand]], fill: Operand = None
    ) -> ir.Value:
        """Pad the last axes by (before, after) each: ints or vectors of one element."""
        before, after = zip(*[(0, 0)] * (rank(x) - len(pairs)), *pairs, strict=True)
        if all(isinstance(amount, int) and amount == 0 for amount in (*before, *after)):
            return x
        return self.Pad(x, self.vector(*before, *after), fill)

    def reshape(
        self, x: ir.Value, shape: Sequence[Dim], own: Sequence[Dim] | None = None
    ) -> ir.Value:
        """Reshape to symbolic sizes. `own` is the shape of `x`, if other symbols describe it."""
        own = dims(x) if own is None else tuple(own)
        assert can_reshape(own, shape)
        if tuple(shape) == own:
            return x
        if (fixed := fixed_target(own, shape)) is not None:
            return self.Reshape(x, fixed, allowzero=1 if 0 in shape else None)
        parts = [
            dim if isinstance(dim, int) else self.size(x, own.index(dim)) if dim in own else -1
            for dim in shape
        ]
        return self.Reshape(x, self.vector(*parts), allowzero=None if -1 in parts else 1)

    def stop_gradient_at(self, x: ir.Value, number: float) -> ir.Value:
        """`x`, with no gradient where it equals `number`. A product would let a NaN through."""
        return self.Where(self.Equal(x, number), number, x)

    def _operands(self, op_type: str, inputs: list[Operand]) -> list[ir.Value | None]:
        while inputs and inputs[-1] is None:
            inputs.pop()
        formal = schemas.input_types(op_type, self.opset)
        types = [formal[min(index, len(formal) - 1)] for index in range(len(inputs))]
        bound = {
            name: item
            for name, item in zip(types, inputs, strict=True)
            if isinstance(item, ir.Value) and item.dtype is not None
        }
        return [
            item
            if item is None or isinstance(item, ir.Value)
            else self.constant(item, bound.get(name))
            for name, item in zip(types, inputs, strict=True)
        ]

    def _insert(self, node: ir.Node) -> None:
        for value in filter(None, node.inputs):
            self.adopt(value)
        if node.domain == operators.DOMAIN:
            self.model.opset_imports[operators.DOMAIN] = 1
        if self._graph is None:
            self._before.prepend(node)
        else:
            self._graph.append(node)
        self.created.append(node)
        work_limits.check_rewrite(self.model, self.origin, len(self.created))


def _attribute(name: str, item: Any) -> Any:
    if isinstance(item, np.ndarray):
        return ir.tensor(item)
    if not isinstance(item, list | tuple | range):
        return item
    # onnx_ir is slow to find the type of a list.
    return ir.AttrInt64s(name, list(item)) if all(isinstance(i, int) for i in item) else list(item)


def known_sizes(node: ir.Node) -> list[ir.Value] | None:
    """The result of shape arithmetic as a constant, if no free size is left in it."""
    known = elements.elements(node.outputs[0])
    if known is None or not all(isinstance(item, int) for item in known.flat):
        return None
    return [weights.from_array(known.astype(dtype(node.outputs[0])))]


def fixed_target(before: Sequence[Dim], after: Sequence[Dim]) -> list[int] | None:
    """A constant `shape` for Reshape, if there is one: 0 for a copied size, -1 for the rest."""
    free = [axis for axis, dim in enumerate(after) if not isinstance(dim, int)]
    if free and 0 in after:
        return None
    target = [dim if isinstance(dim, int) else -1 for dim in after]
    copied = [axis for axis in free if axis < len(before) and before[axis] == after[axis]]
    for axis in copied:
        target[axis] = 0
    if -1 in target and any(may_be_empty(after[axis]) for axis in copied):
        return None  # -1 is undefined for an empty tensor
    return target if target.count(-1) <= 1 else None


def can_reshape(before: Sequence[Dim], after: Sequence[Dim]) -> bool:
    """Whether at most one size of `after` is neither fixed nor one of `before`."""
    return sum(not isinstance(dim, int) and dim not in before for dim in after) <= 1
