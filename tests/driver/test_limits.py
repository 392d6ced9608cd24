"""What is refused before the work starts, for its size or for want of a library."""

import sys
from pathlib import Path

import pytest
from helpers import parse

import irconv

NEGATION = "(float[2] x) => (y) { y = Neg(x) }"


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("target", ["tf", "savedmodel", "tflite"])
def test_a_format_of_2_gb_refuses_a_larger_model_before_any_pass(target):
    model = parse("(float[1,25000] x, float[25000,25000] w) => (y) { y = MatMul(x, w) }")
    model.graph.input.pop()
    weight = model.graph.initializer.add(name="w", data_type=1, dims=[25000] * 2, data_location=1)
    weight.external_data.add(key="location", value="w.bin")
    Path("net.onnx").write_bytes(model.SerializeToString())
    with Path("w.bin").open("wb") as file:
        file.truncate(4 * 25000**2)  # sparse, so it takes no room
    with pytest.raises(irconv.UnsupportedError, match=r"(?s)2\.50 GB of weights.*torch, onnx"):
        irconv.build("net.onnx", target, verify=False, dump_passes="dumps")
    assert sorted(path.name for path in Path().iterdir()) == ["net.onnx", "w.bin"]


@pytest.mark.parametrize(
    "text",
    [
        "(float[1,20000,1] x) => (y) { y = DFT(x) }",
        "(float[20000,3,2] x) => (y) <int64 a = {0}> { y = DFT(x, '', a) }",
        "(float[1,N,1] x) => (y) <int64 n = {20000}> { y = DFT(x, n) }",
        "(float[1,N,1] x, float[20000] w) => (y) <int64 s = {99}> { y = STFT(x, s, w) }",
        "(float[1,N,1] x) => (y) <int64 s = {99}, int64 n = {20000}> { y = STFT(x, s, '', n) }",
    ],
)
def test_a_fourier_transform_has_a_longest_length(text):
    text = text.replace("'", '"')
    with pytest.raises(irconv.UnsupportedError, match="past the limit of 16,384 points: 'y'"):
        irconv.build(parse(text), "torch", verify=False)
    irconv.build(parse(text), "onnx", verify=False)


def test_a_long_signal_in_short_frames_is_within_the_limit():
    text = "(float[1,90000,1] x) => (y) <int64 s = {900}, float[8] w> { y = STFT(x, s, w) }"
    assert irconv.build(parse(text), "torch").verification.status == "passed"


def test_an_input_of_no_dtype_asks_for_one():
    model = parse(NEGATION)
    model.graph.input[0].type.tensor_type.elem_type = 0
    with pytest.raises(irconv.IrconvError, match="type"):
        irconv.build(model, "torch", verify=False)
    assert irconv.build(model, "torch", inputs=["x:2:int32"]).outputs[0].dtype == "int32"


@pytest.mark.parametrize("module", ["jinja2", "pygments", "pygraphviz"])
def test_only_html_needs_its_extra(module, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    words = rf'(?s)--html needs {module}.*pip install -e "\.\[html\]"'
    for target in ("onnx", "npy"):
        with pytest.raises(irconv.SetupError, match=words):
            irconv.build("absent.onnx", target, html="page.html")
    with pytest.raises(irconv.SetupError, match=words):
        irconv.verify("absent.onnx", "absent", html="page.html")
    irconv.build(parse(NEGATION), "onnx", verify=False)


@pytest.mark.parametrize(
    ("path", "cause"),
    [("loop", "symbolic links"), ("a\0b", "null"), ("n" * 300, "too long")],
    ids=["loop", "null", "long"],
)
def test_a_path_at_which_no_file_can_be_is_refused(path, cause):
    Path("loop").symlink_to("loop")
    model = parse(NEGATION)
    for option in ("output", "data", "html", "dump_passes", "weights", "plugins"):
        with pytest.raises(irconv.UsageError, match=cause):
            irconv.build(model, "onnx", **{option: path})
    with pytest.raises(irconv.UsageError, match=cause):
        irconv.batch(path)
    with pytest.raises(irconv.SourceError, match=cause):
        irconv.build(path, "onnx")
    for call in (irconv.verify, irconv.diff):
        with pytest.raises(irconv.SourceError, match=cause):
            call(model, path)
    assert list(Path().iterdir()) == [Path("loop")]
