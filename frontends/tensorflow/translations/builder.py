"""The builder that a translation uses to add ONNX nodes to a tf2onnx graph."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from onnx import helper
from tf2onnx import utils

from irconv.core import dtypes
from irconv.core.ops import schemas

OPSET = 18
START, END = np.iinfo(np.int64).min, np.iinfo(np.int64).max
_LAYERS = ("Conv", "ConvTranspose", "MaxPool", "AveragePool", "Resize", "MatMul")
Operand = Any  # a tensor, None for an absent input, or a Python or numpy literal


class Untranslatable(Exception):
    """The node has no exact translation. The message gives the cause."""


def require(condition: object, cause: str) -> None:
    """Refuse the node unless the condition holds."""
    if not condition:
        raise Untranslatable(cause)


def _binary(operator: str, swap: bool = False) -> Callable[[Tensor, Operand], Tensor]:
    def apply(self: Tensor, other: Operand) -> Tensor:
        return self.builder.op(operator, *((other, self) if swap else (self, other)))

    return apply


class Tensor:
    """A tensor of the graph. Python's operators on it add ONNX nodes."""

    __array_ufunc__ = None  # so that `array * tensor` comes here

    def __init__(self, builder: Builder, name: str) -> None:
        self.builder, self.name = builder, name

    __add__, __radd__ = _binary("Add"), _binary("Add", swap=True)
    __sub__, __rsub__ = _binary("Sub"), _binary("Sub", swap=True)
    __mul__, __rmul__ = _binary("Mul"), _binary("Mul", swap=True)
    __truediv__, __rtruediv__ = _binary("Div"), _binary("Div", swap=True)
    __lt__, __le__ = _binary("Less"), _binary("LessOrEqual")
    __gt__, __ge__ = _binary("Greater"), _binary("GreaterOrEqual")
    __and__, __or__, __xor__ = _binary("And"), _binary("Or"), _binary("Xor")

    def __neg__(self) -> Tensor:
        return self.builder.Neg(self)

    def __invert__(self) -> Tensor:
        return self.builder.Not(self)

    @property
    def dtype(self) -> np.dtype:
        return helper.tensor_dtype_to_np_dtype(self.builder.graph.get_dtype(self.name))

    @property
    def is_integer(self) -> bool:
        return dtypes.is_integer(self.dtype)

    @property
    def has_rank(self) -> bool:
        """Whether the rank is known. If it is not, `shape` and `rank` refuse the node."""
        return self.builder.graph.get_shape(self.name) is not None

    @property
    def shape(self) -> list[int | None]:
        """The sizes, with None for a free one."""
        require(self.has_rank, "The rank of an input is unknown. Set it with tf.ensure_shape.")
        return [None if size < 0 else int(size) for size in self.builder.graph.get_shape(self.name)]

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def origin(self) -> Tensor:
        """The same tensor before any Identity nodes."""
        name, graph = self.name, self.builder.graph
        while (node := graph.get_node_by_output(name)).type == "Identity":
            name = node.input[0]
        return Tensor(self.builder, name)

    @property
    def producer(self) -> Any:
        """The node that computes the tensor, past any Identity nodes."""
        return self.builder.graph.get_node_by_output(self.origin.name)

    def made_by(self, *operators: str) -> list[Tensor]:
        """The inputs of the tensor's producer if it is one of these operators, or else []."""
        node = self.producer
        return [Tensor(self.builder, name) for name in node.input if node.type in operators]

    @property
    def static(self) -> np.ndarray | None:
        """The contents, if the tensor is a constant."""
        node = self.producer
        return node.get_tensor_value(as_list=False) if node.is_const() else None

    def constant(self, role: str) -> Any:
        """The contents as Python numbers. The node is refused if they are computed."""
        if (contents := self.static) is None:
            raise Untranslatable(f"Its {role} must be constant.")
        return contents.tolist()

    def ints(self, role: str) -> list[int]:
        """The contents of a constant scalar or vector, as a list."""
        return np.ravel(self.constant(role)).astype(np.int64).tolist()


class Builder:
    """`b.Add(x, 1)`, `b.Concat(x, y, axis=1)`: any ONNX operator, in place of one node.

    A literal takes the dtype of the inputs that share its type in the operator's schema.
    """

    def __init__(self, graph: Any, node: Any) -> None:
        self.graph, self.node, self.operator = graph, node, str(node.type)
        self.inputs = [Tensor(self, name) for name in node.input]
        self.outputs = [Tensor(self, name) for name in node.output]
        self._made: list[Any] = []

    def __getattr__(self, operator: str) -> Callable[..., Tensor]:
        if not operator[0].isupper():
            raise AttributeError(operator)
        return functools.partial(self.op, operator)

    def attribute(self, name: str, default: Any = None) -> Any:
        """An attribute of the node that is being translated."""
        found = self.node.get_attr_value(name, default)
        return found.decode() if isinstance(found, bytes) else found

    def readers(self, x: Tensor) -> list[Any]:
        return self.graph.find_output_consumers(x.name)

    def op(self, operator: str, /, *inputs: Operand, **settings: Any) -> Tensor:
        """Add a node with one output."""
        return self.multi(operator, 1, *inputs, **settings)[0]

    def multi(
        self, operator: str, count: int, /, *inputs: Operand, **settings: Any
    ) -> list[Tensor]:
        """Add a node with `count` outputs. An attribute that is None is left out."""
        formal = schemas.input_types(operator, OPSET)
        typed = [(formal[min(index, len(formal) - 1)], x) for index, x in enumerate(inputs)]
        bound = {name: x.dtype for name, x in typed if isinstance(x, Tensor)}
        names = ["" if x is None else self.tensor(x, bound.get(name)).name for name, x in typed]
        given = {name: item for name, item in settings.items() if item is not None}
        name = utils.make_name(f"{self.node.name}_{operator}")
        self._made.append(self.graph.make_node(operator, names, given, count, name=name))
        return [Tensor(self, name) for name in self._made[-1].output]

    def tensor(self, x: Operand, dtype: Any = None) -> Tensor:
        """A literal as a constant. A tensor stays as it is."""
        if isinstance(x, Tensor):
            return x
        if dtype is None and not isinstance(x, np.ndarray | np.generic):
            dtype = np.int64
        constant = self.graph.make_const(utils.make_name("const"), np.array(x, dtype))
        return Tensor(self, constant.output[0])

    def constant(self, x: Operand) -> Tensor:
        """As `tensor`, under the name that irconv's own builder has."""
        return self.tensor(x)

    def cast(self, x: Tensor, dtype: Any) -> Tensor:
        if x.dtype == dtype:
            return x
        return self.Cast(x, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def where(self, condition: Tensor, x: Tensor, y: Operand) -> Tensor:
        """Where, also for the dtypes that onnxruntime has no kernel for."""
        y = self.tensor(y, x.dtype)
        if x.dtype == np.bool_:
            return (condition & x) | (~condition & y)
        if x.dtype in (np.int16, np.uint16):
            wide = self.Where(condition, self.cast(x, np.int32), self.cast(y, np.int32))
            return self.cast(wide, x.dtype)
        return self.Where(condition, x, y)

    def size(self, x: Tensor, axis: int) -> Tensor:
        """The size of an axis, as an int64 scalar."""
        known = x.shape[axis] if x.has_rank else None
        return self.Gather(self.Shape(x), axis) if known is None else self.tensor(known)

    def vector(self, *parts: Operand) -> Tensor:
        """Integers, scalars and vectors, joined into one int64 vector."""
        known = [x.static if isinstance(x, Tensor) else np.array(x) for x in parts]
        if all(x is not None for x in known):
            return self.tensor([int(item) for x in known if x is not None for item in x.flat])
        flat = []
        for x, contents in zip(parts, known, strict=True):
            if contents is not None:
                flat.append(self.tensor(contents.ravel(), np.int64))
            else:
                x = self.cast(x, np.int64)
                flat.append(x if x.has_rank and x.rank else self.Reshape(x, [-1]))
        return flat[0] if len(flat) == 1 else self.Concat(*flat, axis=0)

    def arange(self, count: Operand) -> Tensor:
        """0, 1, ... up to `count`, in int64."""
        return self.Range(0, self.cast(self.tensor(count), np.int64), 1)

    def slice(self, x: Tensor, axis: int, start: Operand, end: Operand, step: int = 1) -> Tensor:
        return self.Slice(x, self.vector(start), self.vector(end), [axis], [step])

    def flip(self, x: Tensor, axes: Sequence[int]) -> Tensor:
        count = len(axes)
        return self.Slice(x, [-1] * count, [START] * count, axes, [-1] * count) if axes else x

    def replace(self, results: Sequence[Tensor | None]) -> None:
        """Remove the node, and give its outputs' names, shapes and dtypes to the results.

        None stands for an output that has no translation, which nothing may read.
        """
        graph, node = self.graph, self.node
        forms = list(zip(node.output_shapes, node.output_dtypes, strict=True))
        pairs = [(x, results[i] if i < len(results) else None) for i, x in enumerate(self.outputs)]
        for index, (output, result) in enumerate(pairs):
            require(result or not self.readers(output), f"Its output {index} is not supported.")
        graph.remove_node(node.name)
        # Layers are named after their node, so a layer's operator takes the name.
        layer = next((made for made in self._made if made.type in _LAYERS), None)
        if layer is not None:
            layer = self._remake(layer, node.name, layer.output)
        for (output, result), (shape, dtype) in zip(pairs, forms, strict=True):
            if result is None:
                continue
            last = graph.get_node_by_output(result.name)
            is_own = last is layer or last in self._made
            if len(results) > 1 or not is_own or len(last.output) > 1:
                name = utils.make_name(node.name) if layer or len(results) > 1 else node.name
                graph.make_node("Identity", [result.name], name=name, outputs=[output.name])
            else:
                self._remake(last, last.name if layer else node.name, [output.name])
            graph.set_dtype(output.name, dtype)
            if shape is not None:
                graph.set_shape(output.name, shape)

    def _remake(self, old: Any, name: str, outputs: list[str]) -> Any:
        forms = {"shapes": old.output_shapes, "dtypes": old.output_dtypes}
        self.graph.remove_node(old.name)
        return self.graph.make_node(
            old.type, old.input, old.attr, name=name, outputs=outputs, **forms
        )
