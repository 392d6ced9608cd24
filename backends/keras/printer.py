"""The file being written, and the printer of its functions."""

from __future__ import annotations

import ast
import re
from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from irconv.backends.keras import snippets
from irconv.backends.printer import literals, statements
from irconv.backends.printer.function import RESERVED
from irconv.backends.printer.literals import call, tuple_of, unless
from irconv.backends.printer.nesting import Member, NestingPrinter, Routine, stored_tensor
from irconv.backends.printer.sizes import Size
from irconv.core import provenance, weights
from irconv.core.blocks import Block
from irconv.core.graph import array, dims, dtype, is_constant, is_float, present, rank
from irconv.core.names import Namespace, layer_path
from irconv.core.support import Table

TABLE = Table()
lowering = TABLE.on

MOST_SPELLED_OUT = 16  # elements of a constant that stands in the source
LARGEST_EXACT = 2**24  # integer that float32 holds
_LAYER_CALLS = ("layers.", "channels_first(")  # each gets a line of its own
_RUNTIME = re.compile(r"\bops\.shape\(|(?<![.\w])size\(")


def dtype_name(value: ir.Value) -> str:
    return repr(dtype(value).name)


def shape_of(value: ir.Value) -> str:
    return tuple_of(size if isinstance(size, int) else None for size in dims(value))


def specs(values: Sequence[ir.Value]) -> list[str]:
    return [f"({shape_of(value)}, {dtype_name(value)})" for value in values]


def shares_weights(node: ir.Node) -> bool:
    return any(is_constant(value) and len(value.consumers()) > 1 for value in present(node)[:2])


class Script:
    def __init__(self, is_automatic: Callable[[str], bool]) -> None:
        """`is_automatic` tells the names that Keras may give to an operation of its own accord."""
        self.helpers: dict[str, None] = {}
        self.classes: dict[str, str] = {}  # the source of each registered layer class, by name
        self.models: dict[str, Routine] = {}  # the functions that each build a model, by name
        self.definitions = Namespace([*RESERVED, "build", "load", "name"])
        self.is_eager = False
        self._is_automatic, self.layers = is_automatic, Namespace()
        self._computed: dict[str, str] = {}

    def name(self, wanted: str) -> str:
        """A name for a layer."""
        return self.layers.claim(f"{wanted}_layer" if self._is_automatic(wanted) else wanted)

    def is_free(self, name: str) -> bool:
        return self.layers.is_free(name) and not self._is_automatic(name)

    def computed_class(self, wanted: str, parameters: Sequence[str], code: str) -> str:
        """A layer class that computes one expression. Equal expressions share one."""
        method = f"def call(self, {', '.join(parameters)}):\n        return {code}"
        if method not in self._computed:
            self.helpers[snippets.COMPUTED] = None
            name = self._computed[method] = self.definitions.claim(wanted).replace("_", "")
            self.classes[name] = f"{snippets.REGISTER}\nclass {name}(Computed):\n    {method}"
        return self._computed[method]


class Printer(NestingPrinter):
    def __init__(
        self, script: Script, inputs: Sequence[ir.Value], names: Sequence[str] = ()
    ) -> None:
        super().__init__(TABLE, inputs, names)
        self.script = script
        self.absorbed: set[ir.Node] = set()  # activations that a layer has taken in
        self._constants: dict[ir.Value, str] = {}
        self._layers: dict[object, str] = {}

    def for_block(self, block: Block, first_input: ir.Value) -> Printer:
        return Printer(self.script, [first_input])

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

    def compute(self, values: Sequence[ir.Value], code: str) -> None:
        """Bind the values to an expression that works on real tensors only."""
        tree = ast.parse(self.resolved(code), mode="eval")
        read = list(statements.variables(tree))
        arguments = list(dict.fromkeys(name.id for name in read)) or [self[self.inputs[0]]]
        parameters = [*"xyz", *(f"x{i}" for i in range(1, len(arguments)))][: len(arguments)]
        for name in read:
            name.id = parameters[arguments.index(name.id)]
        maker = values[0].producer()
        wanted = f"Computed{maker.op_type.removeprefix('ChannelsLast') if maker else 'Tensor'}"
        layer = self.script.computed_class(wanted, parameters, ast.unparse(literals.tidy(tree)))
        super().bind(values, call(call(layer, *specs(values)), *arguments), may_inline=False)

    def layer(self, x: ir.Value, name: str, /, *arguments: object, **settings: object) -> str:
        """A stock layer without weights, called on `x`."""
        return f"{self.stock(x, name, *arguments, **settings)}({self[x]})"

    def stock(self, like: ir.Value, name: str, /, *arguments: object, **settings: object) -> str:
        """A layer casts floats to float32 unless it is told their dtype."""
        element = unless(dtype_name(like), "'float32'") if is_float(like) else None
        return call(f"layers.{name}", *arguments, **settings, dtype=element)

    def holding(self, node: ir.Node, usual: str, code: str, *held: ir.Value | None) -> str:
        """The layer that `code` makes, named and given its weights in Keras's order.

        Nodes that share their weights and settings share the layer.
        """
        stored = [weight for weight in held if weight is not None]
        identity = code, *map(weights.identity, stored)
        if identity not in self._layers:
            by_place = {str(index): weight for index, weight in enumerate(stored)}
            name = self.add_member(Member(layer_path(node), usual, weights=by_place))
            code = f"{code[:-1]}{', ' * (code[-2] != '(')}name={name})"
            if not shares_weights(node):
                return code
            self._layers[identity] = self.let(code, may_inline=False)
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
        if value not in self._constants:
            self._constants[value] = self._stored(value)
        return self._constants[value]

    def _stored(self, value: ir.Value) -> str:
        shape = weights.shape_of(value)
        if 0 in shape or (
            not is_float(value) and np.abs(array(value).astype(float)).max() > LARGEST_EXACT
        ):
            listed = call("np.array", literals.nested(array(value)), dtype_name(value))
            made = ir.Value(type=value.type, shape=value.shape)
            self.compute([made], f"ops.convert_to_tensor({listed}.reshape({shape}))")
            return self[made]
        self.script.helpers[snippets.WEIGHT] = None
        name = self.add_member(stored_tensor(value, weights={"": weights.reshape(value, [1, -1])}))
        code = call(
            "weight",
            self[self.inputs[0]],
            name,
            shape,
            unless(dtype_name(value), "'float32'"),
            trainable=unless(provenance.is_learned(value), True),
        )
        return self.let(code, may_inline=False)

    def operand(self, value: ir.Value) -> str:
        """A tensor that is passed beside a symbolic one."""
        if not is_constant(value) or provenance.is_learned(value) or rank(value) == 0:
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
