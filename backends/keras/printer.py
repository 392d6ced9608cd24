"""Prints the functions that build Keras models, and collects their layers and weights."""

from __future__ import annotations

import ast
from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir

from irconv.backends import parameters
from irconv.backends.keras import computed, penalties, snippets, ties
from irconv.backends.keras.script import Script
from irconv.backends.keras.updates import UpdateOrder
from irconv.backends.printer import calls, statements, trees
from irconv.backends.printer.calls import Call, call, tuple_of, unless
from irconv.backends.printer.nesting import Member, NestingPrinter, Routine, stored_tensor
from irconv.backends.printer.statements import Statement
from irconv.core import provenance, weights
from irconv.core.blocks import Block
from irconv.core.graph import (
    array,
    dims,
    dtype,
    is_constant,
    is_float,
    made_by,
    present,
    rank,
    scalar,
)
from irconv.core.names import layer_path
from irconv.core.ops.support import Table
from irconv.core.training import Kind

TABLE = Table()
lowering = TABLE.on

LARGEST_LITERAL = 16  # elements of a constant that is written as a literal
LARGEST_EXACT = 2**24  # float32 holds every integer up to this
_FIXED_RANK = "Normalization", "PReLU"  # the endings of layers that are built for one rank
_SIZE_READERS = {"ops.shape", "size"}  # functions that need real tensors, not symbolic ones


def dtype_name(value: ir.Value) -> str:
    """The value's dtype as a string literal."""
    return repr(dtype(value).name)


def shares_weights(node: ir.Node) -> bool:
    """Whether another node reads one of this node's weights."""
    held = [*present(node)[:2], *filter(provenance.is_trained, present(node)[2:])]
    return any(is_constant(value) and len(value.consumers()) > 1 for value in held)


class Printer(NestingPrinter):
    """Prints one block or model. The Keras lowerings get it as `p`."""

    extreme_call = "ops.{}imum"
    largest_size = 2**31 - 1  # TensorFlow's shapes are int32

    def __init__(
        self, script: Script, inputs: Sequence[ir.Value], names: Sequence[str] = ()
    ) -> None:
        super().__init__(TABLE, inputs, names)
        self.script = script
        self.absorbed: set[ir.Node] = set()  # nodes that were fused into an earlier layer
        self.updates = UpdateOrder()
        self._constants: dict[object, str] = {}
        self._layers: dict[object, str] = {}
        self._needs: dict[Statement, computed.Need] = {}

    def for_block(self, block: Block, first_input: ir.Value) -> Printer:
        return Printer(self.script, [first_input])

    def __getitem__(self, value: ir.Value) -> str:
        if value not in self._variables and made_by(value, Kind.MODE):
            self.script.helpers[snippets.COMPUTED] = None
            self.script.classes["IsTraining"] = snippets.IS_TRAINING
            self.bind(
                [value], call(call("IsTraining", *computed.spec(value)), self[self.inputs[0]])
            )
        return super().__getitem__(value)

    def print_node(self, node: ir.Node) -> None:
        if node not in self.absorbed:
            super().print_node(node)

    def bind(self, values: Sequence[ir.Value], code: str, may_inline: bool = True) -> None:
        """Bind as usual, but move code that reads sizes at run time into a custom layer."""
        tree = trees.parsed(code := self.resolved(code))
        called = {ast.unparse(node.func) for node in ast.walk(tree) if isinstance(node, ast.Call)}
        start = trees.first_name(tree)
        if called & _SIZE_READERS and start != "layers":
            self.compute(values, code)
        else:  # a layer's call gets a line of its own
            super().bind(values, code, may_inline and start not in ("layers", "channels_first"))

    def compute(self, values: Sequence[ir.Value], code: str, is_random: bool = False) -> None:
        """Bind the values to a custom layer, for code that does not work on symbolic tensors."""
        code = self.resolved(code)
        is_constant_code = not any(statements.variables(trees.parsed(code)))
        need = computed.Need(is_random, self[self.inputs[0]] if is_constant_code else "")
        super().bind(values, code, may_inline=False)
        self._needs[self.body.statements[-1]] = need

    def routine(self, block: Block, member: Member | None = None) -> Routine:
        found = super().routine(block, member)
        computed.make_layers(found, self._needs, self.script)
        return found

    def shaped_like(self, y: ir.Value) -> ir.Value | None:
        """A tensor at hand that has the shape of `y`, to make `y` from without a custom layer."""
        near = (*self.inputs, *reversed(self._variables))
        return next(
            (x for x in near if x.shape is not None and rank(y) and dims(x) == dims(y)), None
        )

    def helper(self, name: str) -> str:
        """Request a function from `snippets.FUNCTIONS` for the file, and return its name."""
        self.script.helpers[snippets.FUNCTIONS[name]] = None
        return name

    def layer(self, x: ir.Value, name: str, /, *arguments: object, **settings: object) -> str:
        """A stock layer without weights, called on `x`."""
        return f"{self.stock(x, name, *arguments, **settings)}({self[x]})"

    def stock(self, like: ir.Value, name: str, /, *arguments: object, **settings: object) -> Call:
        """Create a stock layer in the dtype of `like`. By default it would cast to float32."""
        element = unless(dtype_name(like), "'float32'") if is_float(like) else None
        return call(f"layers.{name}", *arguments, **settings, dtype=element)

    def is_standalone(self, weight: ir.Value) -> bool:
        """Whether the weight must be a variable outside any stock layer. See `ties`."""
        return self.script.ties.is_standalone(weight)

    def can_hold(self, weight: ir.Value, trains: bool) -> bool:
        """Whether a layer whose `trainable` is `trains` can have the weight as a variable."""
        agrees = self.script.training is None or parameters.trains(weight) == trains
        return agrees and not self.is_standalone(weight)

    def with_weights(
        self,
        node: ir.Node,
        default_name: str,
        code: Call,
        held: Mapping[str, ir.Value | None],
        trains: bool | None = None,
    ) -> str:
        """Give the layer `code` its weights. `held` maps roles to weights, in Keras's order.

        The layer is trainable if its first weight is, unless `trains` says otherwise.
        """
        if not (stored := {role: weight for role, weight in held.items() if weight is not None}):
            return code
        code = code.with_keywords(**self.script.layer_settings(stored, trains))
        return self.named(node, default_name, code, list(stored.values()))

    def named(self, node: ir.Node, default_name: str, code: Call, held: Sequence[ir.Value]) -> str:
        """Name the layer. Nodes with the same weights and settings share one layer."""
        fixed_rank = rank(present(node)[0]) if code.function.endswith(_FIXED_RANK) else None
        identity = code, fixed_rank, *map(weights.identity, held)
        if identity not in self._layers:
            self.script.ties.hold(held)
            by_place = {str(index): weight for index, weight in enumerate(held)}
            name = self.add_member(Member(layer_path(node), default_name, weights=by_place))
            code = code.with_keywords(name=name)
            if not shares_weights(node):
                return code
            self._layers[identity] = self.let(code, may_inline=False)
            self.body.hint(self._layers[identity], default_name)
        return self._layers[identity]

    def with_last_size(self, x: ir.Value, size: object) -> str:
        """The code of `x` with a static last size, which a layer needs to build its weights."""
        if isinstance(dims(x)[-1], int):
            return self[x]
        if rank(x) == 2:
            return self.layer(x, "Reshape", f"({size},)")
        known = ir.Value(type=x.type, shape=ir.Shape([*dims(x)[:-1], size]))  # type: ignore[list-item]
        sizes = tuple_of([*(self.size(x, axis) for axis in range(rank(x) - 1)), size])
        self.compute([known], f"ops.reshape({self[x]}, {sizes})")
        return self[known]

    def is_number(self, value: ir.Value) -> bool:
        """TensorFlow caches the tensors of literals, and takes -0.0 for a 0.0 that it has seen."""
        return super().is_number(value) and str(scalar(value)) != "-0.0"

    def constant(self, value: ir.Value) -> str:
        """A constant as a symbolic tensor. Beside a symbolic operand, `operand` is shorter."""
        key = weights.identity(value) if provenance.is_trained(value) else value
        if key not in self._constants:
            make = self._view if self.is_standalone(value) else self._stored
            self._constants[key] = make(value)
        return self._constants[key]

    def _view(self, value: ir.Value) -> str:
        """Transpose or reshape a standalone weight from the source's layout to this one."""
        base = self.script.ties.base(value)
        if (key := weights.identity(base)) not in self._constants:
            self._constants[key] = self._variables.get(base) or self._weight(base, value)
        if not ties.views(value):
            return self._constants[key]
        code = self._constants[key]
        for step, detail in ties.views(value):
            code = call(f"ops.{step}", code, tuple_of(detail if step == "transpose" else detail[1]))
        return self.let(code)

    def _stored(self, value: ir.Value) -> str:
        shape = weights.shape_of(value)
        is_integral = 0 not in shape and not is_float(value)
        if 0 in shape or (is_integral and np.abs(array(value).astype(float)).max() > LARGEST_EXACT):
            listed = call("np.array", calls.array_literal(array(value)), dtype_name(value))
            made = ir.Value(type=value.type, shape=value.shape)
            self.compute([made], f"ops.convert_to_tensor({listed}.reshape({shape}))")
            return self[made]
        is_plain = not provenance.is_trained(value) and not provenance.is_learned(value)
        if self.script.training is not None and is_plain and np.prod(shape) <= LARGEST_LITERAL:
            self.script.helpers[snippets.NUMPY_TENSOR] = None
            element = unless(dtype_name(value), "'float32'")
            numbers = calls.array_literal(array(value))
            return self.let(call("numpy_tensor", self[self.inputs[0]], numbers, element))
        return self._weight(value, value)

    def _weight(self, value: ir.Value, used: ir.Value) -> str:
        """Create a variable outside any stock layer. `used` is the layout that the graph reads."""
        is_shaped = not all(penalty.is_elementwise for penalty in penalties.of(value))
        held = value if is_shaped else weights.reshape(value, [1, -1])
        plain = snippets.WEIGHT if self.script.training is None else snippets.TRAINABLE_WEIGHT
        self.script.helpers[snippets.SHAPED_WEIGHT if is_shaped else plain] = None
        self.script.ties.hold([value])
        code = call(
            "shaped_weight" if is_shaped else "weight",
            self[self.inputs[0]],
            self.add_member(stored_tensor(used, weights={"": held})),
            weights.shape_of(value),
            unless(dtype_name(value), "'float32'"),
            **self.script.weight_settings(held, used),
        )
        return self.let(code, may_inline=False)

    def operand(self, value: ir.Value) -> str:
        """The code of a tensor beside a symbolic one, where a small constant can be an array."""
        is_variable = provenance.is_learned(value) or provenance.is_trained(value)
        is_literal = is_constant(value) and not is_variable and rank(value) > 0
        if not is_literal or not 0 < np.prod(weights.shape_of(value)) <= LARGEST_LITERAL:
            return self[value]
        contents = array(value)
        if contents.size == 1 or contents.shape[-1] > 1:
            return call("np.array", calls.array_literal(contents), dtype_name(value))
        flat = call("np.array", calls.array_literal(contents.ravel()), dtype_name(value))
        return call(f"{flat}.reshape", *contents.shape)

    def operands(self, *values: ir.Value) -> list[str]:
        """Use Python numbers only for the dtypes that Keras converts them to exactly."""
        symbolic = [value for value in values if not is_constant(value)] or [max(values, key=rank)]
        most = max(map(rank, symbolic))

        def code(value: ir.Value) -> str:
            if value in symbolic:
                return self[value]
            if not self.is_number(value) or rank(value) > most:
                return self.operand(value)
            if dtype(value).name in ("float32", "int32", "int64"):
                return self.number(value)
            return self.operand(weights.reshape(value, [1]) if most else value)

        return [code(value) for value in values]

    def tensor_of_sizes(self, value: ir.Value, elements: np.ndarray) -> str:
        items = [f"ops.cast({item}, {dtype_name(value)})" for item in elements.flat]
        stacked = f"ops.stack([{', '.join(items)}])"
        reshaped = f"ops.reshape({stacked}, {elements.shape})"
        return {0: items[0], 1: stacked}.get(rank(value), reshaped)

    def axis_size(self, tensor: str, axis: int) -> str:
        return f"ops.shape({tensor})[{axis}]"

    def element(self, tensor: str) -> str:
        self.script.helpers[snippets.SIZE] = None
        return f"size({tensor})"
