"""Small ONNX sources of any opset, and onnxruntime as the judge of what is built from them."""

import os

import numpy as np
import onnx

import irconv

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import onnxruntime

CNN = """(float[N,3,8,8] x) => (float[N,5] y) <float[4,3,3,3] w, float[4,5] m> {
    c = Conv(x, w)  r = Relu(c)  p = GlobalAveragePool(r)  f = Flatten(p)  y = MatMul(f, m) }"""


def model_of(text, opset=17):
    """A graph in ONNX's text form. A float tensor declared without values gets positive ones."""
    imports = f'"" : {opset}' + ', "own" : 1' * ("own." in text)
    text = f"<ir_version: 10, opset_import: [{imports}]> main {text.replace('<>', '')}"
    model = onnx.parser.parse_model(text)
    _fill(model.graph)
    return model


def _fill(graph):
    for seed, info in enumerate(graph.value_info):
        shape = [dim.dim_value for dim in info.type.tensor_type.shape.dim]
        values = np.random.default_rng(seed).uniform(0.1, 1, shape).astype(np.float32)
        graph.initializer.append(onnx.numpy_helper.from_array(values, info.name))
    graph.ClearField("value_info")
    for item in (item for node in graph.node for item in node.attribute if item.HasField("g")):
        _fill(item.g)


def built_model(source, folder, **options):
    irconv.build(source, "onnx", folder / "built", verify=False, **options)
    return onnx.load(folder / "built/model.onnx")


def feed_for(model):
    """Each free size is 3."""
    rng, stored = np.random.default_rng(1), {tensor.name for tensor in model.graph.initializer}
    return {
        value.name: np.asarray(
            rng.normal(size=[max(dim.dim_value, 0) or 3 for dim in tensor.shape.dim]),
            onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type),
        )
        for value in model.graph.input
        if value.name not in stored and (tensor := value.type.tensor_type)
    }


def run(model, feed):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feed)


def assert_same_numbers(source, built):
    feed = feed_for(source)
    for got, want in zip(run(built, feed), run(source, feed), strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-5, strict=True)
