"""What a PyTorch source does only after `train()`."""

import copy
import random

import pytest
import torch
import torch.nn.functional as F
from pytorch_training import assert_trains_alike, behaviours, built, chain, lowered, net, others
from torch import nn
from torch.nn.utils import parametrizations

import irconv
from irconv.core.training import Kind


def test_batch_norms_train_as_the_source_has_them(tmp_path):
    class Held(nn.BatchNorm1d):
        def train(self, mode=True):
            return super().train(False)

    source = chain(
        nn.BatchNorm1d(4, momentum=0.3, affine=False),
        nn.Linear(4, 4),
        nn.BatchNorm1d(4, momentum=None),
        Held(4),
        nn.Tanh(),
        nn.BatchNorm1d(4, track_running_stats=False),
        nn.Tanh(),
        nn.SyncBatchNorm(4),
    )
    assert_trains_alike(source, tmp_path)


def test_a_layer_whose_train_was_replaced_stays_in_inference():
    source = chain(nn.BatchNorm1d(4), nn.Dropout(0.25)).eval()
    for layer in source.layers:
        layer.train = lambda mode=True: None
    assert behaviours(lowered(source)[0]) == [(Kind.FIXED_STATISTICS, "layers.0", {})]


def test_stock_layers_need_one_trace(monkeypatch):
    exports, export = [], torch.export.export
    monkeypatch.setattr(
        torch.export, "export", lambda *a, **k: exports.append(a) or export(*a, **k)
    )
    source = chain(
        nn.BatchNorm2d(3),
        nn.Dropout2d(0.1),
        nn.AlphaDropout(0.2),
        nn.FeatureAlphaDropout(0.3),
        nn.Dropout(0.4, inplace=True),
        net(lambda self, x: F.dropout(x, 0.5, training=False)),
    )
    assert behaviours(lowered(source, "x:1x3x1x1")[0]) == [
        (Kind.BATCH_STATISTICS, "layers.0", {}),
        (Kind.SHARED_DROPOUT, "layers.1", {"rate": 0.1, "shared": [2, 3]}),
        (Kind.ALPHA_DROPOUT, "layers.2", {"rate": 0.2}),
        (Kind.ALPHA_DROPOUT, "layers.3", {"rate": 0.3, "shared": [2, 3]}),
        0.4,
    ]
    assert len(exports) == 1


def test_dropout_inside_attention_and_between_recurrent_layers():
    def forward(self, x):
        x = self.attention(x, x, x, need_weights=False)[0]
        x = F.scaled_dot_product_attention(x, x, x, dropout_p=0.2 if self.training else 0)
        return self.rnn(x.transpose(0, 1).reshape(2, 2, 4))[1]

    attention, rnn = nn.MultiheadAttention(4, 2, dropout=0.1), nn.RNN(4, 2, 3, dropout=0.3)
    model, _ = lowered(net(forward, attention=attention, rnn=rnn), "x:2x2x4")
    assert behaviours(model) == [0.1, 0.2, 0.3, 0.3]


def in_training(function):
    return net(lambda self, x: function(x) if self.training else x, idle=nn.Identity())


def test_spellings_of_stochastic_depth_and_noise():
    source = chain(
        in_training(lambda x: x * x.new_empty(x.shape[0], 1).bernoulli_(0.9).div_(0.9)),
        in_training(lambda x: x.div(0.8) * (0.8 + torch.rand(x.shape[0], 1)).floor_()),
        in_training(lambda x: x * (torch.rand(x.shape[0], 1) < 0.7).float() / 0.7),
        in_training(lambda x: x * (torch.rand_like(x) > 0.4) / 0.6),
        in_training(lambda x: x + torch.randn_like(x) * 0.5),
        in_training(lambda x: x + torch.empty_like(x).normal_(0, 0.25)),
        in_training(lambda x: x * torch.bernoulli(torch.full((1, 4), 0.5)) * 2),
        in_training(lambda x: x * (torch.empty_like(x).uniform_() < 0.75) / 0.75),
        in_training(lambda x: x * torch.empty(x.shape[0], 1).bernoulli_(0.9)),  # not scaled
        nn.Tanh(),
        nn.RReLU(),
        nn.Tanh(),
        net(lambda self, x: x if self.training and torch.rand([]) < 0.0 else x.exp()),
        net(lambda self, x: F.dropout(x, 0.5)),  # it drops in inference too
    )
    model, _ = lowered(source)
    assert behaviours(model) == [
        (Kind.SHARED_DROPOUT, "layers.0", {"rate": 0.1, "shared": [1]}),
        (Kind.SHARED_DROPOUT, "layers.1", {"rate": 0.2, "shared": [1]}),
        (Kind.SHARED_DROPOUT, "layers.2", {"rate": 0.3, "shared": [1]}),
        0.4,
        (Kind.GAUSSIAN_NOISE, "layers.4", {"stddev": 0.5}),
        (Kind.GAUSSIAN_NOISE, "layers.5", {"stddev": 0.25}),
        (Kind.SHARED_DROPOUT, "layers.6", {"rate": 0.5, "shared": [0]}),
        0.25,
        (Kind.MODE, "layers.8", {}),
        (Kind.MODE, "layers.10", {}),
    ]
    assert not others(model)


def test_other_training_code_becomes_small_branches(tmp_path):
    def forward(self, x):
        y = self.a(x)
        y = y * torch.tensor([1.0, 2, 3, 4]) if self.training else y.relu() + torch.arange(4)
        y = self.b(y)
        y = y + (y.detach() if self.training else y).sin()
        y = self.c(y) if self.training else y - torch.tensor([4.0, 3, 2, 1])
        return y.softmax(-1) * (2 if self.training else 3)

    assert_trains_alike(net(forward, **{name: nn.Linear(4, 4) for name in "abc"}), tmp_path)
    text = (tmp_path / "model.py").read_text()
    assert text.count("self.training") == 3
    assert [text.count(call) for call in ("self.a(", "self.b(", "softmax(")] == [1, 1, 1]


def test_what_cannot_be_merged_is_named_and_the_rest_still_trains():
    def averaging(self, x):
        if self.training:
            self.mean.data.mul_(0.9).add_(x.mean(0), alpha=0.1)
        return self.drop(x - self.mean)

    def seeded_noise():
        torch.manual_seed(0)
        return torch.randn(4)

    def counting(self, x):
        self.steps += 1
        return x * self.steps if self.training else x

    mean = nn.Parameter(torch.zeros(4), requires_grad=False)
    source = chain(
        net(averaging, mean=mean, drop=nn.Dropout(0.25)),
        net(counting, steps=0),
        parametrizations.spectral_norm(nn.Linear(4, 4)),
        net(lambda self, x: x if self.training and torch.rand([]) < 0.1 else self.a(x)),
        net(lambda self, x: x if self.training and random.random() < 0.1 else self.a(x)),
        in_training(lambda x: x + seeded_noise()),
        net(lambda self, x: (self.a(x), self.b(x)) if self.training else self.a(x)),
    )
    state, draws = copy.deepcopy(source.state_dict()), (random.getstate(), torch.get_rng_state())
    model, _ = lowered(source)
    found = others(model)
    assert found.pop("layers.3").startswith("training code that branches on a tensor's values")
    assert found == {
        "layers.0": "updates of mean",
        "layers.1": "updates of steps",
        "layers.2.parametrizations.weight.0": "updates of _u, _v",
        "layers.4": "random numbers from Python or NumPy",
        "layers.5": "random numbers from a seed of its own",
        "layers.6": "other outputs than in inference",
    }
    assert behaviours(model) == [0.25]
    assert not model.graph.initializers["layers.0.mean"].const_value.numpy().any()
    torch.testing.assert_close(source.state_dict(), state)
    assert random.getstate() == draws[0] and torch.equal(torch.get_rng_state(), draws[1])


def test_weights_that_change_with_the_mode_are_named():
    class Merging(nn.Linear):
        def train(self, mode=True):
            if mode != self.training:
                self.weight.data += -1 if mode else 1
            return super().train(mode)

    model, _ = lowered(chain(Merging(4, 4), nn.Dropout(0.25)))
    assert others(model) == {"layers.0": "weights that train() changes"}
    assert behaviours(model) == [0.25]


def test_a_branch_on_a_size_in_training_is_not_pinned():
    source = net(lambda self, x: self.a(x) * 2 if x.shape[0] > 4 and self.training else self.a(x))
    with pytest.raises(irconv.UsageError, match="--assume 'N <= 4'"):
        lowered(source)


def test_training_is_traced_where_inference_holds_at_every_size():
    def forward(self, x):
        x = x if x.shape[1] % 32 == 0 else F.pad(x, (0, -x.shape[1] % 32))
        return x * 2 if self.training else x

    model, _ = lowered(net(forward), "x:NxL")
    assert behaviours(model) == [(Kind.MODE, "Net", {})]


def test_a_script_knows_its_mode_and_a_traced_one_does_not():
    source = nn.Sequential(nn.BatchNorm1d(4), nn.Dropout(0.25)).eval()
    for saved, is_noted in (
        (torch.jit.script(source), 0),
        (torch.jit.trace(source, torch.ones(2, 4)), 1),
    ):
        model, notes = lowered(saved, "input:Nx4")
        assert behaviours(model) == [(Kind.BATCH_STATISTICS, "0", {}), 0.25]
        assert len(notes) == is_noted


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.drop = nn.Linear(4, 4), nn.Dropout(0.25)

    def forward(self, x):
        with torch.no_grad():
            y = self.a(x)
        return self.drop(y) if y.sum() > 0 else x


def test_a_script_that_cannot_be_traced_names_what_it_would_lose():
    model, notes = lowered(torch.jit.script(Branching()))
    assert others(model) == {"Branching": "a stopped gradient in a script that cannot be traced"}
    assert behaviours(model) == [0.25]
    assert "training mode is not known" in notes[0]


def test_a_part_that_forward_switches_to_inference_stays_there(tmp_path):
    def forward(self, x):
        self.base.eval()
        return self.head(self.base(x))

    base = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.5))
    assert_trains_alike(net(forward, base=base, head=nn.BatchNorm1d(4)), tmp_path)


def test_a_layer_made_from_a_function_has_a_plain_name(tmp_path):
    source = net(lambda self, x: self.b(F.dropout(self.a(x), 0.2, self.training)))
    assert built(source, tmp_path).dropout.p == 0.2


def test_gumbel_noise_is_no_mismatch_though_it_is_made_from_uniform_numbers(tmp_path):
    def forward(self, x):
        x = self.a(x).clamp(0, 4.6)
        return self.b(F.gumbel_softmax(x) if self.training else x.softmax(-1))

    irconv.build(net(forward), "torch", tmp_path, inputs=["x:Nx4"], trainable=True)
    assert "exponential cannot be repeated" in (tmp_path / "report.json").read_text()
