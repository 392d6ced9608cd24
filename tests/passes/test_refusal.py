"""A refusal groups nodes by their modules, and its fields keep every name."""

import pytest
from onnx import TensorProto, helper

import irconv


def refusal(names, folder):
    nodes = [
        helper.make_node("Spin", [f"t{i}"], [f"t{i + 1}"], name, domain="acme")
        for i, name in enumerate(names)
    ]
    x, y = (helper.make_tensor_value_info(f"t{i}", TensorProto.FLOAT, [2]) for i in (0, len(names)))
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("acme", 1)]
    model = helper.make_model(helper.make_graph(nodes, "g", [x], [y]), opset_imports=opsets)
    with pytest.raises(irconv.UnsupportedError) as caught:
        irconv.build(model, "torch", folder, verify=False)
    return caught.value


@pytest.mark.parametrize(
    ("names", "shown"),
    [
        (["first", "/fc/Spin"], "'first', '/fc/Spin'"),
        (
            [f"/encoder/layers.{i}/attention/Spin_{j}" for i in range(12) for j in range(2)],
            "24 nodes in encoder.layers.0-11.attention",
        ),
        (
            ["top", *(f"/s{i}/b{j}/Spin" for i in range(5) for j in (0, 2, 3)), "/s5/b0/Spin"],
            "16 nodes in s0-4.b{0,2-3}, s5.b0; 'top'",
        ),
        (["copy", *(f"copy_{i}" for i in range(1, 20))], "20 nodes named copy, copy_1-19"),
    ],
)
def test_nodes_are_grouped(names, shown, tmp_path):
    error = refusal(names, tmp_path)
    assert f"\n  acme.Spin: {shown}\n" in str(error)
    assert error.problems == {"acme.Spin": names}
