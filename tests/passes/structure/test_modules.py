"""The generated module behaves like one that was written by hand."""

import importlib.util
import sys
import uuid

import onnx
import pytest
import pytorch_code
import pytorch_networks as networks
import torch
from helpers import check

import irconv
from irconv.backends.runners import model_file

INPUTS = {
    "ResNet": "x:Nx3x20x20",
    "Encoder": "ids:Nx7:int64",
    "Siamese": "x:Nx3x6x6",
    "Stock": "x:2x5x8",
    "chain": "input:Nx3x6x6",
}


def example(name):
    _, shape, *dtype = INPUTS[name].split(":")
    sizes = [2 if size == "N" else int(size) for size in shape.split("x")]
    generator = torch.Generator().manual_seed(0)
    return (
        torch.randint(20, sizes, generator=generator)
        if dtype
        else torch.randn(sizes, generator=generator)
    )


def converted(name, folder, **options):
    """The source, and `model.py` imported as a user would."""
    net = networks.seeded(getattr(networks, name)())
    irconv.build(net, "torch", folder, inputs=[INPUTS[name]], verify=False, **options)
    spec = importlib.util.spec_from_file_location(f"m{uuid.uuid4().hex}", folder / "model.py")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return net, module


@pytest.mark.parametrize("name", INPUTS)
def test_checkpoints_go_both_ways(name, tmp_path):
    net, module = converted(name, tmp_path / "built", trainable=True)
    x, loaded = example(name), module.load()
    torch.testing.assert_close(loaded(x), net(x))
    torch.testing.assert_close(dict(loaded.state_dict()), dict(net.state_dict()), rtol=0, atol=0)
    assert {key for key, _ in loaded.named_buffers()} >= set(net.state_dict()) - {
        key for key, _ in net.named_parameters(remove_duplicate=False)
    }

    other, bare = networks.seeded(getattr(networks, name)(), seed=1), module.Model().eval()
    bare.load_state_dict(other.state_dict())
    torch.testing.assert_close(torch.jit.script(bare)(x), other(x))
    for model in (bare, other):
        model(x).square().sum().backward()
    own = dict(bare.named_parameters(remove_duplicate=False))
    for key, parameter in other.named_parameters():
        torch.testing.assert_close(own[key].grad, parameter.grad, rtol=1e-3, atol=1e-4, msg=key)


@pytest.fixture(scope="module", params=["ResNet", "Encoder"])
def case(request, tmp_path_factory):
    net, module = converted(request.param, tmp_path_factory.mktemp("case") / "built")
    x = example(request.param)
    return module, x, net(x).detach()


def test_it_moves_to_another_device(case):
    """`meta` is the second device that every machine has. It refuses tensors left on the CPU."""
    module, x, want = case
    got = module.load().to("meta")(x.to("meta"))
    assert (got.device.type, got.shape) == ("meta", want.shape)


@pytest.mark.parametrize(("dtype", "error"), [(torch.half, 2e-2), (torch.double, 1e-5)])
def test_it_takes_another_precision(case, dtype, error):
    module, x, want = case
    got = module.load().to(dtype)(x.to(dtype) if x.is_floating_point() else x)
    assert got.dtype == dtype
    torch.testing.assert_close(got.float(), want, rtol=0, atol=error * want.abs().max())


def test_it_compiles_as_one_graph(case):
    """Without the code generator, which needs a C++ compiler and half a minute."""
    module, x, want = case
    torch.testing.assert_close(
        torch.compile(module.load(), fullgraph=True, backend="aot_eager")(x), want
    )


def test_it_exports_with_a_free_batch(case):
    module, x, want = case
    program = torch.export.export(
        module.load(), (x,), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},)
    )
    torch.testing.assert_close(program.module()(x.repeat(2, *[1] * (x.dim() - 1)))[2:], want)


def test_it_scripts(case):
    module, x, want = case
    torch.testing.assert_close(torch.jit.script(module.load())(x), want)


class Recurrent(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = torch.nn.LSTM(4, 3, 2, batch_first=True, bidirectional=True)
        self.gru = torch.nn.GRU(6, 2, 3)

    def forward(self, x, start):
        y, (hidden, cell) = self.lstm(x)
        z, last = self.gru(y.transpose(0, 1), start)
        return z, hidden, cell[1:3], last[0]


@pytest.mark.parametrize("dynamo", [True, False])
def test_stacked_recurrent_layers_are_one_module(dynamo, tmp_path):
    example, path = (torch.zeros(2, 5, 4), torch.zeros(3, 2, 2)), tmp_path / "model.onnx"
    torch.onnx.export(networks.seeded(Recurrent()), example, path, dynamo=dynamo)
    source = check(onnx.load(path), "torch", tmp_path).source
    assert "nn.LSTM(4, 3, num_layers=2, batch_first=True, bidirectional=True)" in source
    assert "nn.GRU(6, 2, num_layers=3)" in source
    assert "zeros" not in source


def test_a_number_in_the_state_dict_is_loaded_too(tmp_path):
    class Tempered(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.scale = torch.nn.Parameter(torch.tensor(2.0))
            self.register_buffer("order", torch.arange(20))

        def forward(self, x):
            return x[:, self.order[:18]] * self.scale.exp()

    net, x = Tempered(), torch.arange(40.0).reshape(2, 20)
    irconv.build(net, "torch", tmp_path / "built", inputs=["x:Nx20"], trainable=True, verify=False)
    net.load_state_dict({"scale": torch.tensor(-1.0), "order": torch.arange(20).flip(0)})
    (bare := model_file.run(tmp_path / "built").Model()).load_state_dict(net.state_dict())
    torch.testing.assert_close(bare(x), net(x))


def test_attention_with_a_learned_bias_is_exported(tmp_path):
    class Biased(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.bias = torch.nn.Parameter(torch.zeros(1, 2, 5, 5))

        def forward(self, x):
            heads = x.view(-1, 5, 2, 4).transpose(1, 2)
            y = torch.nn.functional.scaled_dot_product_attention(heads, heads, heads, self.bias)
            return y.transpose(1, 2).contiguous().reshape(-1, 5, 8)

    net, x = networks.seeded(Biased()), example("Stock")
    irconv.build(net, "torch", tmp_path / "built", inputs=["x:Nx5x8"], verify=False)
    torch.testing.assert_close(model_file.run(tmp_path / "built").load()(x), net(x))


class Mixer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = torch.nn.Conv2d(4, 4, 3, padding=1), torch.nn.LayerNorm(4)
        self.linear, self.scale = torch.nn.Linear(4, 4), torch.nn.Parameter(torch.rand(4))

    def forward(self, x):
        y = self.linear(self.norm(self.conv(x).permute(0, 2, 3, 1)))
        return x + (self.scale * y).permute(0, 3, 1, 2)


class Mixers(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers, self.norm = (
            torch.nn.Sequential(Mixer(), Mixer(), Mixer()),
            torch.nn.LayerNorm(4),
        )

    def forward(self, x):
        return self.norm(self.layers(x).permute(0, 2, 3, 1)).sum((1, 2))


def test_the_last_layer_keeps_the_layout_of_the_others(tmp_path):
    feeds = [(pytorch_code.normal(2, 4, 8, 8),)]
    source = pytorch_code.check(Mixers(), "x:Nx4x8x8", feeds, tmp_path, verify=False).source
    assert source.count("nn.Conv2d(") == 1 and "nn.Parameter" not in source
