"""In 16 bits, rounding noise passes and a fault does not. A lossy build is held to its ratio."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from helpers import build, parse

import irconv
from irconv.core.onnx_io.runtime import Session

DEPTH = 12
DATA = {"x": np.random.default_rng(0).normal(size=(16, 32)).astype(np.float32)}


def deep(element):
    weights = ", ".join(f"{element}[32,32] w{i}, {element}[32] b{i}" for i in range(DEPTH))
    blocks = " ".join(
        f"""n{i} = LayerNormalization(h{i}, b{i})  m{i} = MatMul(n{i}, w{i})  a{i} = Add(m{i}, b{i})
        g{i} = Gelu(a{i})  h{i + 1} = Add(h{i}, g{i})"""
        for i in range(DEPTH)
    )
    return f"""({element}[16,32] x) => ({element}[16,32] y) <{weights}> {{
        h0 = Identity(x)  {blocks}  y = Identity(h{DEPTH}) }}"""


def test_bfloat16_is_rounded_after_each_operator(tmp_path):
    model = parse("""(bfloat16[3] x, bfloat16[3] z) => (bfloat16[3] y) {
        s = Add(x, z)  y = Sub(s, x) }""")
    onnx.save(model, tmp_path / "model.onnx")
    x, z = (np.array(v, ml_dtypes.bfloat16) for v in ([256, 1, 3], [1, 0.01, 0.7]))
    y, s = Session(tmp_path / "model.onnx", ["s"]).run(["y", "s"], {"x": x, "z": z})
    assert (y.dtype, s.dtype) == (x.dtype, x.dtype)
    assert (s.tolist(), y.tolist()) == ((x + z).tolist(), (x + z - x).tolist())


@pytest.mark.parametrize("element", ["bfloat16", "float8e4m3fn", "float8e5m2", "int4"])
def test_ports_that_numpy_lacks_are_verified(verify, element):
    text = f"({element}[N,4] x) => (float[N,4] y) {{ f = Cast <to = 1> (x)  y = Atan(f) }}"
    assert verify(text).status == "passed"
    assert verify(text, ("Atan", "Tanh")).at_fault == "build"


def test_the_noise_of_a_deep_model_passes_and_the_report_says_how(verify):
    result = verify(deep("bfloat16"), target="torch", data=DATA)
    assert result.status == "passed" and 1e-2 < result.max_error <= result.tolerance < 0.2
    assert "in float32 and rounds" in result.method and "own rounding" in result.method
    assert "from equal operands" in result.method and not result.notes


@pytest.mark.parametrize(
    "fault",
    [("g3 = Gelu", "g3 = Relu"), ("Add(m5, b5)", "Identity(m5)"), ("(n9, w9)", "(n9, w8)")],
)
def test_a_fault_in_one_layer_stands_out_from_the_noise(verify, fault):
    result = verify(deep("bfloat16"), fault, data=DATA)
    assert (result.status, result.at_fault) == ("failed", "build")


def test_a_given_tolerance_is_not_widened(verify):
    result = verify(deep("bfloat16"), target="torch", data=DATA, tolerance=1e-3)
    assert result.status != "passed" and result.tolerance == 1e-3


def test_a_lossy_build_reports_its_ratio_and_is_held_to_min_snr(tmp_path):
    model = parse(deep("float"))
    np.savez(data := tmp_path / "data.npz", **DATA)
    built = build(model, "onnx", tmp_path, verify=True, precision="bfloat16", data=data)
    (got,), _ = built.runner()({"x": DATA["x"].astype(ml_dtypes.bfloat16)})
    onnx.save(model, source := tmp_path / "source.onnx")
    (want,) = Session(source).run(["y"], DATA)
    ratio = 20 * np.log10(np.linalg.norm(want) / np.linalg.norm(np.float32(got) - want))
    assert built.report.verification.snr == pytest.approx(ratio, abs=0.1)
    assert irconv.verify(source, built.folder, data=data).snr == built.report.verification.snr
    with pytest.raises(irconv.VerificationError, match=rf"{ratio:.1f} dB \(--min-snr 60\)"):
        irconv.verify(source, built.folder, data=data, min_snr=60)


def test_a_near_tie_in_a_lossy_build_is_no_fault(tmp_path):
    text = """(float[200,8] x) => (int64[200,1] y) <float[8,50] w> {
        m = MatMul(x, w)  y = ArgMax <axis = 1> (m) }"""
    result = build(parse(text), "onnx", tmp_path, verify=True, precision="bfloat16").report
    assert result.verification.method.startswith("replay") and result.verification.snr > 40
