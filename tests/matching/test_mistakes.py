"""Hand ports that differ from their source, harmlessly or not. Keras lowers quickest."""

import keras
import numpy as np
import pytest
import torch
from helpers import assert_close, feed_for, parse, run
from keras import layers, ops
from transfer_models import keras_transformer, outputs, trained

from irconv import VerificationError, transfer

SOURCE = parse("""(float[2,3,8,8] image) => (float[2,3] y)
    <float[4,3,3,3] w1, float[4] b1, float[4] gain, float[4] shift, float[4] mean, float[4] var,
     float[4,4,3,3] w2, float[4] b2, float[2,4,1,1] left, float[2,4,3,3] right, float[3,4] w3,
     float[4] scales = {1, 1, 2, 2}> {
    a = Conv<strides = [2, 2], pads = [0, 0, 1, 1]>(image, w1, b1)
    b = BatchNormalization<epsilon = 0.01>(a, gain, shift, mean, var)
    c = LeakyRelu<alpha = 0.2>(b)
    d = Conv<pads = [1, 1, 1, 1]>(c, w2, b2)
    e = Add(d, c)
    f = Resize<mode = "linear">(e, , scales)
    t = Tanh(f)
    g = Conv(t, left)
    h = Conv<pads = [1, 1, 1, 1]>(t, right)
    i = Concat<axis = 1>(g, h)
    j = GlobalAveragePool(i)
    k = Flatten(j)
    l = Gemm<transB = 1>(k, w3)
    y = Softmax(l)
}""")


def conv(name, filters=4, size=3, **settings):
    return layers.Conv2D(filters, size, name=name, **{"padding": "same"} | settings)


def chain(*steps):
    def apply(x):
        for step in steps:
            x = step(x)
        return x

    return apply


def port(**changes):
    """`SOURCE` in Keras, with some of its parts replaced."""
    part = {
        "first": conv("first", strides=2),
        "norm": layers.BatchNormalization(epsilon=0.01, name="norm"),
        "act": layers.LeakyReLU(0.2, name="act"),
        "second": conv("second"),
        "merge": lambda x, y: x + y,
        "up": layers.UpSampling2D(interpolation="bilinear", name="up"),
        "join": lambda a, b: ops.concatenate([a, b], -1),
        "pool": layers.GlobalAveragePooling2D(),
        "last": layers.Softmax(name="last"),
    } | changes
    image = keras.Input((8, 8, 3))
    x = chain(part["first"], part["norm"], part["act"])(image)
    x = ops.tanh(part["up"](part["merge"](x, part["second"](x))))
    x = part["pool"](part["join"](conv("a", 2, 1)(x), conv("b", 2)(x)))
    return keras.Model(image, part["last"](layers.Dense(3, name="head")(x)))


def test_other_spellings_are_no_difference():
    model = port(
        first=chain(
            layers.ZeroPadding2D(((0, 1), (0, 1))), conv("first", strides=2, padding="valid")
        ),
        act=chain(lambda x: ops.maximum(x, 0.2 * x), layers.Dropout(0.5)),
        pool=lambda x: ops.mean(ops.reshape(x, (-1, 64, 4)), 1),
    )
    report = transfer(SOURCE, model)
    feed = feed_for(SOURCE)
    assert_close(outputs(model, feed["image"].transpose(0, 2, 3, 1)), run(SOURCE, feed)[0])
    assert not report.unmatched
    zeros = [row.weight for row in report.weights if row.how == "0: the source has no bias"]
    assert "lacks these biases" in report.notes[0]
    assert sorted(zeros) == ["a/bias", "b/bias", "head/bias"]


MISTAKES = {
    "padding": (
        lambda: {
            "first": chain(layers.ZeroPadding2D(1), conv("first", strides=2, padding="valid"))
        },
        'first: got padding 1, expected 0 before and 1 after. Set padding="same".',
    ),
    "stride": (
        lambda: {"second": conv("second", strides=4)},
        "second: got stride 4, expected 1. Set strides=1.",
    ),
    "bias": (
        lambda: {"second": conv("second", use_bias=False)},
        "second: it has no bias, and the source's layer has. Set use_bias=True.",
    ),
    "kernel": (
        lambda: {"second": conv("second", size=5)},
        "second: got a layer from 4 to 4 features with a kernel of size 5 x 5, expected",
    ),
    "epsilon": (
        lambda: {"norm": layers.BatchNormalization(epsilon=0.5, name="norm")},
        "norm: got epsilon 0.5, expected 0.01. Set epsilon=0.01.",
    ),
    "activation": (
        lambda: {"act": layers.ReLU(name="act")},
        "act (between norm and second): got the activation ReLU, expected LeakyReLU",
    ),
    "resize mode": (
        lambda: {"up": layers.UpSampling2D(name="up")},
        'got resize mode nearest, expected linear. Set interpolation="bilinear".',
    ),
    "missing layer": (
        lambda: {"norm": chain()},
        "first: a layer is missing after it: the source has BatchNormalization (epsilon 0.01)",
    ),
    "extra layer": (
        lambda: {"second": chain(conv("second"), layers.BatchNormalization(name="spare"))},
        "spare: the source has no BatchNormalization (epsilon 0.001) of 4 features here.",
    ),
    "no skip": (
        lambda: {"merge": lambda x, y: y},
        "it is wired to other layers than in the source. Also give it norm.",
    ),
    "swapped towers": (
        lambda: {"join": lambda a, b: ops.concatenate([b, a], -1)},
        "head: its input is concatenated in the order b, a. Use the source's: a, b.",
    ),
    "logits": (
        lambda: {"last": chain()},
        "head (before the output head): an activation is missing after it: the source has Softmax",
    ),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_is_named_first_and_nothing_changes(name, tmp_path):
    changes, words = MISTAKES[name]
    model, file = port(**changes()), tmp_path / "net.weights.h5"
    before = model.get_weights()
    file.write_text("earlier")
    with pytest.raises(VerificationError) as caught:
        transfer(SOURCE, model, file, force=True)
    assert any(words in line for line in str(caught.value).splitlines()[1:3]), caught.value
    assert caught.value.report.differences
    assert list(tmp_path.iterdir()) == [file] and file.read_text() == "earlier"
    assert all(map(np.array_equal, model.get_weights(), before))


def test_another_number_of_heads():
    with pytest.raises(VerificationError, match="Give it the source's number of heads"):
        transfer(trained(keras_transformer(heads=2)), keras_transformer(heads=4))


def test_an_error_that_a_saturated_output_hides():
    source = parse("""(float[2,3] x) => (y) <float[3,2] w, float[2,2] v, float[2] far = {40, -40}> {
        a = MatMul(x, w)  b = Relu(a)  c = MatMul(b, v)  d = Add(c, far)  y = Sigmoid(d) }""")
    dense = [layers.Dense(2, "elu", name="inner"), layers.Dense(2, "sigmoid")]
    with pytest.raises(
        VerificationError, match=r"(?s)hidden in the output.*inner .*: got the activation"
    ):
        transfer(source, keras.Sequential([keras.Input((3,)), *dense]))


def towers(*order):
    ports = [keras.Input((3,), name=name) for name in ("left", "right", "top")]
    shared = {name: layers.Dense(2, "tanh", name=name) for name in order}
    parts = [shared[name](x) for name, x in zip(order, ports, strict=True)]
    return keras.Model(ports, layers.Dense(2)(ops.concatenate(parts, -1)))


def test_sharing_on_either_side():
    source = trained(towers("a", "a", "b"))
    with pytest.raises(
        VerificationError, match=r"q/kernel, q/bias: shared by .* a/kernel and b/kernel"
    ):
        transfer(source, towers("p", "q", "q"))
    (note,) = transfer(source, apart := towers("p", "q", "r")).notes
    assert "shares a/kernel" in note and "p/kernel, q/kernel" in note
    assert np.array_equal(apart.get_layer("q").kernel, source.get_layer("a").kernel)


@pytest.mark.parametrize("form", ["folded", "spelled"])
def test_a_batch_norm_that_the_source_does_not_have_as_such(form):
    rest = "y = Identity(a)"
    if form == "spelled":
        rest = """v = Add(var, eps)  r = Sqrt(v)  s = Div(gain, r)  m = Mul(mean, s)
            o = Sub(shift, m)  p = Mul(a, s)  y = Add(p, o)"""
    source = parse(f"""(float[2,3] x) => (y) <float[3,4] w, float[4] b, float[4] gain,
        float[4] shift, float[4] mean, float[4] var, float eps = {{0.001}}> {{
        a = Gemm(x, w, b)  {rest} }}""")
    norm = layers.BatchNormalization(name="norm")
    model = keras.Sequential([keras.Input((3,)), layers.Dense(4, use_bias=form == "spelled"), norm])
    report, feed = transfer(source, model), feed_for(source)
    assert_close(outputs(model, feed["x"]), run(source, feed)[0])
    (row,) = (row for row in report.weights if row.weight == "norm/moving_variance")
    assert row.sources == ["var"] if form == "spelled" else "folded in" in row.how


def test_a_lone_batch_norm_is_not_taken_for_a_folded_one():
    def stack(*more):
        return keras.Sequential([keras.Input((3,)), *(layers.Dense(3) for _ in "1234"), *more])

    with pytest.raises(VerificationError, match=r"spare: the source has no BatchNorm.*extra layer"):
        transfer(trained(stack()), stack(layers.BatchNormalization(name="spare")))


def test_what_is_left_over_on_either_side_is_listed():
    class Net(keras.Model):
        def __init__(self):
            super().__init__()
            self.used, self.idle = layers.Dense(2, name="used"), layers.Dense(5, name="idle")
            self.idle.build((None, 2))

        def call(self, x):
            return self.used(x)

    source = parse("""(float[2,3] x) => (y, z) <float[3,2] w, float[2,7] other> {
        y = MatMul(x, w)  z = MatMul(y, other) }""")
    (model := Net())(np.zeros((1, 3), np.float32))
    report = transfer(source, model, output_tensors=["y"])
    left = [(item.side, item.weight) for item in report.unmatched]
    assert left == [("model", "idle/kernel"), ("model", "idle/bias"), ("source", "other")]
    with pytest.raises(VerificationError, match="got 1 outputs, expected 2"):
        transfer(source, model)


def test_a_constant_output_with_nothing_compared_before_it_shows_nothing():
    source = parse("""(float[2,3] x) => (y) <float[3,2] w, float[2] slope, float far = {10000}> {
        a = MatMul(x, w)  b = Relu(a)  c = PRelu(b, slope)  d = Add(c, far)  y = Sigmoid(d) }""")
    steps = layers.Dense(2, "elu"), layers.PReLU(), layers.Rescaling(1, 10000)
    model = keras.Sequential([keras.Input((3,)), *steps, layers.Activation("sigmoid")])
    with pytest.raises(VerificationError, match="shows nothing") as caught:
        transfer(source, model)
    assert caught.value.report.status == "inconclusive"


def test_a_model_that_raises_on_some_values_fails():
    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.dense = torch.nn.Linear(3, 2)

        def forward(self, x, flag):
            is_filled = not torch.compiler.is_compiling() and not self.dense.bias.any()
            if is_filled and not flag:
                raise NotImplementedError("only with the flag")
            return self.dense(x) * flag

    source = parse("""(float[2,3] x, bool[1] flag) => (y) <float[3,2] w> {
        a = MatMul(x, w)  on = Cast<to = 1>(flag)  y = Mul(a, on) }""")
    with pytest.raises(VerificationError, match=r"it fails: .*only with the flag"):
        transfer(source, Net())


def normalised(activation, epsilon=1e-5):
    """No scale of the input takes the normalised values to 6."""
    steps = layers.Dense(8), layers.LayerNormalization(epsilon=1e-5), layers.Dense(8, "tanh")
    last = layers.LayerNormalization(epsilon=epsilon, name="norm"), layers.Activation(activation)
    return keras.Sequential([keras.Input((4,)), *steps, *last, layers.Dense(3)])


@pytest.mark.parametrize(
    ("settings", "words"),
    [(("relu",), r"computes Relu, expected Clip"), (("relu6", 1e-6), "norm: got epsilon")],
)
def test_a_difference_that_no_output_shows_fails_unless_a_tolerance_is_given(settings, words):
    source = normalised("relu6")
    source.layers[2].bias.assign(np.linspace(-1, 1, 8))
    with pytest.raises(VerificationError, match=words):
        transfer(source, normalised(*settings))
    assert transfer(source, normalised(*settings), tolerance=1e-3).status == "passed"


def test_a_padding_mask_that_only_the_port_has_is_found():
    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.words = torch.nn.Embedding(30000, 2)

        def forward(self, ids):
            return self.words(ids) * (ids != 20000)[..., None]

    source = parse("(int64[2,9] ids) => (y) <float[30000,2] table> { y = Gather(table, ids) }")
    with pytest.raises(VerificationError, match="chosen for 20000"):
        transfer(source, Net())


def test_a_long_window_that_only_the_port_has_is_found():
    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.dense = torch.nn.Linear(3, 2, bias=False)

        def forward(self, x):
            return self.dense(x[:, -4096:]).mean(1)

    source = parse("""(float[N,L,3] x) => (y) <float[3,2] w, int64[1] axis = {1}> {
        a = MatMul(x, w)  y = ReduceMean <keepdims = 0> (a, axis) }""")
    with pytest.raises(VerificationError, match="very large sizes"):
        transfer(source, Net())
