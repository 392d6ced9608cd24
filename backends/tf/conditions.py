"""Checks the model's conditions on its input sizes inside the graph."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence

import onnx_ir as ir

from irconv.backends.conditions import Check
from irconv.backends.tf.elementwise import BINARY
from irconv.backends.tf.graph import Tensor, tf

_FUNCTIONS = BINARY | {"Mod": "math.floormod", "Not": "logical_not"}


def asserted(checks: Sequence[Check], inputs: Mapping[ir.Value, Tensor]) -> dict[ir.Value, Tensor]:
    """The inputs, available only once an Assert has passed for each condition."""
    with tf.compat.v1.name_scope("conditions"):
        asserts = [
            tf.raw_ops.Assert(condition=_holds(check, inputs), data=[check.message])
            for check in checks
        ]
        with tf.control_dependencies(asserts):
            return {value: tf.identity(tensor) for value, tensor in inputs.items()}


def guarded(checks: Sequence[Check], inputs: Mapping[ir.Value, Tensor], output: Tensor) -> Tensor:
    """The output after a Reshape that fails outside the conditions, as TFLite has no Assert.

    The Reshape comes last because it makes shapes dynamic, which delegates do not take.
    """
    with tf.compat.v1.name_scope("conditions"):
        holds = [_holds(check, inputs) for check in checks]
        failures = tf.add_n([tf.cast(tf.logical_not(item), tf.int32) for item in holds])
        zero = tf.gather([0], failures)  # the index is out of range after any failure
        size = tf.size(output) + zero
        result = tf.reshape(tf.reshape(output, [size]), tf.shape(output) + zero)
    result.set_shape(output.shape)
    return result


def _holds(check: Check, inputs: Mapping[ir.Value, Tensor]) -> Tensor:
    def apply(name: str, *operands: Tensor) -> Tensor:
        tensors = [tf.constant(x, tf.int64) if isinstance(x, int) else x for x in operands]
        if name == "Div":  # TFLite divides only 32-bit integers
            return tf.cast(tf.math.floordiv(*(tf.cast(x, tf.int32) for x in tensors)), tf.int64)
        return operator.attrgetter(_FUNCTIONS[name])(tf)(*tensors)

    return check.evaluate(lambda x, axis: tf.shape(inputs[x], tf.int64)[axis], apply)
