"""What needs float32 stays in it after the built PyTorch model is converted to half precision."""

import copy

import numpy as np
import pytest
import torch
from helpers import assert_close, build, parse, run
from onnx import numpy_helper

from irconv.backends.runners import model_file

FREQUENCIES = (100.0 ** -np.linspace(0.1, 1, 12)).astype(np.float32)  # none fits in 16 bits
ANGLES = {
    "product": "u = Unsqueeze(t, last)  angles = Mul(u, frequencies)",
    "matmul": "u = Unsqueeze(t, last)  r = Unsqueeze(frequencies, first)  angles = MatMul(u, r)",
    "einsum": 'angles = Einsum <equation = "i,j->ij"> (t, frequencies)',
}
HALVES = [torch.float16, torch.bfloat16]


def converted(model, folder, **options):
    built = build(model, "torch", folder, **options)
    return model_file.run(built.folder).load


def with_frequencies(text):
    model = parse(text)
    model.graph.initializer.append(numpy_helper.from_array(FREQUENCIES, "frequencies"))
    return model


def assert_right_in_halves(model, load, feed, tolerance=0.02):
    """The inputs are exact in 16 bits, so only the model's own rounding shows."""
    (want,) = run(model, feed)
    tensors = [torch.from_numpy(x) for x in feed.values()]
    assert_close(load()(*tensors).detach().numpy(), want)
    for dtype in HALVES:
        got = load().to(dtype)(*(x.to(dtype) if x.is_floating_point() else x for x in tensors))
        assert got.dtype == dtype
        limit = tolerance * np.abs(want).max()
        np.testing.assert_allclose(got.detach().float(), want, rtol=0, atol=limit)


@pytest.mark.parametrize("trainable", [False, True])
@pytest.mark.parametrize("form", ANGLES)
def test_rotary_angles(form, trainable, tmp_path):
    model = with_frequencies(f"""(float[L,12] x, int64[L] positions) => (y)
        <int64[1] first = {{0}}, int64[1] last = {{1}}, float[12,12] w> {{
        t = Cast <to = 1> (positions)  {ANGLES[form]}
        wave = Sin(angles)  h = MatMul(x, w)  y = Mul(h, wave) }}""")
    # As a parameter the frequencies follow the module, so only small positions are exact.
    positions = np.arange(1, 4) if trainable else np.arange(70001, 70040)
    feed = {"x": np.ones((len(positions), 12), np.float32), "positions": positions}
    load = converted(model, tmp_path, trainable=trainable)
    assert_right_in_halves(model, load, feed)
    tensors = torch.ones(3, 12), torch.arange(3)
    assert load().to("meta")(*(x.to("meta") for x in tensors)).shape == (3, 12)


@pytest.mark.parametrize("end", ["y = MatMul(wave, w)", "y = Neg(wave)"])
def test_the_embedding_of_a_float_time(end, tmp_path):
    model = with_frequencies(f"""(float[N] t) => (y) <int64[1] last = {{1}}, float[12,3] w> {{
        {ANGLES["product"]}  wave = Cos(angles)  {end} }}""")
    feed = {"t": np.float32([1, 250, 992])}
    assert_right_in_halves(model, converted(model, tmp_path), feed)


@pytest.mark.parametrize(
    "body",
    [
        "y = LpNormalization <axis = 1> (x)",
        "n = ReduceL2(x, axis)  m = Max(n, tiny)  y = Div(x, m)",
        "s = Pow(x, two)  m = ReduceMean(s, axis)  e = Add(m, tiny)  y = Sqrt(e)",
    ],
)
def test_a_sum_of_squares_neither_overflows_nor_vanishes(body, tmp_path):
    model = parse(f"""(float[N,C,2] x) => (y)
        <int64[1] axis = {{1}}, float tiny = {{1e-12}}, float two = {{2}}> {{ {body} }}""")
    x = np.float32([[512, -768, 3], [0, 0, 0], [2**-14, 2**-13, 0]])[..., None].repeat(2, 2)
    assert_right_in_halves(model, converted(model, tmp_path), {"x": x})


def test_resizing_finds_its_pixels_in_float32(tmp_path):
    model = parse("""(float[1,1,L] x) => (y) <float[3] scales = {1, 1, 0.7}> {
        y = Resize <mode = "linear"> (x, , scales) }""")
    x = (np.arange(3000, dtype=np.float32) % 5).reshape(1, 1, -1)
    assert_right_in_halves(model, converted(model, tmp_path), {"x": x})


@pytest.mark.parametrize(
    "masking", ["m = Where(seen, x, low)", "bias = Where(seen, zero, low)  m = Add(x, bias)"]
)
def test_the_lowest_number_stays_finite(masking, tmp_path):
    model = parse(f"""(float[2,3] x, bool[2,3] seen) => (y)
        <float zero = {{0}}, float low = {{-3.4028235e38}}> {{ {masking}  y = Softmax(m) }}""")
    feed = {"x": np.float32([[1, 1, 1], [1, 2, 3]]), "seen": np.tri(2, 3, -1, bool)}
    load = converted(model, tmp_path)
    assert_right_in_halves(model, load, feed)
    assert torch.jit.script(load())(*map(torch.from_numpy, feed.values())).isfinite().all()


def test_torchscript_takes_a_kept_constant(tmp_path):
    model = with_frequencies(f"""(int64[L] positions) => (y) <int64[1] last = {{1}}> {{
        t = Cast <to = 1> (positions)  {ANGLES["product"]}  y = Sin(angles) }}""")
    feed = {"positions": np.arange(5)}
    assert_close(build(model, "torchscript", tmp_path).runner()(feed)[0][0], run(model, feed)[0])


def capped_scores(self, x):
    scores = self.a(x).float() @ x.float().transpose(1, 2)
    return self.a((scores / 1e6).tanh().softmax(-1).to(x.dtype) @ x)


def log_of_a_sum(self, x):
    wide = self.a(x).to(torch.float32)
    return (wide / 20).exp().sum(-1).log().to(x.dtype)


def router(self, x):
    logits = torch.nn.functional.linear(x.float(), self.a.weight.float())
    return logits.square().cumsum(1)


def only_a_softmax(self, x):
    y = self.a(x).to(x.dtype) / 99
    return torch.softmax(y, -1, dtype=torch.float32).type_as(x) * x


@pytest.mark.parametrize("forward", [capped_scores, log_of_a_sum, router, only_a_softmax])
def test_the_sources_own_upcasts_are_kept(forward, tmp_path):
    torch.manual_seed(0)
    source = type("Net", (torch.nn.Module,), {"forward": forward})().eval()
    source.a = torch.nn.Linear(8, 8)
    built = build(source, "torch", tmp_path, inputs=["x:NxLx8"])
    assert (".float()" in built.source) == (forward is not only_a_softmax)
    x = torch.randn(2, 5, 8).half() * 400  # whose squares overflow
    want = copy.deepcopy(source).half()(x)
    assert want.isfinite().all()
    got = model_file.run(built.folder).load().half()(x)
    torch.testing.assert_close(got, want, rtol=0, atol=5e-3 * want.abs().max().item())


def test_a_cast_of_the_input_is_no_upcast(tmp_path):
    class Net(torch.nn.Linear):
        def forward(self, x):
            x = (x.float() / 255 - 0.5).tanh()
            return (x + super().forward(x)).exp() * x

    assert ".float()" not in build(Net(4, 4), "torch", tmp_path, inputs=["x:Nx4"]).source
