"""What needs float32 stays in it after the built PyTorch model is converted to half precision."""

import numpy as np
import pytest
import torch
from helpers import assert_close, build, parse, run
from onnx import numpy_helper

from irconv.backends.printer import source_file

FREQUENCIES = (100.0 ** -np.linspace(0.1, 1, 12)).astype(np.float32)  # none fits in 16 bits
ANGLES = {
    "product": "u = Unsqueeze(t, last)  angles = Mul(u, frequencies)",
    "matmul": "u = Unsqueeze(t, last)  r = Unsqueeze(frequencies, first)  angles = MatMul(u, r)",
    "einsum": 'angles = Einsum <equation = "i,j->ij"> (t, frequencies)',
}
HALVES = [torch.float16, torch.bfloat16]


def converted(model, folder, **options):
    built = build(model, "torch", folder, **options)
    return source_file.run(built.folder).load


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


def test_torchscript_takes_a_kept_constant(tmp_path):
    model = with_frequencies(f"""(int64[L] positions) => (y) <int64[1] last = {{1}}> {{
        t = Cast <to = 1> (positions)  {ANGLES["product"]}  y = Sin(angles) }}""")
    feed = {"positions": np.arange(5)}
    assert_close(build(model, "torchscript", tmp_path).runner()(feed)[0][0], run(model, feed)[0])
