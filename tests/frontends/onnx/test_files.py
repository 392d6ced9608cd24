"""Ordinary files build, and bad ones are refused with their cause."""

import bz2
import gzip
import lzma
import random
import tarfile

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from onnx_sources import CNN, assert_same_numbers, built_model, model_of

import irconv

PORTS = "(float[2,3] x) => (float[2,3] y)"


def encoded(body, opset=17):
    return model_of(f"{PORTS} {body}", opset).SerializeToString()


def nested_ifs(depth):
    """Joined as bytes, because protobuf builds no message this deep."""

    def field(number, data):
        return bytes([number << 3 | 2]) + onnx.TensorProto(raw_data=data).SerializeToString()[1:]

    graph = b""
    for _ in range(depth):
        graph = field(1, field(5, field(6, graph)))
    return encoded("{ y = Neg(x) }") + field(7, graph)


def with_short_weight():
    model = model_of(CNN)
    model.graph.initializer[0].raw_data = b"1234"
    return model.SerializeToString()


def with_functions(first_body):
    head = '<domain: "own", opset_import: ["" : 17, "own" : 1]>'
    calls = (
        f"{head} F{i} (x) => (y) {{ a = own.F{i - 1}(x)  y = own.F{i - 1}(a) }}"
        for i in range(1, 25)
    )
    first = f"{head} F0 (x) => (y) {{ {first_body} }}"
    return encoded(f"{{ y = own.F24(x) }} {first} {' '.join(calls)}")


BAD = {
    "empty": b"",
    "truncated": model_of(CNN).SerializeToString()[:300],
    "Git LFS": b"version https://git-lfs.github.com/spec/v1\noid sha256:4d\nsize 9\n",
    "web page": b"\n<!DOCTYPE html><html></html>",
    "zip archive": b"PK\x03\x04....",
    "gzip": gzip.compress(model_of(CNN).SerializeToString()),
    "with xz": lzma.compress(b"model"),
    "bzip2": bz2.compress(b"model"),
    "tar archive": tarfile.TarInfo("model.onnx").tobuf(),
    "starts with zeros": bytes(5000),
    "'mirror', expected one of": encoded(
        '<int64[4] p = {0,0,0,0}> { y = Pad <mode = "mirror"> (x, p) }'
    ),
    "43, which is not a dtype": encoded("{ y = Cast <to = 43> (x) }"),
    "subgraph has 0 outputs": encoded(
        "<bool go = {1}> { y = If <then_branch = a () => () {}, else_branch = b () => () {}> (go) }"
    ),
    "neither scales nor sizes": encoded("{ y = Resize(x) }"),
    "lacks a batch": encoded("<float[3] w> { y = MaxPool <kernel_shape = [1]> (w) }"),
    "scales": encoded('<float[2] s = {1, inf}> { y = Resize(x, "", s) }'),
    "not an ONNX model": b"just some words\n",
    "cycle: 'a' -> 'b'": encoded("{ a = Add(x, b)  b = Relu(a)  y = Neg(b) }"),
    "Add 'y' needs the tensor 'ghost'": encoded("{ y = Add(x, ghost) }"),
    "'y' is not made": encoded("{ z = Neg(x) }"),
    "'y' is defined 2 times": encoded("{ y = Neg(x)  y = Abs(x) }"),
    "nested deeper": nested_ifs(200),
    "opset is 6": encoded("{ y = Neg(x) }", 6),
    "Upgrade onnx": encoded("{ y = Neg(x) }", onnx.defs.onnx_opset_version() + 1),
    "got 1 inputs, expected at least 2": encoded("{ y = Add(x) }"),
    "no attribute 'alpha'": encoded("{ y = Relu <alpha = 0.1> (x) }"),
    "'axis' is missing": encoded("{ y = Concat(x, x) }"),
    "'axis' must be of type INT": encoded("{ y = Softmax <axis = 1.0> (x) }"),
    "does not have this operator": encoded("{ y = Mish(x) }", 13),
    "shapes do not fit.*MatMul 'y'": encoded("{ y = MatMul(x, x) }"),
    "shapes do not fit.*Add 'y'": encoded("<float[4] w> { y = Add(x, w) }"),
    "not UTF-8": encoded("{ y = Neg(x) }").replace(b"Neg", b"N\xffg"),
    "not a permutation": encoded("{ y = Transpose <perm = [0, 2]> (x) }"),
    "strides must be positive": encoded("{ y = MaxPool <kernel_shape = [1], strides = [0]> (x) }"),
    "number of axes": encoded("{ y = MaxPool <kernel_shape = [1], pads = [0]> (x) }"),
    "'w' is corrupt": with_short_weight(),
    "calls itself": with_functions("y = own.F3(x)"),
    "nodes, past the limit": with_functions("y = Neg(x)"),
}


@pytest.mark.parametrize("words", BAD)
def test_a_bad_file_is_refused(words, tmp_path):
    (tmp_path / "model.onnx").write_bytes(BAD[words])
    with pytest.raises(irconv.SourceError, match=words):
        built_model(tmp_path / "model.onnx", tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["model.onnx"]


def test_a_damaged_file_builds_or_is_refused(tmp_path):
    body = """<float[2] s = {1, 2}, int64[4] p = {0,1,0,1}> { a = Pad <mode = "reflect"> (x, p)
        b = Resize(a, "", s)  k = Constant <value = float {2}> ()  c = Mul(b, k)
        y = Cast <to = 1> (c) }"""
    whole, dice, outcomes = encoded(body), random.Random(0), set()
    for place in range(len(whole)):
        damaged = bytearray(whole)
        damaged[place] ^= 1 << dice.randrange(8)
        (tmp_path / "model.onnx").write_bytes(damaged if place % 10 else whole[:place])
        try:
            irconv.build(tmp_path / "model.onnx", "onnx", tmp_path / "built", verify=False)
            outcomes.add(0)
        except irconv.IrconvError as error:
            outcomes.add(error.exit_code)
    assert {0, 3} <= outcomes <= {0, 2, 3, 4}


@pytest.mark.parametrize(("name", "words"), [("absent", "No such file"), (".", "is a folder")])
def test_a_path_without_a_file_is_refused(name, words, tmp_path):
    with pytest.raises(irconv.SourceError, match=words):
        built_model(tmp_path / name, tmp_path)


@pytest.mark.parametrize("name", ["MODEL.ONNX", "model", "model.json", "modèle (1).pb"])
def test_a_file_is_told_by_content(name, tmp_path):
    (tmp_path / name).write_bytes(model_of(CNN).SerializeToString())
    assert_same_numbers(model_of(CNN), built_model(tmp_path / name, tmp_path))


def with_external_data(folder, location="weights.bin"):
    model = model_of(CNN)
    folder.mkdir()
    tensor = model.graph.initializer[0]
    (folder / location).write_bytes(b"head" + tensor.raw_data)
    onnx.external_data_helper.set_external_data(tensor, location, 4, len(tensor.raw_data))
    tensor.ClearField("raw_data")
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    return folder / "model.onnx"


def test_external_data_behind_links(tmp_path):
    path = with_external_data(tmp_path / "snapshot")
    for number, file in enumerate(list(path.parent.iterdir())):
        file.symlink_to(file.rename(tmp_path / f"blob{number}"))
    assert_same_numbers(model_of(CNN), built_model(path, tmp_path))


@pytest.mark.parametrize("absolute", [False, True])
def test_external_data_outside_the_folder(absolute, tmp_path):
    location = str(tmp_path / "private.bin") if absolute else "../private.bin"
    with pytest.raises(irconv.SourceError, match="outside"):
        built_model(with_external_data(tmp_path / "source", location), tmp_path)


def test_external_data_linked_to_a_file_elsewhere(tmp_path):
    path = with_external_data(tmp_path / "source")
    data = path.with_name("weights.bin")
    data.symlink_to(data.rename(tmp_path / "private.bin"))
    with pytest.raises(irconv.SourceError, match="outside"):
        built_model(path, tmp_path)


def test_external_data_with_a_second_hard_link(tmp_path):
    path = with_external_data(tmp_path / "source")
    (tmp_path / "cached").hardlink_to(path.with_name("weights.bin"))
    with pytest.raises(irconv.SourceError, match="hard link"):
        built_model(path, tmp_path)


def test_external_data_short_or_missing(tmp_path):
    path = with_external_data(tmp_path / "source")
    with pytest.raises(irconv.SourceError, match="Give the model's path"):
        built_model(onnx.load(path, load_external_data=False), tmp_path)
    path.with_name("weights.bin").write_bytes(b"short")
    with pytest.raises(irconv.SourceError, match=r"weights\.bin is too short"):
        built_model(path, tmp_path)
    path.with_name("weights.bin").unlink()
    with pytest.raises(irconv.SourceError, match=r"weights\.bin, which is missing"):
        built_model(path, tmp_path)


@pytest.mark.parametrize("indices", [[1, 5], [[0, 1], [1, 2]]])
def test_sparse_weights(indices, tmp_path):
    model = model_of(f"{PORTS} {{ y = Add(x, w) }}")
    values = numpy_helper.from_array(np.float32([2, 3]), "w")
    sparse = helper.make_sparse_tensor(values, numpy_helper.from_array(np.int64(indices)), [2, 3])
    model.graph.sparse_initializer.append(sparse)
    dense = model_of(f"{PORTS} <float[2,3] w = {{0,2,0,0,0,3}}> {{ y = Add(x, w) }}")
    assert_same_numbers(dense, built_model(model, tmp_path))


def test_stale_shapes_disorder_and_a_newer_ir(tmp_path):
    model = model_of(CNN)
    model.graph.node.reverse()
    model.graph.value_info.append(helper.make_tensor_value_info("r", 1, [1, 9, 1, 1]))
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_value = -1
    model.ir_version = onnx.IR_VERSION + 1
    before = model.SerializeToString()
    assert_same_numbers(model_of(CNN), built_model(model, tmp_path))
    assert model.SerializeToString() == before


BRANCH = "g () => (r) { k = Constant <value_float = %s> ()  r = Mul(x, k) }"
ODD = {
    "output is an input": "(float[2] x) => (float[2] x, y) { y = Neg(x) }",
    "output is a weight": "(float[2] x) => (float[2] w, y) <float[2] w> { y = Add(x, w) }",
    "output is a Constant": "(float[2] x) => (k) { k = Constant <value_ints = [1, 2]> () }",
    "unused input": "(float[2] a, float[2] x) => (y) { y = Neg(x) }",
    "names differ by case": "(float[2] x, float[2] X) => (y, Y) { y = Sub(x, X)  Y = Neg(y) }",
    "absent output": '(float[1,2,4] x) => (y) { y, "" = MaxPool <kernel_shape = [2]> (x) }',
    "branches share names": f"""(float[2] x, bool go) => (y) {{
        y = If <then_branch = {BRANCH % 2.0}, else_branch = {BRANCH % 3.0}> (go) }}""",
    "branches give constants": """(bool go) => (y) { y = If <
        then_branch = g () => (k) { k = Constant <value_float = 2.0> () },
        else_branch = g () => (float k) <float k = {3}> {} > (go) }""",
    "function of another opset": """(float[2] x) => (y) { y, z = own.F(x) }
        <domain: "own", opset_import: ["" : 14]> F (a) => (b, c) { b = Neg(a)  c = Abs(a) }""",
}


@pytest.mark.parametrize("name", ODD)
def test_odd_wiring_keeps_its_names_and_numbers(name, tmp_path):
    source = model_of(ODD[name])
    built = built_model(source, tmp_path)
    for side in ("input", "output"):
        names = [[value.name for value in getattr(m.graph, side)] for m in (source, built)]
        assert names[0] == names[1]
    assert_same_numbers(source, built)


def test_a_function_may_return_its_input(tmp_path):
    source = model_of("""(float[2] x) => (y) { a = own.F(x)  y = Add(a, x) }
        <domain: "own", opset_import: ["" : 17]> F (a) => (a) {}""")
    plain = model_of("(float[2] x) => (y) { y = Add(x, x) }")
    assert_same_numbers(plain, built_model(source, tmp_path))
