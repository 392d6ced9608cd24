"""Weights and gradients of a PyTorch source: what is imported, and what is named as lost."""

import copy

import pytest
import torch
import torch.nn.functional as F
from pytorch_training import assert_trains_alike, behaviours, built, chain, lowered, net, others
from torch import nn
from torch.nn.utils import parametrizations
from torch.utils.checkpoint import checkpoint

import irconv
from irconv.core import provenance
from irconv.core.training import Kind


def linears(names):
    return {name: nn.Linear(4, 4) for name in names}


def test_every_way_to_stop_a_gradient(tmp_path):
    @torch.no_grad()
    def teacher(self, x):
        return self.d(x).tanh()

    def forward(self, x):
        y = self.a(x).data + F.linear(x, self.b.weight.detach(), self.b.bias)
        y = y + self.c(x).detach_() + teacher(self, x)
        with torch.set_grad_enabled(False):
            mean = x.float().mean()  # the cast gives `x` itself, which keeps its gradient
            with torch.enable_grad():
                y = y * self.e(x)
        with torch.inference_mode():
            gate = self.f(x)
        mixed = self.g(x).detach().clone()
        mixed[:, :2] += self.h(x)[:, 2:]
        return y * gate.clone() + x * mean + mixed / y.abs().max().item()

    assert_trains_alike(net(forward, **linears("abcdefgh")), tmp_path)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_is_transparent(reentrant, tmp_path):
    def forward(self, x):
        def part(x):
            with torch.no_grad():
                gate = self.b(x)
            return self.a(x) * gate

        return checkpoint(part, x, use_reentrant=reentrant) if self.training else part(x)

    assert_trains_alike(net(forward), tmp_path)


def test_fake_quantisation_passes_gradients_within_its_range(tmp_path):
    def forward(self, x):
        y = torch.fake_quantize_per_tensor_affine(self.a(x), 0.1, 1, -4, 3)
        return y + torch.fake_quantize_per_channel_affine(
            self.b(x), self.scale, self.zero, 1, -4, 3
        )

    scale, zero = torch.tensor([0.05, 0.1, 0.2, 0.4]), torch.tensor([0, 1, -1, 2]).int()
    source = net(forward, **linears("ab"), scale=nn.Buffer(scale), zero=nn.Buffer(zero))
    assert_trains_alike(source, tmp_path)


def test_weights_keep_their_roles(tmp_path):
    def forward(self, x):
        return self.c(self.b(self.a(x * self.p) * self.q) + self.shift)

    scalars = {name: nn.Parameter(torch.tensor(0.5)) for name in "pq"}
    source = net(forward, **linears("abc"), **scalars, shift=nn.Buffer(torch.ones(4)))
    source.b.weight = source.a.weight
    source.b.bias.requires_grad_(False)
    parametrizations.weight_norm(source.c)
    assert_trains_alike(source, tmp_path)


def test_the_callers_inference_mode_stops_no_gradient():
    with torch.inference_mode():
        model, _ = lowered(net(lambda self, x: self.b(self.a(x))))
    assert behaviours(model) == []
    assert all(map(provenance.is_declared, model.graph.initializers.values()))


def test_padding_rows_get_no_gradient(tmp_path):
    parts = {"a": nn.Embedding(5, 4, padding_idx=-1), "b": nn.EmbeddingBag(5, 4, padding_idx=1)}
    source = net(lambda self, x: self.a(x).sum(1) + self.b(x), **parts)
    assert_trains_alike(source, tmp_path, torch.tensor([[4, 1, 2], [0, 4, 1]]), "x:2x3:int64")


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x

    @staticmethod
    def backward(context, gradient):
        return -gradient


class Doubling(Reversal):
    @staticmethod
    def forward(context, x):
        return 2 * x


def test_gradients_that_no_graph_holds_are_named_with_their_module():
    def hooking(self, x):
        x.register_hook(lambda gradient: 2 * gradient)
        return x

    def overwriting(self, x):
        (y := self.a(x)).data.clamp_(-1, 1)
        return y

    source = chain(
        nn.Embedding(5, 4, scale_grad_by_freq=True),
        net(lambda self, x: Reversal.apply(x)),
        net(lambda self, x: Doubling.apply(x)),
        net(hooking),
        net(overwriting),
        *linears("abc").values(),
    )
    source.layers[5].register_full_backward_hook(lambda *_: None)
    source.layers[6].bias.register_hook(lambda gradient: gradient)
    source.layers[7].weight = nn.Parameter(source.layers[6].weight.t())
    assert others(lowered(source, "x:N:int64")[0]) == {
        "layers.0": "an embedding with scale_grad_by_freq",
        "layers.1": "the custom backward of Reversal",
        "layers.2": "the custom backward of Doubling",
        "layers.3": "a hook on a tensor's gradient",
        "layers.4": "a write that autograd does not see",
        "layers.5": "a backward hook",
        "layers.6": "a backward hook",
        "layers.7": "a tensor that is a view of another weight",
    }
    assert source.layers[5]._backward_hooks and source.layers[6].bias._backward_hooks


def test_a_dropped_backward_leaves_the_gradient_of_forward(tmp_path):
    source = chain(nn.Linear(4, 4), net(lambda self, x: self.a(Doubling.apply(x))))
    with pytest.raises(irconv.UnsupportedError, match=r"--drop-training layers\.1"):
        built(source, tmp_path)
    plain = copy.deepcopy(source)
    plain.layers[1].forward = lambda x: plain.layers[1].a(2 * x)
    assert_trains_alike(source, tmp_path, like=plain, drop_training=["layers.1"])


def test_a_stop_that_depends_on_a_size_is_named():
    source = net(lambda self, x: self.a(x).detach() if x.shape[0] > 4 else self.a(x))
    assert others(lowered(source)[0]) == {"Net": "a stopped gradient that depends on a size"}


def test_a_program_keeps_its_stops_and_says_what_it_lacks():
    source = chain(net(lambda self, x: self.a(x).detach()), nn.BatchNorm1d(4), nn.Dropout(0.25))
    model, notes = lowered(torch.export.export(source.eval(), (torch.ones(2, 4),)), "x:2x4")
    stop, statistics = (Kind.STOP_GRADIENT, "layers.0", {}), (Kind.BATCH_STATISTICS, "layers.1", {})
    assert behaviours(model) == [stop, statistics, 0.25]
    assert "traced in one mode" in notes[0]
