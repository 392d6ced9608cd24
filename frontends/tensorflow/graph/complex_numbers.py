"""Splits complex tensors into their real and imaginary parts, since ONNX cannot compute with them.

What remains complex is one Fourier transform of one axis at a time, between real tensors.
`translations/signals.py` converts those.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf
from tensorflow.core.framework.attr_value_pb2 import AttrValue

from irconv.frontends.tensorflow.body import Body

# Operators that treat both parts alike: they move, select or add up elements.
_LINEAR = {
    *("Add", "AddN", "AddV2", "BroadcastTo", "ConcatV2", "Cumsum", "EnsureShape", "ExpandDims"),
    *("GatherNd", "GatherV2", "Identity", "Mean", "MirrorPad", "Neg", "Pack", "Pad", "PadV2"),
    *("Reshape", "ReverseV2", "Roll", "Select", "SelectV2", "Slice", "Split", "SplitV", "Squeeze"),
    *("StopGradient", "StridedSlice", "Sub", "Sum", "Tile", "Transpose", "Unpack", "ZerosLike"),
}


class Parts(NamedTuple):
    """A complex tensor as two real ones of its shape."""

    real: Any
    imag: Any
    is_real: bool = False  # whether `imag` is known to be zero

    @classmethod
    def of_real(cls, x: Any) -> Parts:
        return cls(x, tf.zeros_like(x), is_real=True)

    def map(self, function: Callable[[Any], Any]) -> Parts:
        return Parts(function(self.real), function(self.imag), self.is_real)

    def conjugate(self) -> Parts:
        return self if self.is_real else Parts(self.real, -self.imag)

    def squared_abs(self) -> Any:
        return tf.square(self.real) + tf.square(self.imag)


def split(body: Body, graph: tf.Graph) -> bool:
    """Rewrite the body, of which `graph` is the import. True if anything changed."""
    known: dict[str, Parts] = {}
    replacements: dict[str, str] = {}
    with graph.as_default():
        for operation in [graph.get_operation_by_name(name) for name in body.nodes]:
            tensors = (*operation.inputs, *operation.outputs)
            if not any(x.dtype.is_complex for x in tensors):
                continue
            if any(x.dtype.is_complex and x.name not in known for x in operation.inputs):
                continue  # an earlier operator has no rule, and will be refused
            with graph.name_scope(f"{operation.name}/"):
                results = _split(operation, [known.get(x.name, x) for x in operation.inputs])
            for old, new in zip(operation.outputs, results, strict=False):
                if isinstance(new, Parts):
                    known[old.name] = new
                else:
                    replacements[old.name] = new.name
    body.extend(graph, replacements)
    return bool(replacements)


def _split(operation: Any, inputs: list[Any]) -> Sequence[Any]:
    """The operator's results, or none if it has no rule."""
    kind, dtype = operation.type, operation.outputs[0].dtype if operation.outputs else None
    if kind in _LINEAR:
        real, imag = (_on_part(operation, inputs, index) for index in (0, 1))
        is_real = all(x.is_real for x in inputs if isinstance(x, Parts))
        return [Parts(*pair, is_real) for pair in zip(real, imag, strict=True)]
    if kind in ("Shape", "Size", "Rank"):
        return _on_part(operation, inputs, 0)
    if kind == "Const":
        contents = tf.get_static_value(operation.outputs[0])
        return [
            Parts(tf.constant(contents.real), tf.constant(contents.imag), not contents.imag.any())
        ]
    if kind == "Cast":
        return [_cast(inputs[0], dtype)]
    if kind in ("MatMul", "BatchMatMulV2", "Einsum"):
        return _contraction(operation, inputs)
    family, _, count = kind.removesuffix("D").partition("FFT")
    if "FFT" in kind and family in ("", "I", "R", "IR") and count in ("", "2", "3"):
        return _fourier(operation, inputs, family, int(count or 1))
    return [_ELEMENTWISE[kind](*inputs)] if kind in _ELEMENTWISE else []


def _copy(operation: Any, inputs: Sequence[Any]) -> list[Any]:
    """The same operator on real inputs."""
    attributes = {k: v for k, v in operation.node_def.attr.items() if not k.startswith("_")}
    for name in {"T", "Tparams"} & set(attributes):
        real = tf.as_dtype(attributes[name].type).real_dtype
        attributes[name] = AttrValue(type=real.as_datatype_enum)
    return operation.graph.create_op(operation.type, list(inputs), attrs=attributes).outputs


def _on_part(operation: Any, inputs: Sequence[Any], index: int) -> list[Any]:
    return _copy(operation, [x[index] if isinstance(x, Parts) else x for x in inputs])


def _cast(x: Any, dtype: Any) -> Any:
    if not isinstance(x, Parts):
        return Parts.of_real(tf.cast(x, dtype.real_dtype))
    if dtype.is_complex:
        return x.map(lambda part: tf.cast(part, dtype.real_dtype))
    return tf.cast(x.real, dtype)


def _product(x: Parts, y: Parts, times: Callable[[Any, Any], Any] = tf.multiply) -> Parts:
    if y.is_real:
        return x.map(lambda part: times(part, y.real))
    if x.is_real:
        return y.map(lambda part: times(x.real, part))
    real = times(x.real, y.real) - times(x.imag, y.imag)
    return Parts(real, times(x.real, y.imag) + times(x.imag, y.real))


def _contraction(operation: Any, inputs: list[Parts]) -> list[Parts]:
    if len(inputs) != 2:
        return []
    attributes = operation.node_def.attr
    x, y = (
        z.conjugate() if flag in attributes and attributes[flag].b else z
        for z, flag in zip(inputs, ("adj_x", "adj_y"), strict=True)
    )
    return [_product(x, y, lambda *pair: _copy(operation, pair)[0])]


def _quotient(x: Parts, y: Parts) -> Parts:
    if y.is_real:
        return x.map(lambda part: part / y.real)
    largest = tf.maximum(tf.abs(y.real), tf.abs(y.imag))  # its square could overflow
    unit = y.map(lambda part: part / largest)
    divisor = unit.squared_abs() * largest
    return _product(x, unit.conjugate()).map(lambda part: part / divisor)


def _joined(real: Any, imag: Any) -> Parts:
    if (zero := tf.get_static_value(imag)) is not None and not zero.ndim and not zero:
        return Parts.of_real(real)
    if not (real.shape.is_fully_defined() and real.shape == imag.shape):
        shape = tf.shape(real + imag)
        real, imag = tf.broadcast_to(real, shape), tf.broadcast_to(imag, shape)
    return Parts(real, imag)


def _exp(z: Parts) -> Parts:
    size = tf.exp(z.real)
    return Parts(size * tf.cos(z.imag), size * tf.sin(z.imag))


_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    "Angle": lambda z: tf.atan2(z.imag, z.real),
    "Complex": _joined,
    "ComplexAbs": lambda z: tf.sqrt(z.squared_abs()),
    "Conj": Parts.conjugate,
    "Exp": _exp,
    "Imag": lambda z: tf.identity(z.imag),
    "Mul": _product,
    "Real": lambda z: tf.identity(z.real),
    "RealDiv": _quotient,
    "Square": lambda z: _product(z, z),
}


def _fourier(operation: Any, inputs: list[Any], family: str, count: int) -> list[Any]:
    """A transform of the last `count` axes, as one transform for each axis."""
    z, *given = inputs
    lengths = tf.get_static_value(given[0]) if given else [None] * count
    if lengths is None or operation.inputs[0].shape.rank is None:
        return []
    if family == "R":
        dtype = operation.outputs[0].dtype
        z = _parts(tf.raw_ops.RFFT(input=z, fft_length=lengths[-1:], Tcomplex=dtype))
    for axis in range(-count, -1 if "R" in family else 0):
        z = _along(z, axis, lengths[axis], is_inverse="I" in family)
    if family == "IR":
        z = tf.raw_ops.IRFFT(input=tf.complex(*z[:2]), fft_length=lengths[-1:], Treal=z.real.dtype)
    return [z]


def _parts(z: Any) -> Parts:
    return Parts(tf.math.real(z), tf.math.imag(z))


def _along(z: Parts, axis: int, length: int | None, is_inverse: bool) -> Parts:
    """The transform is linear, and its inverse is the same transform between conjugates."""
    order = list(range(z.real.shape.rank))
    order[axis], order[-1] = order[-1], order[axis]

    def swapped(x: Any) -> Any:
        return x if axis == -1 else tf.transpose(x, order)

    def of_real(x: Any) -> Parts:
        x = swapped(x) if length is None else swapped(x)[..., :length]
        wide = tf.complex128 if x.dtype == tf.float64 else tf.complex64
        result = _parts(tf.signal.fft(tf.raw_ops.Cast(x=x, DstT=wide)))
        size = tf.cast(tf.shape(x)[-1], x.dtype)
        return result.map(lambda part: swapped(part / size if is_inverse else part))

    z = z.conjugate() if is_inverse else z
    result = of_real(z.real)
    if not z.is_real:
        other = of_real(z.imag)
        result = Parts(result.real - other.imag, result.imag + other.real)
    return result.conjugate() if is_inverse else result
