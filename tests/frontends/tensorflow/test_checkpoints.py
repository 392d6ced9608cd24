"""TensorFlow 1 training graphs: their ports, their training switches and their weights."""

import shutil

import numpy as np
import pytest
import tensorflow as tf
from tensorflow_sources import (
    checkpoint,
    dense,
    lowered,
    names,
    normal,
    operators,
    placeholder,
    source,
    v1,
    variable,
)

import irconv
from irconv import SourceError, UnsupportedError, UsageError


def old_dropout(x, keep):
    return x / keep * tf.floor(keep + tf.random.uniform(tf.shape(x)))


def classifier():
    with tf.device("/cpu:0"):
        hidden = tf.nn.relu(dense(placeholder(), "hidden", 4), "features")
    logits = tf.identity(dense(old_dropout(hidden, placeholder("keep", ()))), "logits")
    loss = v1.losses.sparse_softmax_cross_entropy(placeholder("label", [None], tf.int32), logits)
    v1.summary.scalar("loss", loss)
    v1.train.AdamOptimizer().minimize(loss, v1.train.get_or_create_global_step())


PORTS = {"output_tensors": ["logits"], "fix": {"keep": 1}}
WEIGHTS = ["dense/biases", "dense/weights", "hidden/biases", "hidden/weights"]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return checkpoint(tmp_path_factory.mktemp("trained"), classifier)


@pytest.fixture
def copied(trained, tmp_path):
    return shutil.copytree(trained.parent, tmp_path / "moved") / trained.name


@pytest.mark.parametrize("ending", ["", ".meta", ".index", ".data-00000-of-00001", "/..", "state"])
def test_any_part_names_the_checkpoint(copied, ending):
    others = {"/..": copied.parent, "state": copied.parent / "checkpoint"}
    read = source(others.get(ending) or copied.with_name(copied.name + ending))
    assert read.title == "model.ckpt" and len(read.files) == 4


def test_only_the_model_is_left(trained):
    model = lowered(trained, **PORTS)
    assert (names(model.graph.inputs), names(model.graph.outputs)) == (["x"], ["logits"])
    assert sorted(model.graph.initializers) == WEIGHTS
    assert set(operators(model)) == {"MatMul", "Add", "Relu", "Identity"}


def test_a_build_is_verified_against_tensorflow(trained, tmp_path):
    report = irconv.build(trained, target="onnx", output=tmp_path / "built", **PORTS)
    assert report.verification.status == "passed"


def test_weights_need_no_ports_and_no_graph(copied):
    copied.with_name("model.ckpt.meta").unlink()
    weights = source(copied).weights()
    assert list(weights) == WEIGHTS
    np.testing.assert_array_equal(weights["dense/weights"], normal(4, 3))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "likely of:\n  --output-tensor logits$"),
        ({"output_tensors": ["logits"]}, "--fix keep=1.0"),
        ({"output_tensors": ["logits"], "inputs": ["x"]}, "also depend on 'keep'"),
        ({"output_tensors": ["logitz"]}, "Nearest: 'logits'"),
        ({**PORTS, "inputs": ["x:Nx4x4"]}, "got 3 axes, expected 2"),
        ({**PORTS, "inputs": ["x:int32"]}, "float32"),
        ({**PORTS, "inputs": ["x", "keep:0"]}, "more than once"),
    ],
)
def test_errors_give_the_flags(trained, options, message):
    with pytest.raises(UsageError, match=message):
        source(trained, **options).lower()


def test_an_inner_tensor_as_input(trained):
    model = lowered(
        trained, inputs=["features:0:Bx4"], output_tensors=["logits:0"], fix={"keep:0": "1"}
    )
    assert names(model.graph.inputs) == ["features"] and str(model.graph.inputs[0].shape[0]) == "B"
    assert sorted(model.graph.initializers) == WEIGHTS[:2]


@pytest.mark.parametrize("part", ["meta", "index", "data-00000-of-00001"])
@pytest.mark.parametrize("is_gone", [True, False])
def test_missing_and_corrupt_parts(copied, part, is_gone):
    path = copied.with_name(f"{copied.name}.{part}")
    path.unlink() if is_gone else path.write_bytes(path.read_bytes()[:37])
    with pytest.raises(SourceError, match=f"{part} is missing" if is_gone else "again"):
        source(copied, **PORTS).lower()


def test_a_checkpoint_stripped_of_the_optimiser(copied, tmp_path):
    small = checkpoint(tmp_path, lambda: dense(dense(placeholder(), "hidden", 4)))
    shutil.copy(f"{copied}.meta", f"{small}.meta")
    lowered(small, **PORTS)


def test_an_object_checkpoint_has_weights_only(tmp_path):
    saved = tf.train.Checkpoint(a=tf.Variable(normal(2), name="scale")).save(tmp_path / "ckpt")
    assert list(source(saved).weights()) == ["scale"]
    with pytest.raises(SourceError, match="TensorFlow 2 checkpoint"):
        source(saved).lower()


def test_shared_variables_are_one_initializer(tmp_path):
    def build():
        tf.add(*(dense(placeholder(name), resource=True) for name in "ba"), name="sum")

    model = lowered(checkpoint(tmp_path, build))
    assert (names(model.graph.inputs), names(model.graph.outputs)) == (["b", "a"], ["sum"])
    assert sorted(model.graph.initializers) == WEIGHTS[:2]


@pytest.mark.parametrize(
    ("disturb", "value"),
    [
        (old_dropout, 1.0),
        (tf.nn.dropout, 0.0),
        (lambda x, keep: v1.nn.dropout(x, rate=1 - keep), 1.0),
        (lambda x, rate: tf.nn.dropout(x, rate, noise_shape=[1, 3]), 0.0),
        (lambda x, spread: tf.add_n([x, tf.random.normal(tf.shape(x), 0, spread)]), 0.0),
        (lambda x, spread: x + spread * tf.random.truncated_normal(tf.shape(x)), 0.0),
    ],
)
def test_noise_vanishes_once_it_is_fixed(tmp_path, disturb, value):
    path = checkpoint(
        tmp_path, lambda: tf.tanh(disturb(dense(placeholder()), placeholder("p", ())), "y")
    )
    with pytest.raises(UsageError, match=f"--fix p={value}"):
        source(path).lower()
    assert set(operators(lowered(path, fix={"p": value}))) == {"MatMul", "Add", "Tanh", "Identity"}


def test_dropout_at_a_constant_rate(tmp_path):
    path = checkpoint(
        tmp_path, lambda: old_dropout(dense(placeholder()), tf.constant(0.5, name="p"))
    )
    with pytest.raises(UnsupportedError, match=r"--fix p=1\.0"):
        source(path).lower()
    lowered(path, fix={"p": 1.0})


@pytest.fixture(params=["Switch", "If"])
def control_flow(request):
    if request.param == "Switch":
        v1.disable_control_flow_v2()
    yield request.param
    v1.enable_control_flow_v2()


@pytest.mark.parametrize("default", [None, False, True])
def test_a_training_branch_goes(tmp_path, control_flow, default):
    def build():
        if default is None:
            is_training = placeholder("is_training", (), tf.bool)
        else:
            is_training = v1.placeholder_with_default(default, (), "is_training")
        x, mean = dense(placeholder()), variable("mean", 3, resource=control_flow == "If")

        def train():
            with tf.control_dependencies([mean.assign(tf.reduce_mean(x, 0))]):
                return tf.cond(is_training, lambda: tf.nn.dropout(x, 0.5), lambda: x)

        scale = tf.cond(is_training, lambda: 2.0, lambda: 3.0)
        tf.multiply(tf.cond(is_training, train, lambda: x - mean), scale, "y")

    path = checkpoint(tmp_path, build)
    if default is not False:
        with pytest.raises(UsageError, match="--fix is_training=false"):
            source(path).lower()
    model = lowered(path, fix={} if default is False else {"is_training": "false"})
    assert set(operators(model)) == {"MatMul", "Add", "Sub", "Mul", "Identity"}


def test_branches_and_loops_on_data_stay(tmp_path, control_flow):
    def build():
        x, weights = dense(placeholder()), variable("square", 3, 3, resource=control_flow == "If")
        x = tf.cond(tf.reduce_sum(x) > 0, lambda: x @ weights, lambda: -x)
        steps = tf.scan(lambda state, row: tf.tanh(state @ weights + row), x[:, None], x[:1])
        tf.identity(steps, "y")

    model = lowered(checkpoint(tmp_path, build), output_tensors=["y"])
    assert {"If", "Loop"} <= set(operators(model))


def test_a_dataset_is_cut_off(tmp_path):
    def build():
        data = tf.data.TextLineDataset("gone.txt").map(lambda line: tf.ones([2, 4]))
        tf.tanh(dense(v1.data.make_one_shot_iterator(data).get_next()), "y")

    path = checkpoint(tmp_path, build)
    with pytest.raises(UsageError, match="--input IteratorGetNext"):
        source(path).lower()
    lowered(path, inputs=["IteratorGetNext:Nx4"])
