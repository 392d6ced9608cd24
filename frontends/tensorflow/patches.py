"""Everything in which irconv departs from tf2onnx. It holds only while a graph is converted."""

from __future__ import annotations

import contextlib
import functools
import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any
from unittest.mock import patch

import numpy as np
import tensorflow as tf
from onnx import TensorProto
from tensorflow.python.framework.function_def_to_graph import function_def_to_graph
from tf2onnx import handler, tf_loader, tf_utils, tfonnx, utils
from tf2onnx.graph_builder import GraphBuilder
from tf2onnx.onnx_opset import controlflow, nn

from irconv.frontends.tensorflow.body import Body

Handler = Callable[..., None]

# ONNX's Dropout does nothing by default, so the first would switch dropout off in silence.
# The Scan for a custom cell lacks shapes, and does not run; it becomes a Loop instead.
# The others do what irconv's passes do, but lose the weights' names.
_IDLE_REWRITERS = (
    "rewrite_dropout",
    "rewrite_conv2d_with_pad",
    "rewrite_custom_rnn_cell",
    "rewrite_flatten",
    "rewrite_gemm",
    "rewrite_layer_normalization",
)
_TRANSPOSED = ("TFL_TRANSPOSE_CONV", "TFL_CONV_3D_TRANSPOSE")
_HANDLERS: dict[str, Handler] = {}
_add_padding = nn.add_padding


@dataclass
class Problems:
    """tf2onnx logs these and goes on."""

    lacking: set[str] = field(default_factory=set)
    failures: list[tuple[str, str, str]] = field(default_factory=list)  # operator, node, cause


@contextlib.contextmanager
def applied() -> Iterator[Problems]:
    problems, logger = Problems(), logging.getLogger("tf2onnx")
    replacements = [
        (logger, "handlers", [logging.NullHandler()]),
        (logger, "propagate", False),
        (utils, "INTERNAL_NAME", 1),  # so that a graph gets the same names every time
        (nn, "add_padding", _add_fixed_padding),
        (tfonnx, "tensorflow_onnx_mapping", _recording(tfonnx.tensorflow_onnx_mapping, problems)),
        (tfonnx, "rewrite_biasadd_with_conv2d", _join_biases),
        (tfonnx, "resolve_functions", _resolve_functions),
        (tfonnx, "compute_const_folding_using_tf", _folding(tfonnx.compute_const_folding_using_tf)),
        *((tfonnx, name, lambda graph, nodes: nodes) for name in _IDLE_REWRITERS),
    ]
    with contextlib.ExitStack() as stack:
        for owner, name, replacement in replacements:
            stack.enter_context(patch.object(owner, name, replacement))
        bfloat16 = {tf.bfloat16.as_datatype_enum: TensorProto.BFLOAT16}  # not float16
        stack.enter_context(patch.dict(tf_utils.TF_TO_ONNX_DTYPE, bfloat16))
        stack.callback(tf_loader.clear_functions)
        yield problems


def operators(opset: int) -> set[str]:
    """Those that have a handler."""
    return {*handler.tf_op.create_mapping(opset, None), *_HANDLERS}


def _recording(convert: Callable[..., Any], problems: Problems) -> Callable[..., Any]:
    """Adds the handlers below, and notes every node that cannot be converted."""

    def watched(function: Handler, operator: str) -> Handler:
        def call(graph: Any, node: Any, **options: Any) -> None:
            name = node.name
            try:
                function(graph, node, **options)
            except Exception as error:
                problems.failures.append((operator, name, str(error) or type(error).__name__))

        return call

    def run(graph: Any, mapping: dict[str, Any], *args: Any, **options: Any) -> Any:
        is_tflite = options.get("is_tflite", False)
        own: dict[str, Any] = {name: (item, {}) for name, item in _HANDLERS.items()}
        if is_tflite:
            own = {name: (_with_bias(mapping[name][0]), mapping[name][1]) for name in _TRANSPOSED}
        mapping = {name: (watched(f, name), more) for name, (f, more) in (mapping | own).items()}
        mapped, unmapped, errors = convert(graph, mapping, *args, **options)
        if not is_tflite:
            problems.lacking.update(unmapped)
        return mapped, unmapped, errors

    return run


def _with_bias(convert: Handler) -> Handler:
    """TFLite's transposed convolutions may hold a bias, which TensorFlow's have no place for."""

    def call(graph: Any, node: Any, **options: Any) -> None:
        convert(graph, node, **options)
        for bias in filter(None, node.input[3:]):
            graph.insert_new_node_on_output("Add", node.output[0], inputs=[node.output[0], bias])
        graph.replace_inputs(node, node.input[:3])

    return call


def _folding(fold: Callable[..., Any]) -> Callable[..., Any]:
    """It starts a session for each node, and outside functions there is nothing left to fold."""
    return lambda graph, *args: fold(graph, *args) if tf_loader.is_function(graph) else ({}, {})


def _resolve_functions(graph: tf.Graph) -> list[Any]:
    """Callees first, each with the shapes that it states.

    tf2onnx takes the caller's, which in a loop may change, and in a branch are off by one.
    """
    library = {item.signature.name: item for item in graph.as_graph_def().library.function}
    body = Body(library=library)
    names = sorted(library, key=lambda name: (len(body.functions(library[name].node_def)), name))
    with graph.as_default():
        found = [function_def_to_graph(library[name]) for name in names]
    for name, function in zip(names, found, strict=True):
        tf_loader.set_function(name, function)
    return found


def _join_biases(graph: Any, nodes: list[Any]) -> list[Any]:
    """tf2onnx leaves out depthwise convolutions, and pads a transposed one after its bias."""
    for add in [node for node in nodes if node.type == "BiasAdd"]:
        conv, readers = add.inputs[0], graph.find_output_consumers(add.input[0])
        if conv.type in ("Conv2D", "Conv3D", "DepthwiseConv2dNative") and len(readers) == 1:
            layouts = {node.get_attr_value("data_format", b"NHWC")[:2] for node in (conv, add)}
            if len(conv.input) == 2 and (b"NC" not in layouts or len(layouts) == 1):
                graph.replace_inputs(conv, [*conv.input, add.input[1]])
                graph.replace_inputs(add, add.input[:1])
                add.type = "Identity"
    return nodes


def _add_fixed_padding(
    graph: Any, node: Any, kernel: list[int], strides: Any, dilations: Any = None, spatial: int = 2
) -> None:
    """At stride 1, SAME pads do not depend on the size. onnxruntime has no dilated auto_pad."""
    sizes = np.array(kernel[:spatial])
    if node.get_attr_value("padding") == b"SAME" and set(strides) == {1} and sizes.min() > 0:
        reach = (sizes - 1) * list(dilations or [1])
        node.set_attr("pads", [*map(int, reach // 2), *map(int, reach - reach // 2)])
    else:
        _add_padding(graph, node, kernel, strides, dilations, spatial)


def _handles(*names: str) -> Callable[[Handler], Handler]:
    def register(function: Handler) -> Handler:
        _HANDLERS.update(dict.fromkeys(names, function))
        return function

    return register


def _constant(graph: Any, contents: Any, dtype: Any = np.int64) -> str:
    return graph.make_const(utils.make_name("const"), np.array(contents, dtype)).output[0]


def _before(graph: Any, node: Any, operator: str, *inputs: str, **attributes: Any) -> str:
    name = utils.make_name(f"{node.name}_{operator}")
    return graph.make_node(operator, list(inputs), attributes, name=name).output[0]


def _replace(graph: Any, node: Any, operator: str, *inputs: str, **attributes: Any) -> None:
    known = {"shapes": node.output_shapes, "dtypes": node.output_dtypes}
    graph.remove_node(node.name)
    graph.make_node(
        operator, list(inputs), attributes, name=node.name, outputs=node.output, **known
    )


def _like(graph: Any, tensor: str, number: float) -> str:
    return _constant(graph, number, utils.map_onnx_to_numpy_type(graph.get_dtype(tensor)))


@_handles("Erfc")
def _erfc(graph: Any, node: Any, **_: Any) -> None:
    _replace(
        graph,
        node,
        "Sub",
        _like(graph, node.input[0], 1),
        _before(graph, node, "Erf", node.input[0]),
    )


@_handles("Expm1")
def _expm1(graph: Any, node: Any, **_: Any) -> None:
    _replace(
        graph,
        node,
        "Sub",
        _before(graph, node, "Exp", node.input[0]),
        _like(graph, node.input[0], 1),
    )


@_handles("EnsureShape", "Snapshot", "PreventGradient", "CheckNumericsV2")
def _identity(graph: Any, node: Any, **_: Any) -> None:
    _replace(graph, node, "Identity", node.input[0])


@_handles("TFL_GELU")
def _gelu(graph: Any, node: Any, **_: Any) -> None:
    x, step = node.input[0], functools.partial(_before, graph, node)
    if node.get_attr_value("approximate"):
        cubic = step("Mul", step("Pow", x, _like(graph, x, 3)), _like(graph, x, 0.044715))
        gate = step("Tanh", step("Mul", step("Add", x, cubic), _like(graph, x, (2 / np.pi) ** 0.5)))
    else:
        gate = step("Erf", step("Div", x, _like(graph, x, 2**0.5)))
    half = step("Mul", x, _like(graph, x, 0.5))
    _replace(graph, node, "Mul", half, step("Add", gate, _like(graph, x, 1)))


@_handles("Select", "SelectV2")
def _select(graph: Any, node: Any, **_: Any) -> None:
    """tf2onnx multiplies by the condition, so a NaN on the side not chosen comes through."""
    condition, *sides = node.input
    if graph.get_dtype(sides[0]) == TensorProto.BOOL:  # onnxruntime has no Where for these
        controlflow.Select.version_9(graph, node)
        return
    own, rank = graph.get_rank(condition), graph.get_rank(node.output[0])
    if node.type == "Select" and own != 0:
        utils.make_sure(own and rank, "The ranks of its inputs are unknown.")
        if own < rank:  # it then chooses rows
            axes = _constant(graph, range(1, rank))
            condition = _before(graph, node, "Unsqueeze", condition, axes)
    _replace(graph, node, "Where", condition, *sides)


@_handles("TensorListFromTensor")
def _list_from_tensor(graph: Any, node: Any, **_: Any) -> None:
    """A loop gathers from the tensor itself. tf2onnx leaves the Identity two inputs."""
    is_looped_over = any(item.is_while() for item in graph.find_output_consumers(node.output[0]))
    utils.make_sure(is_looped_over, "Only a loop may read a TensorArray.")
    graph.copy_dtype(node.input[0], node.output[0])
    graph.copy_shape(node.input[0], node.output[0])
    _replace(graph, node, "Identity", node.input[0])


@_handles("BiasAdd")
def _bias_add(graph: Any, node: Any, **_: Any) -> None:
    """With channels first, tf2onnx adds a bias that is no constant along the last axis."""
    data, bias = node.input
    if node.get_attr_value("data_format", b"NHWC").startswith(b"NC"):
        shape = _constant(graph, [-1] + [1] * (graph.get_rank(data) - 2))
        bias = _before(graph, node, "Reshape", bias, shape)
    _replace(graph, node, "Add", data, bias)


@_handles("Conv2DBackpropInput", "Conv3DBackpropInputV2")
def _transposed_convolution(graph: Any, node: Any, **_: Any) -> None:
    """tf2onnx misses sizes that are known, and makes pads negative for a longer result."""
    _, kernel, data = node.input
    layout = node.get_attr_value("data_format", b"NHWC")
    spatial = slice(2, None) if layout.startswith(b"NC") else slice(1, -1)
    ins, outs = ((graph.get_shape(t) or [-1] * 4)[spatial] for t in (data, node.output[0]))
    window, padding = graph.get_shape(kernel)[:-2], node.get_attr_value("padding")
    if min(*ins, *outs, *window) < 0:
        is_usual = not layout.startswith(b"NC") and padding != b"EXPLICIT"
        utils.make_sure(is_usual, "With channels first or explicit pads, it needs fixed sizes.")
        nn.ConvTranspose.version_11(graph, node)
        return
    strides, dilations = (
        np.array(node.get_attr_value(name, [1] * len(layout))[spatial])
        for name in ("strides", "dilations")
    )
    excess = (np.array(ins) - 1) * strides + (np.array(window) - 1) * dilations + 1 - outs
    starts = np.maximum(excess, 0) // 2 * (padding == b"SAME")
    if padding == b"EXPLICIT":
        starts = np.array(node.get_attr_value("explicit_paddings")[::2][spatial])
    ends = excess - starts
    node.type = "ConvTranspose"
    graph.replace_inputs(node, [data, kernel])
    node.set_attr("strides", strides.tolist())
    node.set_attr("dilations", dilations.tolist())
    node.set_attr("pads", [*starts.tolist(), *np.maximum(ends, 0).tolist()])
    node.set_attr("output_padding", np.maximum(-ends, 0).tolist())
    nn.conv_convert_inputs(graph, node, with_kernel=True, spatial=len(window), quantization_axis=1)


@_handles("ResizeBilinear", "ResizeBicubic", "ResizeNearestNeighbor")
def _resize(graph: Any, node: Any, **_: Any) -> None:
    """By sizes: with tf2onnx's scales, 7 to 25 rounds to 24."""
    image, size = node.input[:2]
    is_centred, is_aligned = map(node.get_attr_value, ("half_pixel_centers", "align_corners"))
    grid = "half_pixel" if is_centred else "align_corners" if is_aligned else "asymmetric"
    settings: dict[str, Any] = {"mode": "linear", "coordinate_transformation_mode": grid}
    if node.type == "ResizeNearestNeighbor":
        rounding = "floor" if grid == "asymmetric" else "round_prefer_ceil"
        settings |= {"mode": "nearest", "nearest_mode": rounding}
    elif graph.get_dtype(image) != TensorProto.FLOAT:  # TensorFlow's result is float32
        image = _before(graph, node, "Cast", image, to=TensorProto.FLOAT)
    if node.type == "ResizeBicubic":
        settings |= {"mode": "cubic", "cubic_coeff_a": -0.5 if is_centred else -0.75}
        settings["exclude_outside"] = int(bool(is_centred))
    image = _before(graph, node, "Transpose", image, perm=[0, 3, 1, 2])
    bounds = {"data": _before(graph, node, "Shape", image), "starts": [0], "ends": [2]}
    size = _before(graph, node, "Cast", size, to=TensorProto.INT64)
    sizes = _before(graph, node, "Concat", GraphBuilder(graph).make_slice(bounds), size, axis=0)
    resized = _before(graph, node, "Resize", image, "", "", sizes, **settings)
    _replace(graph, node, "Transpose", resized, perm=[0, 2, 3, 1])
