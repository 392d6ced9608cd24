"""Handles the dropout, noise and batch statistics that remain in an inference graph."""

from __future__ import annotations

import numpy as np
import tensorflow as tf

from irconv.core import dtypes
from irconv.core.errors import UnsupportedError
from irconv.core.wording import listed
from irconv.frontends.tensorflow.body import Body, NodeDef, become, operands, short
from irconv.frontends.tensorflow.graph import functions

UNIFORM = ("RandomUniform", "StatelessRandomUniform", "StatelessRandomUniformV2")
ADD = ("Add", "AddV2", "AddN")
BATCH_NORMS = ("FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3")


def is_random(node: NodeDef) -> bool:
    words = ("Random", "TruncatedNormal", "Multinomial")
    return any(word in node.op for word in words) and "GetKeyCounter" not in node.op


def ignore_moving_statistics(body: Body) -> None:
    """Disconnect them from BatchNorms in training mode, whose results do not depend on them."""
    read = {t for node in body.upstream(body.outputs).values() for t in node.input}
    read.update(body.outputs)
    for node in body.find(*BATCH_NORMS):
        if "is_training" in node.attr and not node.attr["is_training"].b:
            continue
        if any(f"{node.name}:{index}" in read for index in range(1, 6)):
            raise UnsupportedError(
                f"The outputs depend on the statistics that the BatchNorm {node.name!r} gathers "
                "in training mode.\nExport the model for inference, or --fix its training flag."
            )
        node.input[3] = node.input[4] = node.input[1]
        node.attr.pop("exponential_avg_factor", None)


def drop_disabled_noise(body: Body, graph: tf.Graph) -> bool:
    """Remove dropout that keeps everything and noise scaled by 0. True if any was found."""
    if not any(map(is_random, body.nodes.values())):
        return False
    noise = _NoiseRanges(body, graph)
    for node in list(body.nodes.values()):
        noise.visit(node)
    body.prune()
    return noise.changed


class _NoiseRanges:
    """Propagates the range of random values through a sorted graph."""

    def __init__(self, body: Body, graph: tf.Graph) -> None:
        self.body, self.graph, self.changed = body, graph, False
        self.ranges: dict[str, tuple[float, float]] = {}  # from, and up to but not including
        self.flat: dict[str, float] = {}  # no longer random: all elements have this value
        self.shapes: dict[str, str] = {}  # the tensor that holds the shape of either

    def visit(self, node: NodeDef) -> None:
        result, inputs = f"{node.name}:0", operands(node)
        if is_random(node) and "Multinomial" not in node.op and "shape" in self._arguments(node):
            self.ranges[result] = (0, 1) if node.op in UNIFORM else (-np.inf, np.inf)
            self.shapes[result] = inputs[0]
        elif noisy := [tensor for tensor in inputs if tensor in self.shapes]:
            others = [tensor for tensor in inputs if tensor != noisy[0]]
            known = [self._scalar(tensor) for tensor in others]
            if None not in known and len(known) == len(inputs) - 1 <= 1:
                self._follow(node, noisy[0], known[0] if known else None)
            elif noisy[0] in self.flat:
                self._absorb(node, noisy[0], others)
            if result in self.flat:
                self._fill(node)
        elif node.op in ("RealDiv", "Div") and self._scalar(inputs[1]) == 1:
            self._forward(node, inputs[0])

    def _arguments(self, node: NodeDef) -> list[str]:
        return [arg.name for arg in self.graph.get_operation_by_name(node.name).op_def.input_arg]

    def _scalar(self, tensor: str) -> float | None:
        contents = self.body.constant(tensor)
        is_number = contents is not None and not contents.ndim and dtypes.is_real(contents.dtype)
        return float(contents) if contents is not None and is_number else None

    def _follow(self, node: NodeDef, noisy: str, other: float | None) -> None:
        result, is_first = f"{node.name}:0", node.input[0] == noisy
        if noisy in self.flat:
            value = self.flat[noisy]
            if node.op == "Identity" or (node.op == "Cast" and value in (0, 1)):
                self.flat[result] = value
            elif other is not None and node.op in ("Mul", *ADD):
                self.flat[result] = value * other if node.op == "Mul" else value + other
        else:
            low, high = self.ranges[noisy]
            if node.op == "Identity":
                self.ranges[result] = low, high
            elif node.op == "Floor" and np.isfinite(low) and high <= np.floor(low) + 1:
                self.flat[result] = np.floor(low)
            elif other is None:
                return
            elif node.op == "Mul" and other == 0:
                self.flat[result] = 0
            elif node.op == "Mul" and other > 0:
                self.ranges[result] = low * other, high * other
            elif node.op in ADD:
                self.ranges[result] = low + other, high + other
            elif is_first and node.op in ("GreaterEqual", "Less") and not low < other < high:
                self.flat[result] = (other <= low) == (node.op == "GreaterEqual")
        if result in self.flat or result in self.ranges:
            self.shapes[result] = self.shapes[noisy]

    def _fill(self, node: NodeDef) -> None:
        """Turn a node whose value is no longer random into a Fill."""
        result = f"{node.name}:0"
        dtype, shape = self.graph.get_tensor_by_name(result).dtype, self.shapes[result]
        value = np.array(self.flat[result], dtype.as_numpy_dtype)
        inputs = [shape, self.body.add_constant(f"{node.name}/value", value)]
        index_type = self.graph.get_tensor_by_name(shape).dtype.as_datatype_enum
        become(node, "Fill", inputs, T=dtype.as_datatype_enum, index_type=index_type)
        self.changed = True

    def _absorb(self, node: NodeDef, flat: str, others: list[str]) -> None:
        """Simplify x * 1, x + 0 and where(true, x, y) to x, unless they broadcast x."""
        value = self.flat[flat]
        is_select = node.op in ("Select", "SelectV2") and node.input[0] == flat
        is_neutral = len(node.input) == 2 and node.op in {0.0: ADD, 1.0: ("Mul",)}.get(value, ())
        keeps_all = is_select and value and others and self._fits(others[-1], others[0])
        if others and (is_neutral or keeps_all) and self._fits(flat, others[0]):
            self._forward(node, others[0])

    def _fits(self, tensor: str, into: str) -> bool:
        """Whether the tensor broadcasts to the shape of `into`."""
        own, other = (self.graph.get_tensor_by_name(name).shape for name in (tensor, into))
        if own.rank is not None and other.rank is not None and own.rank <= other.rank:
            pairs = zip(own.as_list()[::-1], other.as_list()[::-1], strict=False)
            if all(a == 1 or (a == b and a is not None) for a, b in pairs):
                return True
        shape = self.body.producer(self.shapes.get(tensor, tensor))
        return shape.op == "Shape" and self._unscaled(shape.input[0]) == self._unscaled(into)

    def _unscaled(self, tensor: str) -> str:
        """Step back over scalings and copies, which keep the shape."""
        node = self.body.nodes[tensor.partition(":")[0]]
        scaled = node.op in ("Mul", "RealDiv") and self._scalar(node.input[1]) is not None
        return self._unscaled(node.input[0]) if scaled or node.op == "Identity" else tensor

    def _forward(self, node: NodeDef, tensor: str) -> None:
        become(node, "Identity", [tensor], T=node.attr["T"].type)
        self.changed = True


def refuse_dropout(body: Body) -> None:
    """Refuse dropout at a constant rate, which means that training was left on."""
    inner = [functions.to_body(name, body.library) for name in body.functions(body.nodes.values())]
    masks = [(part, node) for part in (body, *inner) for node in _masks(part)]
    if masks:
        names = listed([node.name for _, node in masks])
        flags = [_switch(body, node) for part, node in masks if part is body]
        advice = "Set its rate or training flag with --fix, or export the model for inference."
        if len(flags) == len(masks) and all(flags):
            advice = f"To switch it off, add: {' '.join(dict.fromkeys(flags))}"
        raise UnsupportedError(f"Dropout is switched on, as in training, at {names}.\n{advice}")


def _masks(body: Body) -> list[NodeDef]:
    """The nodes that turn uniform noise into zeros and ones."""

    def is_uniform(tensor: str, depth: int = 3) -> bool:
        node = body.producer(tensor)
        if node.op in ("Mul", *ADD) and depth:
            return any(is_uniform(other, depth - 1) for other in operands(node))
        return node.op in UNIFORM

    def has_constant_rate(node: NodeDef) -> bool:
        compared = body.producer(node.input[0]) if node.op == "Floor" else node
        return any(body.constant(tensor) is not None for tensor in operands(compared))

    candidates = body.find("Floor", "GreaterEqual")
    return [node for node in candidates if is_uniform(node.input[0]) and has_constant_rate(node)]


def _switch(body: Body, mask: NodeDef) -> str:
    """The --fix flag for TensorFlow 1's keep_prob, if one constant both scales and masks."""
    divisors = {node.input[1] for node in body.find("RealDiv", "Div")}
    shared = divisors & set(body.producer(mask.input[0]).input) if mask.op == "Floor" else set()
    return f"--fix {short(shared.pop())}=1.0" if shared else ""
