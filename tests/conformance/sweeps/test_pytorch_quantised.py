"""Models that `torch.ao.quantization` converted, against PyTorch's quantised kernels."""

import pytest
import torch
import torch.nn.functional as F
from pytorch_code import check, normal
from pytorch_training import net
from torch import nn
from torch.ao import quantization
from torch.ao.nn.quantized import FloatFunctional
from torch.ao.quantization import quantize_fx

import irconv
from irconv.frontends.pytorch.quantised import twin

pytestmark = pytest.mark.filterwarnings("ignore")
IMAGES = [(normal(2, 4, 8, 8),), (normal(1, 4, 12, 10),)]


def static(forward, fuse=(), shape=(16, 4, 8, 8), **parts):
    stubs = {"enter": quantization.QuantStub(), "leave": quantization.DeQuantStub()}
    source = net(lambda self, x: self.leave(forward(self, self.enter(x))), **stubs, **parts).eval()
    source = quantization.fuse_modules(source, list(fuse)) if fuse else source
    source.qconfig = quantization.get_default_qconfig("x86")
    for part in source.modules():
        if isinstance(part, nn.ConvTranspose2d):
            part.qconfig = quantization.default_qconfig
    (source := quantization.prepare(source))(normal(*shape))
    return quantization.convert(source)


LAYERS = {
    "conv": lambda: nn.Conv2d(4, 6, 3, 2, 1, groups=2),
    "reflected": lambda: nn.Conv2d(4, 6, 3, padding=1, padding_mode="reflect"),
    "transposed": lambda: nn.ConvTranspose2d(4, 3, 3, 2, 1, 1),
    "linear": lambda: nn.Linear(8, 5),
    "batch_norm": lambda: nn.BatchNorm2d(4),
    "layer_norm": lambda: nn.LayerNorm(8),
    "group_norm": lambda: nn.GroupNorm(2, 4),
    "instance_norm": lambda: nn.InstanceNorm2d(4, affine=True),
    "max_pool": lambda: nn.MaxPool2d(2),
    "avg_pool": lambda: nn.AvgPool2d(2),
    "adaptive_pool": lambda: nn.AdaptiveAvgPool2d(2),
    "nearest": lambda: nn.Upsample(scale_factor=2),
    "bilinear": lambda: nn.Upsample(size=11, mode="bilinear"),
    "relu6": lambda: nn.ReLU6(inplace=True),
    **{kind.__name__: kind for kind in (nn.ReLU, nn.Hardswish, nn.Hardsigmoid, nn.Hardtanh)},
    **{kind.__name__: kind for kind in (nn.ELU, nn.LeakyReLU, nn.Sigmoid, nn.Tanh, nn.Dropout)},
}
FUNCTIONS = {
    "add": lambda f, x: f.add(x, x.transpose(2, 3)),
    "add_relu": lambda f, x: f.add_relu(x, x.transpose(2, 3)),
    "mul": lambda f, x: f.mul(x, x.transpose(2, 3)),
    "cat": lambda f, x: f.cat([x, x.sigmoid()], 1),
    "plain_cat": lambda f, x: torch.cat([x, x.relu()], 1),
    "add_scalar": lambda f, x: f.add_scalar(x, 0.3),
    "add_large_scalar": lambda f, x: f.add_scalar(x, 30.0),
    "mul_scalar": lambda f, x: F.hardtanh(f.mul_scalar(x, -0.7)),
    "mean": lambda f, x: x.mean((2, 3)),
    "pad": lambda f, x: F.pad(x, [1, 1], value=0.5),
}


@pytest.mark.parametrize("name", [*LAYERS, *FUNCTIONS])
def test_each_operator_rounds_as_pytorch_does(name):
    if name in LAYERS:
        source = static(lambda self, x: self.layer(x), layer=LAYERS[name]())
    else:
        source = static(lambda self, x: FUNCTIONS[name](self.f, x), f=FloatFunctional())
    x = normal(8, 4, 8, 8)
    with torch.no_grad():
        got, expected = twin.traceable(source, False)(x), source(x)
    assert (~torch.isclose(got, expected, atol=1e-5)).float().mean() < 0.01
    assert (got - expected).abs().max() < 0.02 * expected.abs().max()


@pytest.mark.parametrize("target", ["torch", "keras", "onnx"])
def test_a_residual_network(target, tmp_path):
    def forward(self, x):
        y = self.sum.add_relu(self.relu(self.norm(self.conv(x))), x)
        y = self.join.cat([F.max_pool2d(y, 2), F.avg_pool2d(x, 2)], 1)
        return self.head(F.adaptive_avg_pool2d(y, 1).flatten(1))

    parts = {"conv": nn.Conv2d(4, 4, 3, padding=1), "norm": nn.BatchNorm2d(4), "relu": nn.ReLU()}
    parts |= {"sum": FloatFunctional(), "join": FloatFunctional(), "head": nn.Linear(8, 5)}
    source = static(forward, [["conv", "norm", "relu"]], **parts)
    check(source, "x:Nx4xHxW", IMAGES, tmp_path, target, 0.02, verify=True)


def test_a_model_from_graph_mode(tmp_path):
    source = net(lambda self, x: self.conv(x).relu() + x, conv=nn.Conv2d(4, 4, 1)).eval()
    mapping = quantization.get_default_qconfig_mapping("x86")
    (source := quantize_fx.prepare_fx(source, mapping, IMAGES[0]))(*IMAGES[0])
    source = quantize_fx.convert_fx(source)
    check(source, "x:Nx4xHxW", IMAGES, tmp_path, within=0.02, verify=True)


@pytest.mark.parametrize("dtype", [torch.qint8, torch.float16])
def test_dynamic_linear_layers(dtype, tmp_path):
    source = net(lambda self, x: self.b(self.a(x).relu()))
    source = quantization.quantize_dynamic(source, dtype=dtype)
    feeds = [(normal(3, 4, scale=scale),) for scale in (1, 100, 1e-4, 0)]
    check(source, "x:Nx4", feeds, tmp_path, verify=True)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
@pytest.mark.parametrize("length", ["5", "L"])
def test_dynamic_recurrent_layers(kind, length, tmp_path):
    rnn = kind(3, 4, 1 + (length == "5"), batch_first=True, bidirectional=True)
    source = quantization.quantize_dynamic(net(lambda self, x: self.rnn(x), rnn=rnn))
    check(source, f"x:Nx{length}x3", [(normal(2, 5, 3),)], tmp_path, verify=kind is nn.LSTM)


def test_a_quantised_embedding(tmp_path):
    source = net(lambda self, x: self.table(x), table=nn.Embedding(6, 4))
    mapping = {nn.Embedding: quantization.float_qparams_weight_only_qconfig}
    source = quantization.quantize_dynamic(source, mapping)
    check(source, "x:NxL:int64", [(torch.tensor([[5, 0, 2]]),)], tmp_path)


def test_what_cannot_be_converted_is_named(tmp_path):
    cell = quantization.quantize_dynamic(net(lambda self, x: self.cell(x), cell=nn.GRUCell(4, 4)))
    with pytest.raises(irconv.SourceError, match=r"'cell' \(DynamicQuantizedGRUCell\)"):
        check(cell, "x:Nx4", [], tmp_path)
    with pytest.raises(irconv.SourceError, match="uses gelu on a quantised tensor"):
        check(static(lambda self, x: F.gelu(x), unused=nn.ReLU()), "x:Nx4", [], tmp_path)
    with pytest.raises(irconv.UsageError, match="cannot train"):
        check(cell, "x:Nx4", [], tmp_path, trainable=True)
