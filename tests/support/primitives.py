"""A target that takes only the primitives, and a check of a graph's translation for it."""

from __future__ import annotations

import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx.reference import ReferenceEvaluator

from irconv.backends.onnx import OnnxTarget
from irconv.core.graph import is_ranked, kind, present
from irconv.core.onnx_io import runtime
from irconv.core.ops import limits, support
from irconv.passes import manager
from irconv.passes.enter.lift import lift
from irconv.passes.enter.tidy import tidy

SIZES = ({"N": 2, "M": 5, "L": 4}, {"N": 3, "M": 7, "L": 6})

_ANY_FORM = """
    Abs Add And Cast Ceil Clip Concat ConstantOfShape Conv Cos Div Equal Erf Exp Expand Flatten
    Floor Gather GatherElements Gelu Greater GreaterOrEqual Identity If IsInf IsNaN LeakyRelu Less
    LessOrEqual Log LogSoftmax Loop MatMul Max Min Mod Mul Neg NonZero Not Or Pow Range Reciprocal
    Relu Reshape Round Shape Sigmoid Sign Sin Softmax Softplus Sqrt Sub Tanh Tile TopK Transpose
    Where Xor AveragePool BitwiseAnd GlobalAveragePool LayerNormalization MaxPool RandomNormalLike
    RandomUniformLike
"""
_FIXED_AXES = "Pad ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum Slice Squeeze Unsqueeze"
_LIMITS = {
    **{name: [] for name in _ANY_FORM.split()},
    **{name: [limits.COMPUTED_AXES] for name in _FIXED_AXES.split()},
    "ArgMax": [limits.attribute_outside("select_last_index", 0)],
    "ArgMin": [limits.attribute_outside("select_last_index", 0)],
    "CumSum": [
        limits.COMPUTED_AXES,
        limits.attribute_outside("exclusive", 0),
        limits.attribute_outside("reverse", 0),
    ],
    "GatherND": [limits.attribute_outside("batch_dims", 0)],
    "ScatterND": [limits.MEAN_REDUCTION],
    "Split": [limits.COMPUTED_PARTS],
}


class Primitives(OnnxTarget):
    name = "primitives"

    def objection(self, node: ir.Node) -> support.Limit | None:
        if kind(node) not in _LIMITS:
            return support.NO_ENTRY
        if not is_ranked(node):
            return support.UNKNOWN_RANK
        if any(str(x.dtype.numpy()) not in limits.PRIMITIVE_DTYPES for x in present(node)):
            return support.Limit("a rare dtype")
        return next((item for item in _LIMITS[kind(node)] if item.applies(node)), None)


def _arrays(graph: onnx.GraphProto, sizes: Mapping[str, int], given: Mapping[str, Any]) -> dict:
    rng, arrays = np.random.default_rng(0), {}
    for value in graph.input:
        tensor = value.type.tensor_type
        element = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
        shape = [sizes.get(dim.dim_param, dim.dim_value) for dim in tensor.shape.dim]
        contents = given.get(value.name)
        if isinstance(contents, range):
            contents = rng.integers(contents.start, contents.stop, shape)
        elif contents is not None:
            contents = np.resize(contents, shape)
        elif element in (np.int8, np.uint8):
            contents = rng.integers(0, 256, shape)
        else:
            contents = rng.random(shape) < 0.5 if element == np.bool_ else rng.normal(size=shape)
        arrays[value.name] = np.asarray(contents).astype(element)
    return arrays


def build(text: str, constant: str = "", opset: int = 21, **given: Any) -> onnx.ModelProto:
    """A model from a graph's text, with the inputs named in `constant` as its weights."""
    header = f'<ir_version: 10, opset_import: ["": {opset}, "com.microsoft": 1]> graph '
    model = onnx.parser.parse_model(header + text)
    arrays = _arrays(model.graph, SIZES[0], given)
    for value in [value for value in model.graph.input if value.name in constant.split()]:
        model.graph.initializer.append(onnx.numpy_helper.from_array(arrays[value.name], value.name))
        model.graph.input.remove(value)
    return model


def legalised(source: onnx.ModelProto) -> ir.Model:
    model, goal = ir.from_proto(source), manager.Goal(Primitives())
    tidy(model)
    model = lift(model)
    list(manager.run(model, manager.plan(goal), goal))
    return model


def run(model: onnx.ModelProto | ir.Model, feeds: Sequence[dict]) -> list[list[np.ndarray]]:
    with tempfile.TemporaryDirectory() as name:
        if isinstance(model, ir.Model):
            Primitives().emit(model, Path(name), "test")
        else:
            onnx.save(model, Path(name, "model.onnx"))
        session = runtime.Session(Path(name, "model.onnx"))
        return [session.run([y.name for y in _outputs(model)], feed) for feed in feeds]


def _outputs(model: onnx.ModelProto | ir.Model) -> Sequence[Any]:
    return model.graph.outputs if isinstance(model, ir.Model) else model.graph.output


def _assert_shapes_foreseen(source: onnx.ModelProto, wanted: Sequence[Sequence[Any]]) -> None:
    """What is inferred before a decomposition may be folded into the nodes after it."""
    tidy(model := ir.from_proto(source))
    outputs = lift(model).graph.outputs
    for sizes, arrays in zip(SIZES, wanted, strict=True):
        for value, array in zip(outputs, arrays, strict=True):
            if value.shape is not None:
                said = [dim if isinstance(dim, int) else sizes.get(str(dim)) for dim in value.shape]
                assert all(a in (b, None) for a, b in zip(said, array.shape, strict=True)), said


def compare(
    source: onnx.ModelProto, levels: int = 0, by_definition: bool = False, **given: Any
) -> ir.Model:
    """Run the source and its translation at two sizes. Integers may differ by `levels`.

    The source runs in onnxruntime, or `by_definition` in onnx's reference implementation.
    """
    feeds = [_arrays(source.graph, sizes, given) for sizes in SIZES]
    if by_definition:
        wanted = [ReferenceEvaluator(source).run(None, feed) for feed in feeds]
    else:
        wanted = run(source, feeds)
    _assert_shapes_foreseen(source, wanted)
    model = legalised(source)
    for results, expected in zip(run(model, feeds), wanted, strict=True):
        for got, want in zip(results, expected, strict=True):
            assert (got.dtype, got.shape) == (want.dtype, want.shape)
            if want.dtype.kind == "f":
                np.testing.assert_allclose(got, want, rtol=1e-4, atol=5e-5)
            else:
                np.testing.assert_allclose(got.astype(int), want.astype(int), rtol=0, atol=levels)
    return model


def check(
    text: str,
    constant: str = "",
    opset: int = 21,
    levels: int = 0,
    by_definition: bool = False,
    **given: Any,
) -> ir.Model:
    """`given` says what an input holds: a range to draw from, or numbers to repeat."""
    return compare(build(text, constant, opset, **given), levels, by_definition, **given)
