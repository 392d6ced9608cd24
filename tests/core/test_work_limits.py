"""A small file that asks for huge work is refused, or built small. None is ever allocated."""

import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest
from helpers import assert_close, build, check, parse, run

import irconv
from irconv.core import folding, work_limits


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def chain(count, step):
    return " ".join(step.format(i=i, j=i + 1) for i in range(count))


def size_of(built):
    return sum(path.stat().st_size for path in built.folder.glob("[mw]*") if path.suffix != ".py")


REFUSED = {
    "rank": (
        "(float[4] x, int64[1000000000] s) => (y) { y = Reshape(x, s) }",
        "1,000,000,000 axes",
    ),
    "computed rank": (
        """(float[4] x) => (y) <int64[1] n = {1000000000}> {
            s = ConstantOfShape <value = int64[1] {1}> (n)  y = Expand(x, s) }""",
        "1,000,000,000 axes",
    ),
    "doubling rank": (
        f"(int64[1,1] c0) => (c40) {{ {chain(40, 'c{j} = Gather(c{i}, c{i})')} }}",
        "65 axes",
    ),
    "channel order": (
        "(float[1,900000000,1,1] x) => (y) { y = DepthToSpace <blocksize = 2> (x) }",
        "table of 900,000,000",
    ),
    "bins": (
        """(float[1,1,8,8] x, float[1,4] r, int64[1] n) => (y) {
            y = RoiAlign <output_height = 1000000000> (x, r, n) }""",
        "table of 1,000,000,000",
    ),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_node_past_a_limit_is_refused(name):
    text, words = REFUSED[name]
    with pytest.raises(irconv.SourceError, match=words):
        irconv.build(parse(text), "torch", verify=False)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("(float[N,3,300000,30000] x) => (y) { y = Relu(x) }", "'x' is the largest"),
        ("(float[2147483648,2147483648] x) => (y) { y = Relu(x) }", "'x' is the largest"),
        (
            "(float[100000,1] x) => (y) { t = Transpose(x)  y = Add(x, t) }",
            "'y' has 10,000,000,000",
        ),
    ],
)
def test_a_model_too_large_to_run_builds_only_unverified(text, words):
    with pytest.raises(irconv.SourceError, match=f"(?s){words}.*--no-verify"):
        irconv.build(parse(text), "onnx")
    with pytest.raises(irconv.SourceError, match=words):
        irconv.verify(parse(text), parse(text))
    assert size_of(build(parse(text), "onnx", ".")) < 1000


def test_many_free_sizes_do_not_all_grow_at_once(monkeypatch):
    monkeypatch.setattr("irconv.verification.inputs.sizes.MOST_ELEMENTS", 2**12)
    model = parse("(float[A,B,C,D,E,F,G,H,I,J] x) => (y) { y = Neg(x) }")
    assert irconv.build(model, "onnx").verification.status == "passed"


def test_a_rewrite_into_too_many_nodes_is_refused(monkeypatch):
    monkeypatch.setattr(work_limits, "LARGEST_REWRITE", 600)
    model = parse("(float[1,4,2,2] x) => (y) { y = LRN <size = 1000000000> (x) }")
    with pytest.raises(irconv.UnsupportedError, match="LRN 'y' takes too many operators"):
        irconv.build(model, "torch", verify=False)


GROWING = {
    "by the model": "k{i} = Constant <value_float = {i}.5> ()  f{i} = Expand(k{i}, size)  "
    "e{i} = Sin(f{i})  x{j} = Add(x{i}, e{i})",
    "by a decomposition": "e{i} = EyeLike <k = {i}> (x{i})  x{j} = Add(x{i}, e{i})",
}


@pytest.mark.parametrize("name", GROWING)
def test_constants_past_the_budget_are_computed_at_run_time(name, monkeypatch):
    monkeypatch.setattr(folding, "SPARE_BYTES", 4 * 4 * 64**2)
    ports = "(float[64,64] x0) => (x20) <int64[2] size = {64, 64}>"
    built = check(f"{ports} {{ {chain(20, GROWING[name])} }}", "torch", ".")
    assert size_of(built) < 6 * 4 * 64**2


def test_a_folded_constant_is_stored_once_for_all_its_readers():
    text = f"""(float[N,64] x0) => (x20) <int64[2] size = {{64, 64}}> {{
        w = ConstantOfShape <value = float[1] {{0.02}}> (size)
        {chain(20, "x{j} = MatMul(x{i}, w)")} }}"""
    for target in ("onnx", "torch"):
        assert size_of(check(text, target, ".")) < 2 * 4 * 64**2


def test_many_altered_copies_of_a_constant_are_refused():
    step = """g{i} = ConstantOfShape <value = float[1] {{{i}.5}}> (n)  c{i} = Conv(x{i}, w)
        x{j} = BatchNormalization(c{i}, g{i}, g{i}, g{i}, g{i})"""
    model = parse(f"""(float[1,2048,1,1] x0) => (x80)
        <int64[4] size = {{2048, 2048, 1, 1}}, int64[1] n = {{2048}}> {{
        w = ConstantOfShape <value = float[1] {{0.5}}> (size)  {chain(80, step)} }}""")
    with pytest.raises(irconv.SourceError, match="--skip-pass fold-batchnorm"):
        build(model, "onnx", ".")
    assert size_of(build(model, "onnx", ".", skip_passes=["fold-batchnorm"])) < 2**25


def test_a_norm_over_a_huge_axis_gets_no_gain():
    text = """(float[1,1000000000] x) => (y) <int64[1] last = {-1}, float eps = {1e-5}> {
        m = ReduceMean(x, last)  d = Sub(x, m)  q = Mul(d, d)  v = ReduceMean(q, last)
        u = Add(v, eps)  r = Sqrt(u)  y = Div(d, r) }"""
    assert size_of(build(parse(text), "onnx", ".")) < 10_000


def test_sizes_that_square_at_each_step_are_left_to_run_time():
    step = """u{i} = Reshape(c{i}, column)  o{i} = Mul(u{i}, c{i})  r{i} = Reshape(o{i}, flat)
        c{j} = Concat <axis = 0> (r{i}, empty)  s{i} = Mul(n{i}, n{i})  m{i} = Add(s{i}, n0)
        n{j} = Sub(m{i}, one)"""
    model = parse(f"""(float[N] c0, float[M] empty) => (c30, n30)
        <int64[2] column = {{-1, 1}}, int64[1] flat = {{-1}}, int64[1] one = {{1}}> {{
        n0 = Shape(c0)  {chain(30, step)} }}""")
    feed = {"c0": np.float32([-1]), "empty": np.float32([])}
    results = run(onnx.load(build(model, "onnx", ".").folder / "model.onnx"), feed)
    for got, want in zip(results, run(model, feed), strict=True):
        assert_close(got, want)


def test_functions_that_double_at_each_level_are_refused():
    functions = "".join(
        f'<domain: "own", opset_import: ["": 21, "own": 1]> f{i} (x) => (y) '
        f"{{ t = {inner}(x)  y = {inner}(t) }} "
        for i, inner in enumerate(["Neg", *(f"own.f{i}" for i in range(17))])
    )
    model = parse(f"(float[2] x) => (y) {{ y = own.f17(x) }} {functions}")
    with pytest.raises(irconv.SourceError, match="262,144 nodes"):
        build(model, "onnx", ".")


def test_sparse_weights_count_together():
    model = parse("(float[1] x) => (y) { y = Sum(x, a, b, c) }")
    for name in "abc":
        values = onnx.numpy_helper.from_array(np.float32([1]), name)
        places = onnx.numpy_helper.from_array(np.int64([0]))
        sparse = onnx.helper.make_sparse_tensor(values, places, [2**24])
        model.graph.sparse_initializer.append(sparse)
    with pytest.raises(irconv.SourceError, match="50,331,648 elements once dense"):
        build(model, "onnx", ".")


def test_weights_that_all_name_the_same_bytes_are_refused():
    names = [f"w{i}" for i in range(300)]
    model = parse(f"(float[1] x) => (y) {{ y = Sum(x, {', '.join(names)}) }}")
    for name in names:
        weight = model.graph.initializer.add(name=name, data_type=1, dims=[2**18], data_location=1)
        weight.external_data.add(key="location", value="w.bin")
    Path("net.onnx").write_bytes(model.SerializeToString())
    Path("w.bin").write_bytes(bytes(2**20))
    with pytest.raises(irconv.SourceError, match="overlap"):
        build("net.onnx", "onnx", ".")


def test_pytorch_gets_no_huge_example_and_writes_no_expanded_tensor():
    import torch

    with pytest.raises(irconv.SourceError, match=r"(?s)27,000,000,000 elements.*free"):
        build(torch.nn.ReLU(), "onnx", ".", inputs=["input:1x3x300000x30000"])
    torch.save({"weight": torch.ones(1).expand(100_000, 10_000)}, "wide.pt")
    with pytest.raises(irconv.SourceError, match="4,000,000,000 bytes once unpacked"):
        build("wide.pt", "npy", ".")


@pytest.mark.parametrize("target", ["onnx", "npy"])
def test_a_tensorflow_constant_that_repeats_one_number_is_refused(target):
    import tensorflow as tf

    with tf.Graph().as_default() as graph:
        tf.add(tf.compat.v1.placeholder(tf.float32, [1], "x"), tf.constant(1.0, shape=[2, 2]))
    definition = graph.as_graph_def()
    for axis in definition.node[1].attr["value"].tensor.tensor_shape.dim:
        axis.size = 40_000
    Path("net.pb").write_bytes(definition.SerializeToString())
    with pytest.raises(irconv.SourceError, match="6,400,000,000 bytes once unpacked"):
        build("net.pb", target, ".")


def test_keras_makes_no_weights_that_its_file_cannot_hold():
    import keras

    keras.Sequential([keras.Input((7,)), keras.layers.Dense(13)]).save("small.keras")
    with zipfile.ZipFile("small.keras") as small, zipfile.ZipFile("net.keras", "w") as edited:
        for name in small.namelist():
            edited.writestr(name, small.read(name).replace(b'"units": 13', b'"units": 300000000'))
    add_weight = keras.layers.Layer.add_weight
    with pytest.raises(irconv.SourceError, match="8,400,000,000 bytes once unpacked"):
        build("net.keras", "onnx", ".")
    assert keras.layers.Layer.add_weight is add_weight
