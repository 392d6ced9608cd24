"""If and Loop as TensorFlow's own."""

from __future__ import annotations

import onnx_ir as ir

from irconv.backends.tf.graph import Graph, Tensor, known_shape, lowering, tf
from irconv.core.graph import dtype, is_tensor


@lowering("If", outputs=None)
def branch(
    g: Graph, node: ir.Node, condition: ir.Value, *, then_branch: ir.Graph, else_branch: ir.Graph
) -> list[Tensor]:
    first, second = (
        lambda body=body: Graph({}, g).add(body) for body in (then_branch, else_branch)
    )
    return tf.compat.v1.cond(tf.reshape(g[condition], []), first, second, strict=True)


@lowering("Loop", outputs=None)
def loop(
    g: Graph,
    node: ir.Node,
    trips: ir.Value | None,
    condition: ir.Value | None = None,
    *initial: ir.Value,
    body: ir.Graph,
) -> list[Tensor]:
    items = body.outputs[1 + len(initial) :]

    def going(count: Tensor, on: Tensor, *rest: Tensor) -> Tensor:
        return on & (count < tf.reshape(most, [])) if trips else on

    def step(*state: Tensor) -> list[Tensor]:
        given = dict(zip(body.inputs, state, strict=False))
        for value in body.inputs[:2]:
            given[value] = tf.reshape(given[value], [1] * len(known_shape(value)))
        for value, tensor in given.items():
            tensor.set_shape(known_shape(value) if is_tensor(value) else None)
        on, *results = Graph(given, g).add(body)
        pairs = zip(state[len(body.inputs) :], results[len(initial) :], strict=True)
        grown = [
            tf.raw_ops.TensorListPushBack(input_handle=steps, tensor=item) for steps, item in pairs
        ]
        return [state[0] + 1, tf.reshape(on, []), *results[: len(initial)], *grown]

    most = g[trips] if trips else None
    start = [
        tf.constant(0, tf.int64),
        tf.reshape(g[condition], []) if condition else tf.constant(True),
    ]
    start += [g[value] for value in initial]
    start += [
        tf.raw_ops.EmptyTensorList(element_shape=-1, max_num_elements=-1, element_dtype=dtype(item))
        for item in items
    ]
    free = [tf.TensorShape([])] * 2 + [tf.TensorShape(None)] * (len(start) - 2)
    count, _, *results = tf.compat.v1.while_loop(going, step, start, free, back_prop=False)

    def stacked(steps: Tensor, item: ir.Value) -> Tensor:
        """Stack the scan output. If the loop never ran, its free sizes are 0."""
        shape = known_shape(item)
        known, empty = (
            tf.constant([free if n is None else n for n in shape], tf.int32) for free in (-1, 0)
        )
        element = tf.where(count > 0, known, empty)
        return tf.raw_ops.TensorListStack(
            input_handle=steps, element_shape=element, element_dtype=dtype(item)
        )

    return [*results[: len(initial)], *map(stacked, results[len(initial) :], items)]
