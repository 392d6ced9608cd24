"""Files that are written one weight at a time, against the libraries that hold them all."""

import ml_dtypes
import numpy as np
import onnx
import onnx_ir as ir
import pytest
from helpers import parse

from irconv.backends.tf.target import FILE, TensorFlowTarget, frozen_graph
from irconv.core import weights
from irconv.core.onnx_io import onnx_file
from irconv.passes.enter.lift import lift
from irconv.passes.enter.tidy import tidy


def assorted_model():
    model = ir.from_proto(parse("(float[2] x) => (y) <float[2] w> { y = Add(x, w) }"))
    model.doc_string, model.graph.doc_string, model.metadata_props["key"] = "a", "b", "c"
    numbers = np.random.default_rng(0).integers(0, 7, (131, 77))
    tensors = {"text": ir.StringTensor(np.array([b"one", b"two"]))}
    for element in map(np.dtype, [bool, np.float32, np.int64, ml_dtypes.bfloat16, ml_dtypes.int4]):
        matrix = weights.from_array(numbers.astype(element))
        tensors[f"{element}"] = matrix.const_value
        tensors[f"{element}.lazy"] = weights.transpose(matrix, (1, 0)).const_value
        tensors[f"{element}.scalar"] = ir.Tensor(np.ones((), element), metadata_props={"a": "b"})
        tensors[f"{element}.empty"] = ir.Tensor(np.ones((0, 3), element), doc_string="none")
    for name, tensor in tensors.items():
        model.graph.register_initializer(weights.from_tensor(tensor, name))
    return model


def test_an_onnx_file_is_the_one_that_protobuf_writes(tmp_path):
    model = assorted_model()
    onnx_file.write(model, tmp_path / "model.onnx", external=False)
    assert (tmp_path / "model.onnx").read_bytes() == ir.to_proto(model).SerializeToString()


def test_external_data_holds_the_same_weights(tmp_path):
    model = assorted_model()
    onnx_file.write(model, tmp_path / "model.onnx", external=True)
    assert (tmp_path / "model.onnx").stat().st_size < 5000
    loaded, expected = (
        {tensor.name: onnx.numpy_helper.to_array(tensor).tolist() for tensor in graph.initializer}
        for graph in (onnx.load(tmp_path / "model.onnx").graph, ir.to_proto(model).graph)
    )
    assert loaded == expected


@pytest.mark.parametrize("element", ["float", "float16", "double", "int8", "int64", "bool"])
def test_a_frozen_graph_is_the_one_that_tensorflow_writes(element, tmp_path):
    text = f"(int64[N] i) => (y) <{element}[70,30] table> {{ y = Gather(table, i) }}"
    tidy(model := ir.from_proto(parse(text)))
    TensorFlowTarget().emit(lift(model), tmp_path, "net")
    expected = frozen_graph(model, str)[0].as_graph_def()
    assert (tmp_path / FILE).read_bytes() == expected.SerializeToString(deterministic=True)
