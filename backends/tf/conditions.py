"""Checks the model's conditions on its input sizes inside the graph."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence

import onnx_ir as ir

from irconv.backends.conditions import Check
from irconv.backends.tf.elementwise import BINARY
from irconv.backends.tf.graph import Tensor, tf

_FUNCTIONS = BINARY | {"Div": "math.floordiv", "Mod": "math.floormod", "Not": "logical_not"}


def asserted(checks: Sequence[Check], inputs: Mapping[ir.Value, Tensor]) -> dict[ir.Value, Tensor]:
    """The inputs, available only once an Assert has passed for each condition."""
    with tf.compat.v1.name_scope("conditions"):
        asserts = [
            tf.raw_ops.Assert(condition=_holds(check, inputs), data=[check.message])
            for check in checks
        ]
        with tf.control_dependencies(asserts):
            return {value: tf.identity(tensor) for value, tensor in inputs.items()}


def _holds(check: Check, inputs: Mapping[ir.Value, Tensor]) -> Tensor:
    def apply(name: str, *operands: Tensor) -> Tensor:
        tensors = [tf.constant(x, tf.int64) if isinstance(x, int) else x for x in operands]
        return operator.attrgetter(_FUNCTIONS[name])(tf)(*tensors)

    return check.evaluate(lambda x, axis: tf.shape(inputs[x], tf.int64)[axis], apply)
