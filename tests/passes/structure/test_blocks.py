"""Repeated blocks become classes and functions, with or without the source's names."""

import ast
import subprocess
import sys

import onnx
import pytest
import pytorch_networks as networks
import torch
from helpers import build, check, parse

from irconv.backends.printer import progressions
from irconv.backends.runners import model_file

IDS = [{"ids": [[3, 0, 7, 19, 1]]}]


def exported(net, example, folder, dynamo):
    path = folder / "model.onnx"
    names = ["ids" if example.dtype == torch.int64 else "x"]
    torch.onnx.export(networks.seeded(net), (example,), path, input_names=names, dynamo=dynamo)
    return onnx.load(path)


def anonymous(model):
    """Only the inputs keep their names."""
    bare = onnx.ModelProto.FromString(model.SerializeToString())
    graph, names = bare.graph, {"": "", **{value.name: value.name for value in model.graph.input}}
    for item in (*graph.initializer, *graph.output, *graph.value_info):
        item.name = names.setdefault(item.name, str(len(names)))
    for node in graph.node:
        for side in (node.input, node.output):
            side[:] = [names.setdefault(name, str(len(names))) for name in side]
        node.ClearField("name")
        node.ClearField("metadata_props")
    return bare


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    folder = tmp_path_factory.mktemp("exports")
    image, ids = torch.zeros(1, 3, 20, 20), torch.ones(1, 5, dtype=torch.int64)
    found = {}
    for name, net, example in (
        ("resnet", networks.ResNet, image),
        ("encoder", networks.Encoder, ids),
    ):
        found[name, "dynamo"] = exported(net(), example, folder, dynamo=True)
        found[name, "script"] = exported(net(), example, folder, dynamo=False)
        found[name, "anonymous"] = anonymous(found[name, "dynamo"])
    return found


def defined(source):
    kinds = ast.ClassDef | ast.FunctionDef
    return [item.name for item in ast.parse(source).body if isinstance(item, kinds)]


def assert_clean(folder):
    for command in (["check", "--extend-select=E501,F,I"], ["format", "--check"]):
        options = "--isolated", "--no-cache", "--line-length=100", folder / "model.py"
        subprocess.run([sys.executable, "-m", "ruff", *command, *options], check=True)


@pytest.mark.parametrize("form", ["dynamo", "script", "anonymous"])
def test_a_resnet_is_one_class_with_arguments(exports, form, tmp_path):
    built = check(exports["resnet", form], "torch", tmp_path)
    assert defined(built.source) == ["Bottleneck", "Model", "load"]
    assert "in_channels: int, width: int, stride: int = 1, project: bool = False" in built.source
    assert "nn.Conv2d(width, 4 * width, 1)" in built.source
    assert "*[Bottleneck(8, 2) for _ in range(2)]" in built.source
    assert ("self.layer2 = " in built.source) == (form != "anonymous")
    assert_clean(built.folder)


@pytest.mark.parametrize("form", ["dynamo", "script", "anonymous"])
def test_an_encoder_is_a_loop_over_nested_blocks(exports, form, tmp_path):
    built = check(exports["encoder", form], "torch", tmp_path, feeds=IDS)
    assert built.source.count("scaled_dot_product_attention") == 1
    assert "for layer in self.layers:" in built.source
    assert len(defined(built.source)) >= 4
    if form == "dynamo":
        assert defined(built.source)[:2] == ["SelfAttention", "EncoderLayer"]
    assert_clean(built.folder)


def test_a_dynamic_quantiser_joins_the_module_that_reads_it(exports, tmp_path):
    from onnxruntime.quantization import quantize_dynamic

    onnx.save(exports["encoder", "script"], tmp_path / "floats.onnx")
    quantize_dynamic(tmp_path / "floats.onnx", tmp_path / "int8.onnx")
    built = build(tmp_path / "int8.onnx", "torch", tmp_path, verify=True)
    assert built.report.verification.status == "passed"
    assert "for layer in self.layers:" in built.source
    blocks = built.source[built.source.index("class ") :]
    assert "-> tuple" not in blocks  # none hands on a scale and a zero point
    assert ".to(torch.uint8)" not in built.source
    assert ".to(torch.int32)" not in built.source


def test_a_class_without_members_has_no_constructor(tmp_path):
    class Gate(torch.nn.Module):
        def forward(self, x):
            return torch.tanh(x[:, :2]) * torch.sigmoid(x[:, 2:])

    net = torch.nn.Sequential(torch.nn.Linear(3, 4), Gate(), torch.nn.Linear(2, 4))
    model = exported(net, torch.zeros(2, 3), tmp_path, dynamo=True)
    built = check(model, "torch", tmp_path, trainable=True)
    assert "class Gate(nn.Module):\n    def forward(" in built.source


@pytest.mark.parametrize(("name", "feeds"), [("resnet", [{}]), ("encoder", IDS)])
def test_keras_gets_functions_and_loops(exports, name, feeds, tmp_path):
    built = check(exports[name, "dynamo"], "keras", tmp_path, feeds=feeds)
    assert {"resnet": "bottleneck", "encoder": "encoder_layer"}[name] in defined(built.source)
    assert "for i in range(" in built.source
    assert not built.report.custom_layers
    assert_clean(built.folder)


def test_the_pass_can_be_skipped(exports, tmp_path):
    built = check(exports["resnet", "dynamo"], "torch", tmp_path, skip_passes=["structure"])
    assert defined(built.source) == ["Model", "load"]


def chain(count, block, weights, last="Neg"):
    """`block` and `weights` are texts for the instance `i`, from `t{i}` to `t{j}`."""
    body = " ".join(block.format(i=i, j=i + 1) for i in range(count))
    held = ", ".join(dict.fromkeys(weights.format(i=i) for i in range(count)))
    return parse(f"(float[N,4,H,W] t0) => (y) <{held}> {{ {body} y = {last}(t{count}) }}")


RESIDUAL = "c{i} = Conv(t{i}, %s) r{i} = Tanh(c{i}) t{j} = Add(t{i}, r{i})"


def test_keras_keeps_the_names_of_layers_in_blocks_for_fine_tuning(tmp_path):
    import keras

    for names in ('"stage{i}_mix/kernel"', '"mix{i}_{i}x/kernel"'):
        model = chain(6, RESIDUAL % names, f"float[4,4,1,1] {names}")
        built = check(model, "keras", tmp_path, trainable=True)
        net = keras.saving.load_model(built.folder / "model.keras")
        wanted = [names.format(i=i).strip('"').removesuffix("/kernel") for i in range(6)]
        assert [layer.name for layer in net.layers if layer.weights] == wanted
        assert ("for i in range(6)" in built.source) == ("stage" in names)


@pytest.mark.parametrize("target", ["torch", "keras"])
def test_a_weight_that_blocks_share_stays_one(target, tmp_path):
    built = check(
        chain(6, RESIDUAL % "kernel", "float[4,4,1,1] kernel"), target, tmp_path, trainable=True
    )
    net = model_file.run(built.folder).load()
    assert len(list(net.parameters() if target == "torch" else net.weights)) == 1


@pytest.mark.parametrize("target", ["torch", "keras"])
def test_scopes_stay_text(target, tmp_path):
    model = chain(6, RESIDUAL % "w{i}", "float[4,4,1,1] w{i}")
    for index, node in enumerate(model.graph.node[:-1]):
        node.name = f"/{{0}}'\"\n(class)/import os.{index // 3}/{node.op_type}"
    built = check(model, target, tmp_path)
    assert len(defined(built.source)) == 3
    assert "import os" not in built.source


def test_a_deep_chain_is_a_few_lines(tmp_path):
    model = chain(700, RESIDUAL % "w{i}", "float[4,4,1,1] w{i}")
    assert build(model, "torch", tmp_path).source.count("\n") < 45


@pytest.mark.parametrize(
    "codes",
    [
        ["f(64, 'a')", "f(96, 'a')", "f(128, 'a')", "f(7, 'a')"],
        ["f(1, 'b_9')", "f(3, 'b_10')", "f(5, 'b_11')", "f(5, 'b_11')", "f(5, 'b_11')"],
        ["f(-1, 9)", "f(-2, 6)", "f(-3, 3)"],
        ["f(1e-10)", "f(1e-11)", "f(1e-12)", "f(0.1)", "f(0.2)", "f(0.3)"],
        ["f1(0)", "f2(0)", "f3(0)", "f(2 ** 1)", "f(2 ** 3)", "f(2 ** 5)"],
    ],
)
def test_a_loop_makes_the_calls_that_it_stands_for(codes):
    scope = {name: lambda *given, name=name: (name, given) for name in ("f", "f1", "f2", "f3")}
    runs = list(progressions.find(codes, fewest=3))
    made = [call for run in runs for call in eval(f"[{run.code} {run.header}]", scope)]
    assert made == [eval(code, scope) for code in codes]


@pytest.mark.parametrize(("stride", "options"), [(1, {}), (2, {}), (1, {"trainable": True})])
def test_on_request_many_pointwise_convolutions_are_dense_layers(stride, options, tmp_path):
    model = chain(16, RESIDUAL % "w{i}", "float[4,4,1,1] w{i}")
    last = onnx.helper.make_node("Conv", ["t16", "w0"], ["y"], strides=[stride] * 2)
    model.graph.node[-1].CopyFrom(last)
    passes = ["channels-last", "layout", "pointwise-to-dense"]
    source = check(model, "keras", tmp_path, passes=passes, **options).source
    is_dense = stride == 1 and not options
    assert ("Dense(" in source, "Conv2D(" in source) == (is_dense, not is_dense)
