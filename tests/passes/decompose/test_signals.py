import numpy as np
import pytest
from primitives import build, check, legalised, run


@pytest.mark.parametrize("mode", ["linear", "nearest", "cubic"])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("corners", [0, 1])
def test_grid_sample(mode, padding, corners):
    node = f'y = GridSample <mode="{mode}", padding_mode="{padding}", align_corners={corners}>'
    check(f"(float[N,2,M,L] x, float[N,L,3,2] grid) => (y) {{ {node} (x, grid) }}")


@pytest.mark.parametrize("mode", ["avg", "max"])
@pytest.mark.parametrize("ratio", [0, 2])
@pytest.mark.parametrize("origin", ["half_pixel", "output_half_pixel"])
def test_roi_align(mode, ratio, origin):
    check(
        f"""(float[N,2,M,L] x, float[L,4] rois, int64[L] images) => (y) {{
            y = RoiAlign <mode="{mode}", sampling_ratio={ratio}, output_height=2, output_width=3,
                spatial_scale=0.5, coordinate_transformation_mode="{origin}"> (x, rois, images)
        }}""",
        rois=[0, 1, 7, 9, 2.2, 3, 2.5, 3.4, -4, -3, 19, 15, 1, 1, 1, 1],
        images=range(2),
    )


def test_max_roi_pool():
    node = "y = MaxRoiPool <pooled_shape=[2,3], spatial_scale=0.5> (x, rois)"
    rois = [0, 1, 1, 7, 9, 1, 3, 3, 3, 3, 1, -4, -3, 29, 15]
    check(f"(float[N,2,M,L] x, float[L,5] rois) => (y) {{ {node} }}", rois=rois)


def test_deformable_convolution():
    check(
        """(float[N,4,M,L] x, float[6,2,3,2] w, float[N,24,M,L] offset, float[6] b,
            float[N,12,M,L] mask) => (y) {
            y = DeformConv <group=2, offset_group=2, pads=[1,0,1,2], dilations=[1,2]>
                (x, w, offset, b, mask)
        }""",
        "w b",
        opset=22,
    )


@pytest.mark.parametrize(
    ("parts", "form"),
    [(1, "onesided=1"), (2, "inverse=0"), (2, "inverse=1"), (2, "inverse=1, onesided=1")],
)
@pytest.mark.parametrize(("length", "constant"), [('""', ""), ("n", "n a"), ("n", "")])
def test_fourier(parts, form, length, constant):
    node = f"y = DFT <{form}> (x, {length}, a)"
    text = f"(float[N,M,3,{parts}] x, int64 n, int64 a) => (y) {{ {node} }}"
    check(text, constant, by_definition=True, n=6, a=1)


@pytest.mark.parametrize("shape", ["N,M,1", "N,M"])
def test_short_time_fourier(shape):
    text = f"(float[{shape}] x, int64 step, float[4] window) => (y) {{ y = STFT(x, step, window) }}"
    check(text, "step window", step=2)


def test_mel_filters():
    check(
        """(int64 bands, int64 n, int64 rate, float low, float high) => (y) {
            y = MelWeightMatrix(bands, n, rate, low, high)
        }""",
        "n rate",
        **{"bands": 40, "n": 400, "rate": 16000, "low": 20, "high": 7600},
    )


@pytest.mark.parametrize(
    ("node", "mean"),
    [
        ("Bernoulli(p)", 0.2),
        ("Multinomial <sample_size=3> (logits)", 0.75),
        ("RandomUniform <shape=[9000], low=1.0, high=2.0> ()", 1.5),
        ("RandomNormal <shape=[9000], mean=3.0, scale=0.1> ()", 3),
        ("Dropout(p, ratio, training)", 0.2),
    ],
)
def test_random_operators_have_the_right_mean(node, mean):
    inputs = "float[9000] p, float[3000,2] logits, float ratio, bool training"
    feed = {
        "p": np.full(9000, 0.2, np.float32),
        "logits": np.log(np.tile(np.float32([1, 3]), (3000, 1))),
        "ratio": np.array(0.3, np.float32),
        "training": np.array(True),
    }
    [[y]] = run(legalised(build(f"({inputs}) => (y) {{ y = {node} }}")), [feed])
    assert y.std() > 0
    assert y.mean() == pytest.approx(mean, abs=0.03)
