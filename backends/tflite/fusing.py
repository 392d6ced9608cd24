"""Merges neighbouring operators of a subgraph, in place."""

from __future__ import annotations

from irconv.backends.tflite.program import Operator, Subgraph, Tensor, same_shape

ACTIVATION = "fusedActivationFunction"
_ACTIVATIONS = {"RELU": 1, "RELU_N1_TO_1": 2, "RELU6": 3}  # as the schema numbers them
_TAKING_ONE = {"ADD", "CONV_2D", "CONV_3D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED", "MUL", "SUB"}


def fuse_activations(graph: Subgraph) -> None:
    """Make a ReLU an option of the operator before it, even across a RESHAPE."""
    readers, makers = graph.readers(), _makers(graph)

    def own_maker(x: Tensor) -> Operator | None:
        return makers.get(x) if len(readers[x]) == 1 else None

    for relu in [item for item in graph.operators if item.code in _ACTIVATIONS]:
        maker = last = own_maker(relu.inputs[0])
        if last is not None and last.code in ("RESHAPE", "SQUEEZE"):
            maker = own_maker(last.inputs[0])
        if last and maker and maker.code in _TAKING_ONE and ACTIVATION not in maker.options:
            maker.options[ACTIVATION] = _ACTIVATIONS[relu.code]
            maker.outputs[0].name = ""  # it no longer holds what that name stood for
            last.outputs, relu.outputs = relu.outputs, []
            makers[last.outputs[0]] = last
    graph.prune()


def join_reshapes(graph: Subgraph) -> None:
    """Let each RESHAPE read past earlier ones, and drop those that then change nothing."""
    makers, same = _makers(graph), dict[Tensor, Tensor]()
    for operator in graph.operators:
        operator.inputs = [same.get(x, x) for x in operator.inputs]
        if operator.code != "RESHAPE":
            continue
        if (earlier := makers.get(operator.inputs[0])) and earlier.code == "RESHAPE":
            operator.inputs[0] = earlier.inputs[0]
        x, y = operator.inputs[0], operator.outputs[0]
        if _keeps_shape(x, y) and y not in graph.outputs:
            same[y] = x
    graph.prune()


def _keeps_shape(x: Tensor, y: Tensor) -> bool:
    """With equally many elements, one free size follows from the others."""
    a, b = ([size if isinstance(size, int) else None for size in z.shape] for z in (x, y))
    return same_shape(x.shape, y.shape) or (a == b and a.count(None) == 1 and 0 not in a)


def _makers(graph: Subgraph) -> dict[Tensor, Operator]:
    return {y: operator for operator in graph.operators for y in operator.outputs}
