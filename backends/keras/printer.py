"""The printer of the functions that build Keras models."""

from __future__ import annotations

import ast
import re
from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir

from irconv.backends.keras import penalties, snippets, ties, variables
from irconv.backends.keras.script import Script
from irconv.backends.keras.updates import Updates
from irconv.backends.printer import literals, statements
from irconv.backends.printer.literals import call, tuple_of, unless
from irconv.backends.printer.nesting import Member, NestingPrinter, stored_tensor
from irconv.backends.printer.sizes import Size
from irconv.core import provenance, weights
from irconv.core.blocks import Block
from irconv.core.graph import array, dims, dtype, is_constant, is_float, made_by, present, rank
from irconv.core.names import layer_path
from irconv.core.ops.support import Table
from irconv.core.training import Kind

TABLE = Table()
lowering = TABLE.on

MOST_SPELLED_OUT = 16  # elements of a constant that stands in the source
LARGEST_EXACT = 2**24  # integer that float32 holds
_LAYER_CALLS = ("layers.", "channels_first(")  # each gets a line of its own
_FIXED_RANK = re.compile(r"layers\.(\w*Normalization|PReLU)\(")
_RUNTIME = re.compile(r"\bops\.shape\(|(?<![.\w])size\(")


def dtype_name(value: ir.Value) -> str:
    return repr(dtype(value).name)


def shape_of(value: ir.Value) -> str:
    return tuple_of(size if isinstance(size, int) else None for size in dims(value))


def specs(values: Sequence[ir.Value]) -> list[str]:
    return [f"({shape_of(value)}, {dtype_name(value)})" for value in values]


def _with_keywords(code: str, **keywords: object) -> str:
    """A call with more arguments."""
    more = call("", **keywords)[1:-1]
    return f"{code[:-1]}{', ' if more and code[-2] != '(' else ''}{more})"


def shares_weights(node: ir.Node) -> bool:
    held = [*present(node)[:2], *filter(provenance.is_trained, present(node)[2:])]
    return any(is_constant(value) and len(value.consumers()) > 1 for value in held)


class Printer(NestingPrinter):
    def __init__(
        self, script: Script, inputs: Sequence[ir.Value], names: Sequence[str] = ()
    ) -> None:
        super().__init__(TABLE, inputs, names)
        self.script = script
        self.absorbed: set[ir.Node] = set()  # activations that a layer has taken in
        self.updates = Updates()
        self._constants: dict[object, str] = {}
        self._layers: dict[object, str] = {}

    def for_block(self, block: Block, first_input: ir.Value) -> Printer:
        return Printer(self.script, [first_input])

    def __getitem__(self, value: ir.Value) -> str:
        if value not in self._variables and made_by(value, Kind.MODE):
            self.script.helpers[snippets.COMPUTED] = None
            self.script.classes["IsTraining"] = snippets.IS_TRAINING
            self.bind([value], call(call("IsTraining", *specs([value])), self[self.inputs[0]]))
        return super().__getitem__(value)

    def print_node(self, node: ir.Node) -> None:
        if node not in self.absorbed:
            super().print_node(node)

    def bind(self, values: Sequence[ir.Value], code: str, may_inline: bool = True) -> None:
        """An expression that reads sizes at run time moves into a layer class of its own."""
        code = self.resolved(code)
        if _RUNTIME.search(code) and not code.startswith("layers."):
            self.compute(values, code)
        else:
            super().bind(values, code, may_inline and not code.startswith(_LAYER_CALLS))

    def compute(self, values: Sequence[ir.Value], code: str, is_random: bool = False) -> None:
        """Bind the values to an expression that works on real tensors only."""
        tree = ast.parse(self.resolved(code), mode="eval")
        read = list(statements.variables(tree))
        arguments = list(dict.fromkeys(name.id for name in read)) or [self[self.inputs[0]]]
        parameters = [*"xyz", *(f"x{i}" for i in range(1, len(arguments)))][: len(arguments)]
        for name in read:
            name.id = parameters[arguments.index(name.id)]
        maker = values[0].producer()
        wanted = f"Computed{maker.op_type.removeprefix('ChannelsLast') if maker else 'Tensor'}"
        layer = self.script.computed_class(
            wanted, parameters, ast.unparse(literals.tidy(tree)), is_random
        )
        super().bind(values, call(call(layer, *specs(values)), *arguments), may_inline=False)

    def layer(self, x: ir.Value, name: str, /, *arguments: object, **settings: object) -> str:
        """A stock layer without weights, called on `x`."""
        return f"{self.stock(x, name, *arguments, **settings)}({self[x]})"

    def stock(self, like: ir.Value, name: str, /, *arguments: object, **settings: object) -> str:
        """A layer casts floats to float32 unless it is told their dtype."""
        element = unless(dtype_name(like), "'float32'") if is_float(like) else None
        return call(f"layers.{name}", *arguments, **settings, dtype=element)

    def is_loose(self, weight: ir.Value) -> bool:
        """Whether no stock layer may hold the weight, as `ties` explains."""
        return self.script.ties.is_loose(weight)

    def can_hold(self, weight: ir.Value, trains: bool) -> bool:
        """Whether a layer whose `trainable` is `trains` can have the weight as a variable."""
        agrees = self.script.training is None or variables.trains(weight) == trains
        return agrees and not self.is_loose(weight)

    def holding(
        self,
        node: ir.Node,
        usual: str,
        code: str,
        held: Mapping[str, ir.Value | None],
        trains: bool | None = None,
    ) -> str:
        """The layer that `code` makes. `held` has its weights in Keras's order and by their roles.

        It trains if its first weight does, unless `trains` says otherwise.
        """
        if not (stored := {role: weight for role, weight in held.items() if weight is not None}):
            return code
        code = _with_keywords(code, **self.script.layer_settings(stored, trains))
        return self.named(node, usual, code, list(stored.values()))

    def named(self, node: ir.Node, usual: str, code: str, held: Sequence[ir.Value]) -> str:
        """The layer with its name. Nodes that share their weights and settings share the layer."""
        # Such a layer takes only the rank that it was built for.
        fixed_rank = rank(present(node)[0]) if _FIXED_RANK.match(code) else None
        identity = code, fixed_rank, *map(weights.identity, held)
        if identity not in self._layers:
            self.script.ties.hold(held)
            by_place = {str(index): weight for index, weight in enumerate(held)}
            name = self.add_member(Member(layer_path(node), usual, weights=by_place))
            code = _with_keywords(code, name=name)
            if not shares_weights(node):
                return code
            self._layers[identity] = self.let(code, may_inline=False)
            self.body.hint(self._layers[identity], usual)
        return self._layers[identity]

    def with_last_size(self, x: ir.Value, size: object) -> str:
        """A layer makes its weights by its input's last size, which Keras may not know."""
        if isinstance(dims(x)[-1], int):
            return self[x]
        if rank(x) == 2:
            return self.layer(x, "Reshape", f"({size},)")
        known = ir.Value(type=x.type, shape=ir.Shape([*dims(x)[:-1], size]))  # type: ignore[list-item]
        sizes = tuple_of([*(self.size(x, axis) for axis in range(rank(x) - 1)), size])
        self.compute([known], f"ops.reshape({self[x]}, {sizes})")
        return self[known]

    def smaller(self, a: object, b: object) -> Size:
        return Size(f"ops.minimum({a}, {b})")

    def constant(self, value: ir.Value) -> str:
        """A symbolic tensor. `operand` is shorter, where another operand is symbolic."""
        key = weights.identity(value) if provenance.is_trained(value) else value
        if key not in self._constants:
            self._constants[key] = (
                self._view(value) if self.is_loose(value) else self._stored(value)
            )
        return self._constants[key]

    def _view(self, value: ir.Value) -> str:
        """A loose weight, from the variable that has it in the source's form."""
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
        if 0 in shape or (
            not is_float(value) and np.abs(array(value).astype(float)).max() > LARGEST_EXACT
        ):
            listed = call("np.array", literals.nested(array(value)), dtype_name(value))
            made = ir.Value(type=value.type, shape=value.shape)
            self.compute([made], f"ops.convert_to_tensor({listed}.reshape({shape}))")
            return self[made]
        is_plain = not provenance.is_trained(value) and not provenance.is_learned(value)
        if self.script.training is not None and is_plain and np.prod(shape) <= MOST_SPELLED_OUT:
            self.script.helpers[snippets.NUMPY_TENSOR] = None
            element = unless(dtype_name(value), "'float32'")
            listed = literals.nested(array(value))
            return self.let(call("numpy_tensor", self[self.inputs[0]], listed, element))
        return self._weight(value, value)

    def _weight(self, value: ir.Value, used: ir.Value) -> str:
        """A variable of no layer. `used` is the form of it that the graph reads."""
        is_shaped = not all(penalty.is_elementwise for penalty in penalties.of(value))
        held = value if is_shaped else weights.reshape(value, [1, -1])
        usual = snippets.WEIGHT if self.script.training is None else snippets.TRAINABLE_WEIGHT
        self.script.helpers[snippets.SHAPED_WEIGHT if is_shaped else usual] = None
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
        """A tensor that is passed beside a symbolic one."""
        is_variable = provenance.is_learned(value) or provenance.is_trained(value)
        if not is_constant(value) or is_variable or rank(value) == 0:
            return self[value]
        if not 0 < np.prod(weights.shape_of(value)) <= MOST_SPELLED_OUT:
            return self[value]
        return call("np.array", literals.nested(array(value)), dtype_name(value))

    def operands(self, *values: ir.Value) -> list[str]:
        """A Python number is exact only beside the dtypes that Keras takes it for."""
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
        return {0: items[0], 1: stacked}.get(
            rank(value), f"ops.reshape({stacked}, {elements.shape})"
        )

    def axis_size(self, tensor: str, axis: int) -> str:
        return f"ops.shape({tensor})[{axis}]"

    def element(self, tensor: str) -> str:
        self.script.helpers[snippets.SIZE] = None
        return f"size({tensor})"
