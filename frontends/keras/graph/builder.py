"""The builder that each layer's lowering uses to add ONNX nodes."""

from __future__ import annotations

import abc
import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from irconv.core import dtypes, precision, training
from irconv.core.builder import Builder, value_names
from irconv.core.errors import UnsupportedError
from irconv.core.graph import OPSET, Dim, dims, dtype, rank
from irconv.core.provenance import NodeOrigin
from irconv.core.training import Behaviour, Kind
from irconv.frontends.keras import internals
from irconv.frontends.keras.graph.modes import Modes
from irconv.frontends.keras.versions import Keras, dtype_of


class Unhandled(Exception):
    """The lowering does not cover this form of the layer, so the layer's own code is traced."""


class NotTraced(UnsupportedError):
    """Part of a layer cannot be traced alone. Tracing the whole layer may still work."""


class LayerBuilder(Builder, abc.ABC):
    """A builder that also tracks Keras's masks, weights and training behaviour."""

    def __init__(self, keras: Keras, variables: dict[str, Any], title: str = "") -> None:
        """`title` is the model's name. It owns the behaviours that belong to no layer."""
        self.graph = ir.Graph([], [], nodes=[], opset_imports={"": OPSET}, name="main")
        anchor = ir.node("Identity", [], outputs=[ir.Value(name="model")])
        super().__init__(ir.Model(self.graph, ir_version=10), anchor, self.graph)
        self.keras = keras
        self.masks: dict[ir.Value, ir.Value | None] = {}
        self.weights: dict[ir.Value, Any] = {}
        self.result_dtype = np.dtype(np.float32)  # Keras's dtype for the current operation
        self.thresholds: list[tuple[Dim, int]] = []  # sizes at which a layer switches paths
        self.modes: Modes | None = None  # None unless training is imported
        self.behaviours: dict[ir.Node, list[Behaviour]] = {}
        self.notes: list[Behaviour] = []  # behaviours that belong to no node
        self.penalties: list[ir.Value] = []  # the tensors that add to the loss
        self.mode_ifs: list[tuple[ir.Node, str]] = []  # each If on the mode, and its layer
        self.shapes_of_calls: dict[Any, Any] = {}  # a cache for `recording`
        self.variables = variables
        self._title = title
        self._names = {id(variable): name for name, variable in variables.items()}
        self._values: dict[int, ir.Value] = {}
        for name in variables:
            value_names(self.model).claim(name)

    @abc.abstractmethod
    def call(self, layer: Any, *args: Any, **kwargs: Any) -> Any:
        """Lower `layer(*args, **kwargs)`, with ONNX values in place of tensors."""

    @abc.abstractmethod
    def apply(self, function: Callable[..., Any], x: ir.Value) -> ir.Value:
        """Lower a Python function of one tensor."""

    @abc.abstractmethod
    def note_preactivation(self, x: ir.Value) -> None:
        """Record the tensor that the current layer passes to its `activation`."""

    @contextlib.contextmanager
    def scope(self, name: str) -> Iterator[None]:
        outer = self.origin
        path = (*outer.scope, name)
        self.origin = NodeOrigin("/".join(path), "", path)
        try:
            yield
        finally:
            self.origin = outer

    @property
    def is_training(self) -> bool:
        """Whether the current layer is in training mode when the model trains."""
        return self.modes is not None and bool(self.modes.own)

    @property
    def owner(self) -> str:
        return "/".join(self.origin.scope) or self._title

    def mark(self, y: ir.Value, kind: Kind, detail: str = "", **settings: Any) -> None:
        """Give the node that computes `y` a training behaviour of the current layer."""
        if (node := y.producer()) is not None:
            behaviour = Behaviour(kind, self.owner, settings, detail)
            self.behaviours.setdefault(node, []).append(behaviour)

    def marked(self, x: ir.Value, kind: Kind, detail: str = "", **settings: Any) -> ir.Value:
        """A copy of `x` and its mask, marked with a training behaviour."""
        y = self.alias(x)
        node = y.producer()
        assert node is not None
        node.name = y.name = value_names(self.model).claim(f"{self.origin.name}/Identity")
        self.mark(y, kind, detail, **settings)
        self.masks[y] = self.masks.get(x)
        return y

    def note(self, detail: str) -> None:
        """Record that the current layer does something in training that the IR cannot hold."""
        self.notes.append(Behaviour(Kind.OTHER, self.owner, detail=detail))

    def apply_marks(self) -> None:
        for node, behaviours in self.behaviours.items():
            training.mark(node, *behaviours)

    @contextlib.contextmanager
    def attempt(self) -> Iterator[None]:
        """Undo the training notes of a lowering that fails, so that another can be tried."""
        counts = len(self.notes), len(self.penalties)
        inherited = self.modes.inherited if self.modes else None
        try:
            yield
        except Exception:
            del self.notes[counts[0] :], self.penalties[counts[1] :]
            if self.modes:
                self.modes.inherited = inherited
            raise

    @contextlib.contextmanager
    def inference_only(self) -> Iterator[None]:
        modes, self.modes = self.modes, None
        try:
            yield
        finally:
            self.modes = modes

    def values_in(self, nested: Any) -> list[ir.Value]:
        return [item for item in self.keras.tree.flatten(nested) if isinstance(item, ir.Value)]

    def name_of(self, variable: Any) -> str:
        return self._names[id(variable)]

    def is_weight(self, item: Any) -> bool:
        return id(item) in self._names

    def weight(self, variable: Any, like: ir.Value | None = None) -> ir.Value:
        """The value for a variable. Its contents are set last, so that it is not folded."""
        if not self.is_weight(variable):  # such as a kernel that a property computes
            value = self.constant(self.keras.to_numpy(variable))
            if self.modes is not None:
                self.note("a weight that is quantised, or computed outside its layer")
        elif (value := self._values.get(id(variable))) is None:  # type: ignore[assignment]
            element = ir.TensorType(ir.DataType.from_numpy(dtype_of(variable.dtype)))
            shape = ir.Shape(list(variable.shape))
            value = ir.Value(name=self._names[id(variable)], type=element, shape=shape)
            self._values[id(variable)], self.weights[value] = value, variable
        return value if like is None else self.cast(value, like)

    def kernel(self, layer: Any, like: ir.Value | None = None, name: str = "kernel") -> ir.Value:
        """A layer's kernel or embeddings, with the low-rank update of LoRA if it has one."""
        if not getattr(layer, "lora_enabled", False):
            return self.weight(getattr(layer, name), like)
        base = self.weight(internals.base_kernel(layer, name))
        factors = (self.weight(getattr(layer, f"lora_{name}_{part}")) for part in "ab")
        share = getattr(layer, "lora_alpha", layer.lora_rank) / layer.lora_rank
        total = self.Add(base, self.cast(self.Mul(self.MatMul(*factors), share), base))
        return total if like is None else self.cast(total, like)

    def constant(self, contents: Any, like: ir.Value | np.dtype | type | None = None) -> ir.Value:
        """As usual. A 16-bit constant also keeps its digits, for `--precision float32`."""
        value = super().constant(contents, like)
        if dtypes.is_half(value.dtype) and value.const_value is not None:
            value.const_value.meta[precision.UNROUNDED] = contents
        return value

    def optional(self, variable: Any, like: ir.Value) -> ir.Value | None:
        return None if variable is None else self.weight(variable, like)

    def tensor(self, item: Any, element: np.dtype | None = None) -> ir.Value:
        """Convert a variable, number, array or eager tensor to a value."""
        if self.is_weight(item):
            item = self.weight(item)
        if isinstance(item, ir.Value):
            return item if element is None else self.cast(item, element)
        if self.values_in(item):
            raise Unhandled
        is_plain = isinstance(item, int | float | list | tuple | np.ndarray | np.generic)
        return self.constant(item if is_plain else self.keras.to_numpy(item), element)

    def comparable(self, x: Any, y: Any) -> tuple[ir.Value, ir.Value]:
        """Cast two operands to the dtype in which Keras compares them."""
        if self.keras.is_2:  # TensorFlow converts a literal to the tensor's dtype
            element = dtype(self.tensor(x if isinstance(x, ir.Value) else y))
        else:
            element = dtype_of(self.keras.module.backend.result_type(*map(self._dtype, (x, y))))
        return self.tensor(x, element), self.tensor(y, element)

    def _dtype(self, item: Any) -> str:
        """The dtype that Keras 3 gives an operand when it converts it to a tensor."""
        if isinstance(item, ir.Value):
            return dtype(item).name
        if self.values_in(item):
            raise Unhandled
        return self.keras.module.backend.standardize_dtype(self.keras.to_tensor(item).dtype)

    def move_axis(self, x: ir.Value, source: int, destination: int) -> ir.Value:
        order = list(range(rank(x)))
        order.insert(destination % rank(x), order.pop(source))
        return self.transpose(x, order)

    def channels_first(self, layer: Any, x: ir.Value) -> ir.Value:
        return self.move_axis(x, channel_axis(layer), 1)

    def channels_back(self, layer: Any, y: ir.Value) -> ir.Value:
        return self.move_axis(y, 1, channel_axis(layer))

    def sizes(self, x: ir.Value, axes: Sequence[int]) -> list[ir.Value]:
        return [self.size(x, axis) for axis in axes]

    def flip(self, x: ir.Value, axis: int) -> ir.Value:
        return self.slice(x, axis, -1, np.iinfo(np.int64).min, -1)

    def any(self, x: ir.Value, axis: int = -1, keepdims: bool = False) -> ir.Value:
        most = self.ReduceMax(self.cast(x, np.int32), [axis], keepdims=int(keepdims))
        return self.cast(most, np.bool_)

    def full(self, like: ir.Value, number: float, element: np.dtype | None = None) -> ir.Value:
        fill = np.array([number], element or dtype(like))
        if like.shape is not None and rank(like) == 0:
            return self.constant(fill.reshape(()), fill.dtype)
        return self.ConstantOfShape(self.Shape(like), value=fill)


def channel_axis(layer: Any) -> int:
    """The axis of the channels under the layer's `data_format`: 1 or -1."""
    return 1 if getattr(layer, "data_format", None) == "channels_first" else -1


def fixed_size(x: ir.Value, axis: int) -> int:
    """The size of an axis. Raises `Unhandled` if it is free."""
    if not isinstance(size := dims(x)[axis], int):
        raise Unhandled
    return size


def axis_list(axis: int | Sequence[int], x: ir.Value) -> list[int]:
    """One axis or several as a sorted list, with negative axes resolved."""
    return sorted(int(item) % rank(x) for item in np.atleast_1d(axis))


def keras_shape(x: ir.Value, free: int | None = None) -> tuple[int | None, ...]:
    """The value's shape as Keras writes it, with `free` for each size that is not fixed."""
    return tuple(size if isinstance(size, int) else free for size in dims(x))
