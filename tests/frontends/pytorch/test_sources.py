"""PyTorch models of many kinds. Verification compares each build with PyTorch itself."""

import collections
import copy

import helpers
import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import irconv
from irconv.core import provenance
from irconv.driver.load import Importer
from irconv.options import SourceOptions

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


@pytest.fixture
def build(tmp_path):
    def build(source, *inputs, target="onnx", **options):
        options = {"verify": True, "dump_passes": tmp_path / "dumps"} | options
        built = helpers.build(source, target, tmp_path, inputs=inputs, **options)
        built.imported = onnx.load(tmp_path / "dumps/00-input.onnx").graph
        if options["verify"]:
            assert built.report.verification.framework == "torch"
        return built

    return build


class ConcatPool(nn.Module):
    def __init__(self):
        super().__init__()
        self.ap, self.mp = nn.AdaptiveAvgPool2d(1), nn.AdaptiveMaxPool2d(1)

    def forward(self, x):
        return torch.cat([self.mp(x), self.ap(x)], 1)


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        norm = nn.BatchNorm2d(4, eps=1e-3, momentum=0.25)
        self.body = nn.Sequential(nn.Conv2d(3, 4, 3, bias=False), norm, nn.ReLU(inplace=True))
        self.head = nn.Sequential(
            ConcatPool(), nn.Flatten(), nn.BatchNorm1d(8), nn.Dropout(0.25), nn.Linear(8, 5)
        )
        norm.running_mean.normal_()

    def forward(self, image):
        return self.head(self.body(image))


class Function(nn.Module):
    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            self.add_module(name, part)

    def forward(self, x):
        return self.function(self, x)


def saved_as(form, net, example, path):
    if form == "traced":
        torch.jit.trace(net.eval(), example).save(path)
    elif form == "scripted":
        torch.jit.script(net).save(path)
    else:
        free = ({0: torch.export.Dim.DYNAMIC},)
        with path.open("wb") as file:
            torch.export.save(torch.export.export(net.eval(), example, dynamic_shapes=free), file)
    return path


def ports(built):
    return [(port.name, port.shape) for port in built.report.inputs + built.report.outputs]


@pytest.mark.parametrize("form", ["live", "traced", "scripted", "program"])
def test_layers_keep_their_names_and_settings(form, build, tmp_path):
    source = net = Classifier()
    if form != "live":
        source = saved_as(form, net, (torch.zeros(2, 3, 8, 9),), tmp_path / "model.bin")
    built = build(source, *["image:Nx3x8x9"] * (form != "program"), trust=True)
    assert ports(built) == [("image", ("N", 3, 8, 9)), ("output", ("N", 5))]
    held = {item.name: onnx.numpy_helper.to_array(item) for item in built.imported.initializer}
    assert {key for key in net.state_dict() if "num_batches" not in key} <= set(held)
    nodes = {node.op_type: node for node in reversed(built.imported.node)}
    settings = {item.name: item.f for item in nodes["BatchNormalization"].attribute}
    assert (settings["epsilon"], settings["momentum"]) == pytest.approx((1e-3, 0.75))
    _, rate = nodes["Dropout"].input
    assert held[rate] == 0.25


def test_a_live_module_is_left_as_it_was(build, capfd):
    net = nn.DataParallel(Classifier()).train()
    net.module.body[1].eval()
    before, modes = copy.deepcopy(net.state_dict()), [part.training for part in net.modules()]
    built = build(net, "image:Nx3x8x8", target="torch", trainable=True)
    assert [part.training for part in net.modules()] == modes
    assert all(torch.equal(item, before[key]) for key, item in net.state_dict().items())
    assert capfd.readouterr() == ("", "")
    assert "nn.Dropout(" in built.source and "bias=False" in built.source


def test_buffers_do_not_become_parameters(build):
    net = Function(lambda m, x: m.dense(x - m.mean), dense=nn.Linear(3, 2))
    net.register_buffer("mean", torch.randn(3))
    built = build(net, "x:Nx3", target="torch", trainable=True, verify=False)
    assert "self.mean = nn.Buffer(" in built.source


def test_a_script_keeps_its_control_flow(build):
    class Branching(nn.Module):
        def forward(
            self, x, gain: float = 2.0, flip: bool = False, mask: torch.Tensor | None = None
        ):
            if mask is not None:
                x = x * mask
            if x.sum() > 0:
                return x * gain
            return -x if flip else x

    built = build(torch.jit.script(Branching()), "x:Nx3", fix={"flip": True})
    x = np.ones((2, 3), np.float32)
    for given, expected in ((x, 2 * x), (-x, x)):
        helpers.assert_close(built.runner()({"x": given})[0][0], expected)


@pytest.mark.parametrize("shape", ["Nx3x8x9", "Nx3xHxW"])
def test_concat_pooling_reaches_a_frozen_graph_without_transposes(shape, tmp_path):
    net, x = Classifier().eval(), torch.randn(3, 3, 8, 9)
    built = helpers.build(net, "tf", tmp_path, inputs=[f"image:{shape}"])
    assert [name for name, _ in ports(built)] == ["image:0", "output:0"]
    assert built.report.inputs[0].perm == (0, 2, 3, 1)
    assert not built.operators()["Transpose"]
    helpers.assert_close(built.runner()({"image": x.numpy()})[0][0], net(x).detach().numpy())


def test_shared_parameters_stay_one_and_equal_ones_two(build):
    class Tied(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.decode = nn.Embedding(9, 4), nn.Linear(4, 9, bias=False)
            self.first, self.second = nn.LayerNorm(4), nn.LayerNorm(4)
            self.decode.weight = self.embed.weight

        def forward(self, tokens):
            return self.decode(self.second(self.first(self.embed(tokens)).relu()))

    for net in (Tied(), torch.jit.script(Tied())):
        names = {item.name for item in build(net, "tokens:NxL:int64").imported.initializer}
        assert {"embed.weight", "first.weight", "second.weight"} <= names
        assert "decode.weight" not in names


def test_ports_follow_forward(build):
    class Several(nn.Module):
        def forward(self, left, unused=None, right=None, double: bool = False, *, gain):
            total = (left + right) * gain * (2 if double else 1)
            return {"sum": total, "none": None, "again": (total, left)}

    built = build(Several(), "left:Nx3", "right:Nx3", fix={"double": "true", "gain": "0.5"})
    assert [name for name, _ in ports(built)] == [
        "left",
        "right",
        *(f"output_{i}" for i in range(3)),
    ]
    x = np.ones((2, 3), np.float32)
    helpers.assert_close(built.runner()({"left": x, "right": x})[0][0], 2 * x)


def test_a_recurrent_layer_keeps_its_length_free(build):
    rnn = nn.LSTM(3, 4, batch_first=True)
    built = build(Function(lambda m, x: m.rnn(x)[0], rnn=rnn), "x:NxLx3")
    assert ports(built) == [("x", ("N", "L", 3)), ("output", ("N", "L", 4))]
    assert built.operators()["LSTM"] == 1


def test_a_transformer_layer_keeps_its_dropout_layers(build):
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    built = build(layer, "src:NxLx8", trainable=True)
    assert collections.Counter(node.op_type for node in built.imported.node)["Dropout"] == 3


def test_a_size_that_cannot_stay_free_is_refused(build, tmp_path):
    looping = Function(lambda m, x: torch.stack([row * 2 for row in x]))
    with pytest.raises(irconv.UsageError, match="axis 0 at 2, so it cannot be left free"):
        build(looping, "x:Nx3")
    program = saved_as("program", nn.ReLU(), (torch.zeros(2, 3),), tmp_path / "model.pt2")
    with pytest.raises(irconv.UsageError, match="axis 1 at 3"):
        build(program, "input:NxC", trust=True)


def test_what_cannot_be_exported_is_refused_with_its_place(build):
    branching = Function(lambda m, x: x if float(x.sum()) > 0 else -x)
    with pytest.raises(irconv.SourceError, match=r"(?s)test_sources.py:\d+.*torch.jit.script"):
        build(branching, "x:2x3")
    counting = Function(lambda m, x: x + m.calls.add_(1))
    counting.register_buffer("calls", torch.zeros(1))
    with pytest.raises(irconv.SourceError, match="writes to calls"):
        build(counting, "x:2x3")
    assert counting.calls == 0


def test_dropout_that_is_always_on_stays_random(build):
    net = Function(lambda m, x: (F.dropout(x, 0.5), x.sin()))
    verification = build(net, "x:Nx200").report.verification
    assert verification.framework == "torch" and "random operators" in verification.method


def test_missing_or_wrong_shapes_get_the_flag(build):
    with pytest.raises(irconv.UsageError, match="--input image:Nx3x224x224") as caught:
        build(Classifier())
    assert caught.value.suggestions == [("--input", "image:Nx3x224x224")]
    with pytest.raises(irconv.UsageError, match="--input image:Nx3x224x224"):
        irconv.inspect(Classifier())
    with pytest.raises(irconv.UsageError, match=r"forward\(image\) has no parameter 'x'"):
        build(Classifier(), "x:Nx3x8x8")
    with pytest.raises(irconv.UsageError, match=r"does not run on image \(2, 1, 8, 8\)"):
        build(Classifier(), "image:Nx1x8x8")


def test_every_node_knows_its_module_and_its_upcast():
    def forward(m, x):
        with torch.no_grad():
            y = m.frozen(x) + 1
        y = F.hardtanh(y.float()).to(x.dtype)  # onnxscript translates this as a function
        return torch.cond(x.sum() > 0, torch.sin, torch.cos, (y,))

    block = Function(forward)
    block.frozen = nn.Linear(3, 3)
    model = Importer(nn.Sequential(block), SourceOptions(inputs=["input:2x3"])).graph()
    origins = {node.op_type: provenance.node_origin(node) for node in model.graph.all_nodes()}
    assert origins.pop("Gemm").scope == ("0", "frozen")
    assert {"Clip", "Sin", "Cos"} < origins.keys()
    assert {origin.scope for origin in origins.values()} == {("0",)}
    assert origins["Clip"].upcast is provenance.Upcast.INNER


def test_a_missing_translation_names_the_module(build):
    with pytest.raises(irconv.SourceError, match=r"aten._linalg_svd\S* \(in 1\)"):
        build(nn.Sequential(nn.ReLU(), Function(lambda m, x: torch.linalg.svdvals(x))), "input:3x3")
