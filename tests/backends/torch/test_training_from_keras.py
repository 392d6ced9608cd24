"""Keras and ONNX sources, whose layers PyTorch has in another form or not at all."""

import keras
import numpy as np
import pytest
import torch
from helpers import assert_close, build, check, parse
from keras import layers

import irconv
from irconv.backends.runners import model_file


def loaded(source, folder, target="torch", **options):
    built = build(source, target, folder, trainable=True, io_layout="keep", **options)
    if target == "torchscript":
        return torch.jit.load(built.folder / "model.pt")
    return model_file.run(built.folder).load()


def normal(*shape):
    return np.random.default_rng(0).normal(size=shape).astype(np.float32)


def trained_count(net):
    return sum(p.numel() for p in net.parameters() if p.requires_grad)


@pytest.fixture(autouse=True)
def seeded():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        yield


def spreads(y):
    """The mean, and how much the values vary along each axis."""
    return [y.mean(), *(y.std(axis).mean() for axis in range(y.ndim))]


@pytest.mark.parametrize("target", ["torch", "torchscript"])
def test_each_kind_of_noise_has_the_distribution_of_keras(target, tmp_path):
    noises = [
        layers.SpatialDropout1D(0.3, seed=1),
        layers.Dropout(0.3, noise_shape=(None, 1, 1), seed=2),
        layers.Dropout(0.3, noise_shape=(None, 6, 1), seed=3),
        layers.AlphaDropout(0.3, seed=4),
        layers.AlphaDropout(0.3, noise_shape=(None, 1, 5), seed=5),
        layers.GaussianDropout(0.3, seed=6),
        layers.GaussianNoise(0.3, seed=7),
    ]
    given, x = keras.Input((6, 5)), np.ones((8000, 6, 5), np.float32)
    source = keras.Model(given, [layer(given) for layer in noises])
    net = loaded(source, tmp_path, target)
    assert all(torch.equal(y, torch.from_numpy(x)) for y in net(torch.from_numpy(x)))
    results = net.train()(torch.from_numpy(x))
    for layer, got, want in zip(noises, results, source(x, training=True), strict=True):
        assert spreads(got.numpy()) == pytest.approx(spreads(np.asarray(want)), abs=0.03), layer


def test_each_direction_drops_its_own_inputs_for_all_steps(tmp_path):
    rnn = layers.Bidirectional(layers.LSTM(3, dropout=0.5, return_sequences=True))
    source, x = keras.Sequential([keras.Input((None, 4)), rnn]), normal(500, 5, 4)
    net, given = loaded(source, tmp_path), torch.from_numpy(x).requires_grad_()
    assert_close(net(given).detach().numpy(), np.asarray(source(x)))
    assert trained_count(net) == source.count_params()
    halves = net.train()(given).chunk(2, dim=-1)
    ahead, back = (torch.autograd.grad(y.sum(), given, retain_graph=True)[0] == 0 for y in halves)
    for dropped in (ahead, back):
        assert torch.equal(dropped.all(1), dropped.any(1))
        assert dropped.float().mean() == pytest.approx(0.5, abs=0.05)
    assert (ahead == back).float().mean() == pytest.approx(0.5, abs=0.05)


def test_dropout_of_a_recurrent_state_is_refused_until_it_is_let_go(tmp_path):
    rnn = layers.GRU(2, recurrent_dropout=0.5, name="memory")
    source = keras.Sequential([keras.Input((3, 2)), rnn])
    with pytest.raises(irconv.UnsupportedError, match=r"--drop-training \S*memory"):
        loaded(source, tmp_path)


def test_a_norm_that_blocks_share_is_one_and_none_gains_a_weight(tmp_path):
    x = given = keras.Input((4,))
    shared = layers.BatchNormalization(center=False, name="shared")
    for index in range(5):
        y = layers.BatchNormalization(scale=False, trainable=index > 1)(layers.Dense(4)(x))
        y = layers.LayerNormalization(scale=False)(layers.Dense(4)(layers.ReLU()(y)))
        x = x + shared(y)
    source, x = keras.Model(given, x), normal(400, 4)
    net = loaded(source, tmp_path).double().float()  # converting must not part what is shared
    assert trained_count(net) == sum(np.prod(w.shape) for w in source.trainable_weights)
    got, want = net.train()(torch.from_numpy(x)), source(x, training=True)
    assert_close(got.detach().numpy(), np.asarray(want))
    means = [value for key, value in net.state_dict().items() if "shared.running_mean" in key]
    assert len(means) == 5
    for mean in means:
        np.testing.assert_allclose(mean, shared.moving_mean, atol=1e-6)


def test_a_weight_that_is_also_used_transposed_is_one_parameter(tmp_path):
    text = """(float[N,4] x) => (float[N,4] y) <float[4,3] kernel, int64[2] row = {1, 12}> {
        h = MatMul(x, kernel)  t = Transpose(kernel)  back = MatMul(h, t)
        flat = Reshape(kernel, row)  most = ReduceMax(flat)  y = Add(back, most) }"""
    net = model_file.run(check(text, "torch", tmp_path, trainable=True).folder).load()
    (kernel,) = net.parameters()
    x, own = torch.from_numpy(normal(5, 4)), kernel.detach().T.requires_grad_()
    net(x).sin().sum().backward()
    (x @ own @ own.T + own.max()).sin().sum().backward()
    torch.testing.assert_close(kernel.grad.T, own.grad)


def test_a_kernel_that_a_pass_made_is_no_parameter(tmp_path):
    text = """(float[N,2,7,7] x) => (y) <float[2,2,1,1] kernel> { c = Conv(x, kernel)
        y = AveragePool <kernel_shape = [2,2], dilations = [2,2]> (c) }"""
    module = model_file.run(check(parse(text), "torch", tmp_path, trainable=True).folder)
    new, net, x = module.Model(), module.load(), torch.randn(1, 2, 7, 7)
    assert [p.shape for p in net.parameters()] == [(2, 2, 1, 1)]
    new.conv.load_state_dict(net.conv.state_dict())
    torch.testing.assert_close(new(x), net(x))


def test_a_tie_survives_scripting(tmp_path):
    model = parse("""(int64[N] ids) => (float[N,6] y) <float[6,4] table> {
        e = Gather(table, ids)  t = Transpose(table)  y = MatMul(e, t) }""")
    assert trained_count(loaded(model, tmp_path, "torchscript")) == 24
