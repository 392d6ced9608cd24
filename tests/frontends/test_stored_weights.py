"""Weights that stay in the source's file until they are used."""

import gc
import tracemalloc
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest
from google.protobuf.message import DecodeError
from helpers import TARGETS, assert_close, build, feed_for, parse, run
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import numpy_helper

import irconv
from irconv import backends
from irconv.frontends.onnx import OnnxFile, OnnxObject
from irconv.passes.enter.lift import lift
from irconv.passes.enter.tidy import tidy

NET = """(float[N,40] x) => (float[N,30] y) <float[40,50] w, float[50] b, float[50,30] v> {
    p = MatMul(x, w)  q = Add(p, b)  r = Relu(q)  y = MatMul(r, v) }"""


def saved(model, folder, external=False):
    copy = onnx.ModelProto.FromString(model.SerializeToString())
    onnx.save(copy, folder / "net.onnx", save_as_external_data=external, size_threshold=0)
    return folder / "net.onnx"


def peak_of_second_build(source, target, folder):
    """In bytes. The first build does the imports."""
    build(source, target, folder)
    tracemalloc.start()
    try:
        build(source, target, folder)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def field(number, data):
    return bytes([number << 3 | 2]) + onnx.TensorProto(raw_data=data).SerializeToString()[1:]


@pytest.mark.parametrize("external", [False, True])
@pytest.mark.parametrize("target", TARGETS)
def test_a_build_has_the_file_s_weights(target, external, tmp_path):
    model = parse(NET)
    built, feed = build(saved(model, tmp_path, external), target, tmp_path), feed_for(model)
    assert_close(built.runner()(feed)[0][0], run(model, feed)[0])


@pytest.mark.parametrize("external", [False, True])
def test_every_width_of_element(external, tmp_path):
    model, numbers = parse(NET), np.random.default_rng(0).integers(0, 7, (99, 101))
    narrow = [ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.int4, ml_dtypes.uint2]
    arrays = {
        element.name: numbers.astype(element)
        for element in map(np.dtype, [*narrow, bool, np.int16, np.float64, np.complex64])
    }
    arrays |= {"empty": np.zeros((0, 3), np.float32), "scalar": np.array(2.5)}
    model.graph.initializer.extend(numpy_helper.from_array(x, name) for name, x in arrays.items())
    read = OnnxFile(saved(model, tmp_path, external)).weights()
    for name, array in arrays.items():
        assert (read[name].dtype, read[name].shape) == (array.dtype, array.shape)
        assert read[name].tobytes() == array.tobytes()


@pytest.mark.parametrize("half", ["float16", "bfloat16"])
def test_a_weight_stored_in_half_precision(half, tmp_path):
    body = "{ c = Cast <to = 1> (w)  y = MatMul(x, c) }"
    model = parse(f"(float[N,70] x) => (y) <{half}[70,90] w> {body}")
    built, feed = build(saved(model, tmp_path), "torch", tmp_path), feed_for(model)
    assert_close(built.runner()(feed)[0][0], run(model, feed)[0])


def test_a_field_given_twice_means_what_protobuf_says(tmp_path):
    stale, late = (np.full(2000, number, np.float32) for number in (1, 2))
    tensor = numpy_helper.from_array(stale, "twice").SerializeToString() + field(9, late.tobytes())
    (path := tmp_path / "net.onnx").write_bytes(
        parse(NET).SerializeToString() + field(7, field(5, tensor))
    )
    read = OnnxFile(path).weights()
    assert set(read) == {"w", "b", "v", "twice"}
    np.testing.assert_array_equal(read["twice"], late)


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(st.data())
def test_a_damaged_file_reads_as_it_does_through_protobuf(tmp_path_factory, data):
    contents = bytearray(parse(NET).SerializeToString())
    starts = [contents.index(tensor.raw_data) for tensor in parse(NET).graph.initializer]
    header = data.draw(st.sampled_from([20, *starts])) - data.draw(st.integers(1, 20))
    contents[header] = data.draw(st.integers(0, 255))
    (path := tmp_path_factory.getbasetemp() / "damaged.onnx").write_bytes(contents)

    def outcome(source):
        try:
            return {name: (x.shape, x.tobytes()) for name, x in source().weights().items()}
        except (irconv.SourceError, DecodeError):
            return "refused"

    expected = outcome(lambda: OnnxObject(onnx.ModelProto.FromString(bytes(contents))))
    assert outcome(lambda: OnnxFile(path)) == expected


def test_a_large_weight_of_the_wrong_length_is_refused(tmp_path):
    model = parse(NET)
    model.graph.initializer[0].raw_data += b"more"
    with pytest.raises(irconv.SourceError, match="'w' is corrupt"):
        build(saved(model, tmp_path), "torch", tmp_path)


@pytest.mark.parametrize("target", ["onnx", "torch"])
@pytest.mark.parametrize(
    ("harm", "words"),
    [(lambda path: path.write_bytes(bytes(30_000)), "changed"), (Path.unlink, "any more")],
)
def test_a_source_that_changes_during_the_build_is_refused(harm, words, target, tmp_path):
    path = saved(parse("(float[2000] x) => (y) <float[2000] w> { y = Add(x, w) }"), tmp_path)
    model = OnnxFile(path).lower()
    tidy(model)
    harm(path)
    with pytest.raises(irconv.SourceError, match=words):
        backends.target(target).emit(lift(model), tmp_path, "net")


@pytest.mark.parametrize(("external", "stored"), [(False, "float"), (True, "float16")])
@pytest.mark.parametrize("target", ["onnx", "torch", "tf"])
def test_a_build_holds_few_weights_at_a_time(target, external, stored, tmp_path):
    count, side = 24, 512
    declared = ", ".join(f"{stored}[{side},{side}] w{i}" for i in range(count))
    layer = "c{0} = Cast <to = 1> (w{0})  x{1} = MatMul(x{0}, c{0}) "
    body = "".join(layer.format(i, i + 1) for i in range(count))
    model = parse(f"(float[N,{side}] x0) => (x{count}) <{declared}> {{ {body} }}")
    path = saved(model, tmp_path, external)
    assert peak_of_second_build(path, target, tmp_path) < count * side**2 * 4 / 4


def test_a_folded_constant_is_freed_without_the_garbage_collector(tmp_path):
    count, size = 40, 2**18
    body = " ".join(f"w{i + 1} = Neg(w{i})" for i in range(count))
    model = parse(f"(float[{size}] x) => (y) <float[{size}] w0> {{ {body} y = Add(x, w{count}) }}")
    gc.disable()  # the command line seldom lets it run
    try:
        assert peak_of_second_build(model, "onnx", tmp_path) < count * size * 4 / 4
    finally:
        gc.enable()


IN_FUNCTIONS = {
    "branch": """f (x, c) => (y) { y = If(c) <
        then_branch = a () => (float[2000] z) <float[1] w = {0}> { z = Add(x, w) },
        else_branch = b () => (float[2000] z) { z = Neg(x) }> }""",
    "default": """f <k: tensor = float[1] {0}> (x, c) => (y) {
        w = Constant <value: tensor = @k> ()  y = Add(x, w) }""",
}


@pytest.mark.parametrize("place", IN_FUNCTIONS)
def test_a_function_s_external_data_comes_from_the_model_s_folder_alone(place, tmp_path):
    model = onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["": 21, "own": 1]>
        g (float[2000] x, bool c) => (float[2000] y) {{ y = own.f(x, c) }}
        <domain: "own", opset_import: ["": 21]> {IN_FUNCTIONS[place]}""")
    function, numbers = model.functions[0], np.arange(2000, dtype=np.float32)
    defaults = [item.t for item in function.attribute_proto]
    (weight,) = defaults or function.node[0].attribute[0].g.initializer
    weight.ClearField("float_data")
    weight.dims[0], weight.data_location = 2000, weight.EXTERNAL
    entry = weight.external_data.add(key="location")
    (folder := tmp_path / "source").mkdir()

    def built_with(location):
        entry.value = location
        numbers.tofile(folder / location)
        (folder / "net.onnx").write_bytes(model.SerializeToString())
        return build(folder / "net.onnx", "onnx", tmp_path)

    feed = {"x": np.ones(2000, np.float32), "c": np.array(True)}
    assert_close(built_with("data").runner()(feed)[0][0], numbers + 1)
    for location in ("../secret", str(tmp_path / "secret")):
        with pytest.raises(irconv.SourceError, match="outside the model's folder"):
            built_with(location)
