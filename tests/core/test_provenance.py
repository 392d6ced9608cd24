import numpy as np
import onnx
import pytest
from helpers import TARGETS, assert_close, build, feed_for, parse, run

from irconv.core.provenance import NodeOrigin

NET = """(float[N,3,6,5] x) => (float[N,2] y)
    <float[4,3,3,3] w, float[4] gain, float[4] var, float[2,48] m> {
    c = Conv(x, w)  n = BatchNormalization(c, gain, gain, gain, var)  alias = Identity(n)
    t = Tanh(alias)  a, b = Split <axis = 1, num_outputs = 2> (t)  e = Neg(a)
    j = Concat <axis = 1> (b, e)
    f = Flatten(j)  logits = Gemm <transB = 1> (f, m)  y = Softmax(logits) }"""


@pytest.mark.parametrize("target", [*TARGETS, "savedmodel", "tflite"])
def test_the_written_files_give_the_sources_inner_tensors(tmp_path, target):
    names, model = ["n", "alias", "t", "b", "j", "logits"], parse(NET)
    built = build(model, target, tmp_path)
    assert "c" not in built.provenance["tensors"]  # folded away, so no tensor is it
    _, inner = built.runner(names)(feed := feed_for(model))
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    for name, want in zip(names, run(model, feed)[1:], strict=True):
        assert_close(inner[name], want, name)


def test_a_weights_steps_lead_from_the_source_to_what_is_stored(tmp_path):
    import keras

    model = parse(NET)
    built = build(model, "keras", tmp_path)
    origins = built.provenance["weights"]
    (key,) = (key for key, origin in origins.items() if origin["name"] == "m")
    weight = onnx.numpy_helper.to_array(model.graph.initializer[-1])
    for step, detail in origins[key]["steps"]:
        weight = weight.transpose(detail) if step == "transpose" else weight.reshape(detail[1])
    layer = keras.saving.load_model(built.folder / "model.keras").get_layer(key.split("/")[0])
    np.testing.assert_array_equal(layer.kernel, weight)
    assert ["compute", ["gain", "gain", "gain", "var"]] in origins["conv/kernel"]["steps"]


@pytest.mark.parametrize("target", ["torch", "keras"])
def test_layers_are_named_after_their_weights_or_scopes(tmp_path, target):
    model = parse("""(float[1,2,4,4] x) => (float[1,2,4,4] y) <float[2,2,1,1] w, float[2,2,1,1] v> {
        c = Conv(x, w)  y = Conv(c, v) }""")
    model.graph.initializer[0].name = model.graph.node[0].input[1] = "stem.conv.weight"
    model.graph.node[1].name = "/head/project/Conv"
    source = build(model, target, tmp_path).source
    assert "stem_conv" in source
    assert "head_project" in source


@pytest.mark.parametrize(
    ("name", "scope", "text"),
    [
        ("_to_copy_7", ("layers", "0", "mlp"), "Cast in 'layers.0.mlp'"),
        ("/mlp/Cast", ("mlp",), "Cast '/mlp/Cast'"),
        ("_to_copy_7", (), "Cast '_to_copy_7'"),
    ],
)
def test_messages_name_a_node_by_its_module(name, scope, text):
    assert str(NodeOrigin(name, "Cast", scope)) == text
