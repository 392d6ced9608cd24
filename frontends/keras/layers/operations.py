"""The operations of `keras.ops`, and TensorFlow's functions that Keras 2 wraps in layers.

One function serves both where their arguments have the same order and meaning.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from irconv.core import dtypes, kinks
from irconv.core.graph import dtype, is_float, rank, scalar
from irconv.core.training import Kind
from irconv.frontends.keras.graph import registry
from irconv.frontends.keras.graph.builder import LayerBuilder, Unhandled, axis_list
from irconv.frontends.keras.graph.registry import OPERATIONS, is_same, operation
from irconv.frontends.keras.layers.activations import FORMULAS, rectified, softmax_over
from irconv.frontends.keras.versions import derives_from, stock_name

_UNARY = {
    "Abs": "Abs Absolute math.abs",
    "Ceil": "Ceil math.ceil",
    "Cos": "Cos math.cos",
    "Erf": "Erf math.erf",
    "Exp": "Exp math.exp",
    "Floor": "Floor math.floor",
    "Identity": "identity convert_to_tensor",
    "Log": "Log math.log",
    "Neg": "Negative math.negative",
    "Not": "LogicalNot math.logical_not",
    "Sign": "Sign math.sign",
    "Sin": "Sin math.sin",
    "Sqrt": "Sqrt math.sqrt",
}
_ARITHMETIC = {
    "Add": "Add math.add __operators__.add",
    "And": "LogicalAnd math.logical_and",
    "Div": "Divide TrueDivide math.truediv math.divide",
    "MatMul": "Matmul linalg.matmul",
    "Max": "Maximum math.maximum",
    "Min": "Minimum math.minimum",
    "Mul": "Multiply math.multiply",
    "Or": "LogicalOr math.logical_or",
    "Pow": "Power math.pow",
    "Sub": "Subtract math.subtract",
}
_COMPARISONS = {
    "Equal": "Equal math.equal __operators__.eq",
    "Greater": "Greater math.greater",
    "GreaterOrEqual": "GreaterEqual math.greater_equal",
    "Less": "Less math.less",
    "LessOrEqual": "LessEqual math.less_equal",
}
_REDUCTIONS = {
    "ReduceMax": "Max Amax Any math.reduce_max math.reduce_any",
    "ReduceMean": "Mean math.reduce_mean",
    "ReduceMin": "Min Amin All math.reduce_min math.reduce_all",
    "ReduceProd": "Prod math.reduce_prod",
    "ReduceSum": "Sum math.reduce_sum",
}
_ACTIVATIONS = {
    "elu": "nn.elu",
    "hard_sigmoid": "HardSigmoid",
    "hard_silu": "HardSilu",
    "hard_tanh": "HardTanh",
    "mish": "Mish",
    "relu": "Relu nn.relu",
    "relu6": "Relu6 nn.relu6",
    "selu": "Selu nn.selu",
    "sigmoid": "Sigmoid math.sigmoid",
    "silu": "Silu nn.silu",
    "softplus": "Softplus math.softplus",
    "softsign": "Softsign nn.softsign",
    "tanh": "Tanh math.tanh",
}


def is_operation(item: Any) -> bool:
    """Whether a graph node is a function on tensors, as opposed to a real layer."""
    return derives_from(item, "TFOpLambda") or not derives_from(item, "Layer")


def lower(b: LayerBuilder, item: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Lower one operation. Raises `Unhandled` if no lowering covers its arguments."""
    function = OPERATIONS.get(item.symbol if b.keras.is_2 else stock_name(item) or "")
    if function is None:
        raise Unhandled
    operands = _in_order(item.function if b.keras.is_2 else item.call, args, kwargs)
    settings = {} if b.keras.is_2 else _settings(item, function)
    results = registry.invoke(function, b, *operands, **settings)

    def finished(y: ir.Value) -> ir.Value:
        # An operation makes a new tensor, which has no mask. Only a no-op cast keeps the mask.
        keeps_mask = function is cast or b.masks.get(y) is None
        return b.cast(y if keeps_mask else b.Identity(y), b.result_dtype)

    return b.keras.tree.map_structure(finished, results)


def _in_order(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """All arguments as a positional list, without trailing defaults."""
    signature = inspect.signature(function)
    try:
        bound = signature.bind(*args, **{k: v for k, v in kwargs.items() if k != "name"})
    except TypeError:
        raise Unhandled from None
    bound.apply_defaults()
    given = [(name, item) for name, item in bound.arguments.items() if name != "name"]
    while given and is_same(given[-1][1], signature.parameters[given[-1][0]].default):
        given.pop()
    return [item for _, item in given]


def _settings(item: Any, function: Any) -> dict[str, Any]:
    """The constructor arguments that the lowering names, and any not at their defaults."""
    defaults, asked = registry.constructor_defaults(item), inspect.signature(function)
    return {
        name: value
        for name, value in registry.operation_settings(item).items()
        if name in asked.parameters or not is_same(value, defaults.get(name))
    }


def _widened(element: np.dtype) -> np.dtype:
    """Widen narrow integers, which few ONNX operators take. Casting back wraps correctly."""
    return np.dtype(np.int32) if dtypes.is_integral(element) and element.itemsize < 4 else element


def _unary(operator: str, b: LayerBuilder, x: Any) -> ir.Value:
    x = b.tensor(x, b.result_dtype)
    return x if operator == "Abs" and dtype(x) == np.bool_ else b.op(operator, x)


def _arithmetic(operator: str, b: LayerBuilder, x: Any, y: Any) -> ir.Value:
    if operator == "MatMul" and dtypes.is_integral(b.result_dtype):
        raise Unhandled  # Keras 3 multiplies most integer matrices as floats
    element = _widened(b.result_dtype) if operator == "Pow" else b.result_dtype
    return b.op(operator, *(b.cast(b.tensor(item, b.result_dtype), element) for item in (x, y)))


def _comparison(operator: str, b: LayerBuilder, x: Any, y: Any) -> ir.Value:
    x, y = b.comparable(x, y)
    if dtype(x) == np.bool_ and operator != "Equal":
        raise Unhandled
    return b.op(operator, x, y)


def _reduction(
    operator: str, b: LayerBuilder, x: Any, axis: Any = None, keepdims: bool = False
) -> ir.Value:
    x = b.tensor(x, b.result_dtype)
    if isinstance(axis, ir.Value) or np.size(axis) == 0:
        raise Unhandled
    if operator == "ReduceMean" and not is_float(x):
        raise Unhandled  # ONNX does not say how it rounds
    axes = None if axis is None else axis_list(axis, x)
    return b.op(operator, b.cast(x, _widened(dtype(x))), axes, keepdims=int(keepdims))


def _activation(name: str, b: LayerBuilder, x: Any) -> ir.Value:
    if is_float(x := b.tensor(x, b.result_dtype)):
        return FORMULAS[name](b, x)
    if name != "relu":
        raise Unhandled
    return rectified(b, x, 0, None, 0)


def _register(function: Any, table: dict[str, str]) -> None:
    for key, names in table.items():
        operation(*names.split())(functools.partial(function, key))


_register(_unary, _UNARY)
_register(_arithmetic, _ARITHMETIC)
_register(_comparison, _COMPARISONS)
_register(_reduction, _REDUCTIONS)
_register(_activation, _ACTIVATIONS)


@operation("NotEqual", "math.not_equal", "__operators__.ne")
def not_equal(b: LayerBuilder, x: Any, y: Any) -> ir.Value:
    return b.Not(_comparison("Equal", b, x, y))


@operation("Square", "math.square")
def square(b: LayerBuilder, x: Any) -> ir.Value:
    return _arithmetic("Mul", b, x, x)


@operation("Rsqrt", "math.rsqrt")
def inverse_root(b: LayerBuilder, x: Any) -> ir.Value:
    return b.Reciprocal(_unary("Sqrt", b, x))


@operation("Cast", "cast")
def cast(b: LayerBuilder, x: Any, dtype: Any) -> ir.Value:
    return b.tensor(x, b.result_dtype)


@operation("StopGradient", "stop_gradient")
def stop_gradient(b: LayerBuilder, x: Any) -> ir.Value:
    x = b.tensor(x, b.result_dtype)
    return b.marked(x, Kind.STOP_GRADIENT) if b.modes and is_float(x) else b.Identity(x)


@operation("Clip", "clip_by_value")
def clip(b: LayerBuilder, x: Any, x_min: Any, x_max: Any) -> ir.Value:
    x, low, high = (b.tensor(item, b.result_dtype) for item in (x, x_min, x_max))
    least, most = (None if rank(bound) else scalar(bound) for bound in (low, high))
    if least is not None and most is not None and least <= most:
        y = b.Clip(x, low, high)
        kinks.mark(y.producer(), kinks.Kink.FIRST)
        return y
    if b.keras.back_end() == "tensorflow":  # where the bounds cross, the lower one wins
        return b.Max(b.Min(x, high), low)
    return b.Min(b.Max(x, low), high)


@operation("Where", "where")
def where(b: LayerBuilder, condition: Any, x: Any, y: Any) -> ir.Value:
    if x is None or b.result_dtype == np.bool_:
        raise Unhandled
    choices = (b.tensor(item, b.result_dtype) for item in (x, y))
    return b.Where(b.tensor(condition, np.dtype(bool)), *choices)


@operation("Cumsum")
def running_sum(b: LayerBuilder, x: Any, *, axis: Any, dtype: Any) -> ir.Value:
    x = b.cast(b.tensor(x, b.result_dtype), _widened(b.result_dtype))
    return b.CumSum(b.Reshape(x, [-1]) if axis is None else x, b.constant(int(axis or 0)))


@operation("Nancumsum")
def running_sum_of_numbers(b: LayerBuilder, x: ir.Value, *, axis: Any, dtype: Any) -> ir.Value:
    return running_sum(b, b.Where(b.IsNaN(x), 0, x) if is_float(x) else x, axis=axis, dtype=dtype)


@operation("Softmax", "nn.softmax")
def softmax(b: LayerBuilder, x: ir.Value, axis: Any = -1) -> ir.Value:
    x = b.tensor(x, b.result_dtype)
    return softmax_over(b, x, range(rank(x)) if axis is None else axis)


@operation("LogSoftmax", "nn.log_softmax")
def log_softmax(b: LayerBuilder, x: ir.Value, axis: Any = -1) -> ir.Value:
    if not isinstance(axis, int):
        raise Unhandled
    return b.LogSoftmax(b.tensor(x, b.result_dtype), axis=axis)


@operation("Elu")
def elu(b: LayerBuilder, x: ir.Value, alpha: float) -> ir.Value:
    return b.Elu(x, alpha=float(alpha))


@operation("Gelu", "nn.gelu")
def gelu(b: LayerBuilder, x: ir.Value, approximate: bool = False) -> ir.Value:
    return b.Gelu(x, approximate="tanh" if approximate else None)


@operation("LeakyRelu", "nn.leaky_relu")
def leaky_relu(b: LayerBuilder, x: ir.Value, negative_slope: float = 0.2) -> ir.Value:
    return b.LeakyRelu(b.tensor(x, b.result_dtype), alpha=float(negative_slope))


def _position(
    operator: str, b: LayerBuilder, x: ir.Value, axis: Any = None, *, keepdims: bool = False
) -> ir.Value:
    x = b.cast(x, _widened(dtype(x)))
    if axis is None and not b.keras.is_2:
        place = b.op(operator, b.Reshape(x, [-1]), keepdims=0)
        return b.Reshape(place, [1] * rank(x)) if keepdims else place
    if not isinstance(axis, int):
        raise Unhandled
    return b.op(operator, x, axis=axis, keepdims=int(keepdims))


_register(_position, {"ArgMax": "Argmax math.argmax", "ArgMin": "Argmin math.argmin"})
