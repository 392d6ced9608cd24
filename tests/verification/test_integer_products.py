"""The reference is exact where onnxruntime's own kernels overflow on some processors."""

import numpy as np
import onnx
import pytest
from helpers import build, parse

from irconv.core.onnx_io import runtime

DEPTH = 64
STORED = """<float one = {1}, float step = {20000}, uint8 u = {3}, int8 s = {-2},
    int8[2] columns = {-2, -2}, float[2] ones = {1, 1}, bool yes = {1}>"""
BRANCH = "() => (int32[1,2] {0}) {{ {0} = MatMulInteger(x, w) }}"
PLAIN, CENTRED = DEPTH * 255 * 127, DEPTH * (255 - 3) * (127 + 2)


def model_of(node, result, x_type="uint8", w_type="int8"):
    x_shape, w_shape = ((1, DEPTH, 1, 1), (2, DEPTH, 1, 1))
    if "Conv" not in node:
        x_shape, w_shape = (1, DEPTH), (DEPTH, 2)
    model = parse(f"({x_type}{list(x_shape)} x) => ({result}[] y) {STORED} {{ y = {node} }}")
    w = np.full(w_shape, np.iinfo(w_type).max, w_type)
    model.graph.initializer.append(onnx.numpy_helper.from_array(w, "w"))
    x = np.full(x_shape, 127 if x_type == "int8" else 255, x_type.replace("float", "float32"))
    return model, x


@pytest.mark.parametrize(
    ("node", "types", "want"),
    [
        ("MatMulInteger(x, w)", ["int32"], PLAIN),
        ("MatMulInteger(x, w, u, columns)", ["int32"], CENTRED),
        ("MatMulInteger(x, w)", ["int32", "int8"], DEPTH * 127 * 127),
        ("ConvInteger(x, w, s, u)", ["int32", "int8", "uint8"], CENTRED),
        ("QLinearMatMul(x, one, u, w, one, s, step, u)", ["uint8"], round(CENTRED / 2e4) + 3),
        ("QLinearConv(x, one, u, w, ones, columns, step, u)", ["uint8"], round(CENTRED / 2e4) + 3),
        ("com.microsoft.QGemm(x, one, u, w, ones, columns)", ["float"], CENTRED),
        ("com.microsoft.MatMulIntegerToFloat(x, w, one, ones)", ["float"], PLAIN),
        ("com.microsoft.DynamicQuantizeMatMul(x, w, ones)", ["float", "float"], PLAIN),
        (
            f"If(yes) <then_branch = a {BRANCH.format('t')}, else_branch = b {BRANCH.format('e')}>",
            ["int32"],
            PLAIN,
        ),
    ],
)
def test_the_largest_products_add_up(tmp_path, node, types, want):
    model, x = model_of(node, *types)
    onnx.save(model, tmp_path / "model.onnx")
    (got,) = runtime.Session(tmp_path / "model.onnx").run(["y"], {"x": x})
    assert got.flatten().tolist() == [want, want]


@pytest.mark.parametrize("target", ["onnx", "torch"])
def test_a_product_of_mixed_signs_raises_no_false_alarm(tmp_path, target):
    model, _ = model_of("MatMulInteger(x, w, u, s)", "int32")
    assert build(model, target, tmp_path, verify=True).report.verification.status == "passed"
