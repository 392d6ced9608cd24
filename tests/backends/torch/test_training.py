"""A PyTorch source, built for `torch`, trains as the source itself does."""

import ast
import copy

import pytest
import torch
import torch.nn.functional as F
from helpers import build
from torch import nn

from irconv.backends.runners import model_file


def built_from(source, folder, spec, target="torch"):
    return build(source.eval(), target, folder, inputs=[spec], trainable=True)


def after_steps(net, x):
    """The output and the state after two steps of SGD, with the same random numbers."""
    torch.manual_seed(0)
    optimiser = torch.optim.SGD(net.train().parameters(), lr=0.05)
    for _ in range(2):
        optimiser.zero_grad()
        (y := net(x)).sin().mean().backward()
        optimiser.step()
    return y.detach(), dict(net.state_dict())


def assert_trains_alike(net, source, x):
    def trained(model):
        return {k for k, p in model.named_parameters(remove_duplicate=False) if p.requires_grad}

    assert trained(net) == trained(source)
    assert len(list(net.parameters())) == len(list(source.parameters()))
    with torch.random.fork_rng():
        torch.testing.assert_close(after_steps(net, x), after_steps(copy.deepcopy(source), x))


class Frozen(nn.BatchNorm2d):
    def train(self, mode=True):
        return super().train(False)


class Block(nn.Module):
    def __init__(self, norm):
        super().__init__()
        self.conv1, self.conv2 = nn.Conv2d(4, 4, 3, padding=1), nn.Conv2d(4, 4, 1)
        self.norm = norm(4)
        self.gamma = nn.Parameter(torch.rand(4, 1, 1))

    def forward(self, x):
        y = self.conv2(F.relu(self.norm(self.conv1(x))))
        if self.training:
            y = y + 0.1 * torch.tanh(y).flip(-1)
        return F.relu(x + self.gamma * y)


class Convolutional(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4, momentum=None), nn.ReLU())
        self.blocks = nn.Sequential(*map(Block, [Frozen, nn.BatchNorm2d, nn.BatchNorm2d]))
        self.bare = nn.BatchNorm2d(4, affine=False, momentum=0.0003)
        self.twice = self.alias = nn.BatchNorm2d(4)
        self.drop = nn.Dropout2d(0.25)
        self.blur = nn.Buffer(torch.rand(4, 1, 3, 3))
        self.mean, self.variance = nn.Buffer(torch.rand(4)), nn.Buffer(torch.rand(4) + 0.5)
        self.temperature = nn.Parameter(torch.tensor(2.0))
        self.spare = nn.ModuleDict({"again": self.bare})
        self.stem[1].num_batches_tracked += 7
        for frozen in (self.stem[0], self.blocks[0], self.blocks[1].conv2.bias):
            frozen.requires_grad_(False)

    def forward(self, x):
        x = self.drop(self.bare(self.blocks(self.stem(x))))
        x = self.twice(x) + self.alias(F.conv2d(x, self.blur, padding=1, groups=4))
        x = F.batch_norm(x, self.mean, self.variance, training=self.training, momentum=0.3)
        return (x + x.square().detach()) / self.temperature


@pytest.fixture(scope="module")
def convolutional(tmp_path_factory):
    with torch.random.fork_rng():
        torch.manual_seed(1)
        source, x = Convolutional(), torch.randn(4, 3, 5, 5)
    return source, x, built_from(source, tmp_path_factory.mktemp("built"), "x:Nx3x5x5")


def test_norms_frozen_weights_and_buffers_train_as_in_the_source(convolutional):
    source, x, built = convolutional
    assert_trains_alike(model_file.run(built.folder).load(), source, x)


def test_blocks_that_differ_in_what_is_frozen_are_one_class(convolutional):
    text = convolutional[2].source
    classes = [node.name for node in ast.parse(text).body if isinstance(node, ast.ClassDef)]
    assert classes == ["FrozenBatchNorm2d", "Block", "Model"]
    assert text.count("if self.training:") == 1 and "if_true" not in text
    assert "self.blocks[0].requires_grad_(False)" in text and "nn.Dropout2d(0.25)" in text


def test_every_module_takes_a_backward_hook(convolutional):
    _, x, built = convolutional
    net, seen = model_file.run(built.folder).load().train(), set()
    for layer in net.modules():
        layer.register_full_backward_hook(lambda module, *_: seen.add(module))
    net(x.clone().requires_grad_()).sum().backward()
    assert seen == set(net.modules()) - {net.spare}  # a container that is never called


def test_a_new_model_has_the_real_constants_and_trains(convolutional):
    source, x, built = convolutional
    net = model_file.run(built.folder).Model()
    assert torch.equal(net.blur, source.blur)
    assert net.eval()(x).isfinite().all()
    net.train()(x).sin().sum().backward()
    slopes = [p.grad for p in net.parameters() if p.requires_grad]
    assert all(slope.isfinite().all() and slope.any() for slope in slopes)


def test_the_scripted_file_trains_too(convolutional, tmp_path):
    source, x, _ = convolutional
    state = torch.get_rng_state()
    built = built_from(source, tmp_path, "x:Nx3x5x5", "torchscript")
    assert torch.equal(torch.get_rng_state(), state)
    with torch.random.fork_rng():
        got = after_steps(torch.jit.load(built.folder / "model.pt"), x)
        torch.testing.assert_close(got, after_steps(copy.deepcopy(source), x))


class Language(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(9, 4, padding_idx=2)
        self.rnn = nn.LSTM(4, 4, num_layers=2, dropout=0.3, batch_first=True)
        self.norm = nn.LayerNorm(4, bias=False)
        self.head = nn.Linear(4, 9)
        self.head.weight = self.embed.weight
        self.mix = nn.Parameter(torch.randn(4, 4))
        self.rnn.weight_hh_l1.requires_grad_(False)
        self.unused = nn.Linear(2, 2).requires_grad_(False)

    def forward(self, ids):
        x = self.norm(self.rnn(self.embed(ids))[0])
        q = (x @ self.mix).unsqueeze(1)
        rate = 0.25 if self.training else 0.0
        x = F.scaled_dot_product_attention(q, q, q @ self.mix.T, dropout_p=rate)
        return self.head(x.squeeze(1))


def test_recurrent_and_attention_dropout_stay_in_the_stock_calls(tmp_path):
    source = Language()
    built = built_from(source, tmp_path, "ids:2x4:int64")
    assert "num_layers=2" in built.source and "dropout=0.3" in built.source
    assert "dropout_p=0.25 if self.training else 0.0" in built.source
    ids = torch.tensor([[1, 2, 3, 2], [8, 0, 2, 5]])
    assert_trains_alike(model_file.run(built.folder).load(), source, ids)
