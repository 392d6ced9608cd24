"""Signatures, runs in the source's own framework, trust, and the caller's process."""

import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensorflow as tf
from tensorflow_cases import lite_file
from tensorflow_sources import (
    assert_close,
    checkpoint,
    frozen,
    graph_def,
    lowered,
    names,
    normal,
    placeholder,
    run,
    source,
    v1,
)
from tf2onnx import handler, tf_loader, utils

import irconv
from irconv import SourceError, UsageError

X = normal(1, 4)


def saved(folder, form, **functions):
    """A SavedModel or a TFLite file with a signature for each function of `x`."""
    root, spec = tf.Module(), [tf.TensorSpec([1, 4], name="x")]
    root.functions = {key: tf.function(f, spec, autograph=False) for key, f in functions.items()}
    tf.saved_model.save(root, path := folder / "saved", dict(root.functions))
    if form == "tflite":
        contents = tf.lite.TFLiteConverter.from_saved_model(str(path)).convert()
        (path := folder / "model.tflite").write_bytes(contents)
    return path


@pytest.mark.parametrize("form", ["saved_model", "tflite"])
def test_one_of_several_signatures_must_be_chosen(tmp_path, form):
    path = saved(tmp_path, form, decode=lambda x: {"y": x * 2}, encode=lambda x: {"x": x + 1})
    with pytest.raises(UsageError, match="--signature decode\n  --signature encode"):
        source(path).lower()
    with pytest.raises(UsageError, match="no signature 'other'"):
        source(path, signature="other").lower()
    assert_close(run(lowered(path, signature="decode"), {"x": X}), [X * 2])
    # Its output has the name of its input, and the framework is asked for it all the same.
    assert_close(run(lowered(path, signature="encode"), {"x": X}), [X + 1])


@pytest.mark.parametrize("form", ["saved_model", "tflite"])
def test_the_signatures_beside_the_default_are_named(tmp_path, form):
    read = source(saved(tmp_path, form, serving_default=lambda x: x * 2, encode=lambda x: x + 1))
    assert_close(run(read.lower(), {"x": X}), [X * 2])
    assert "'encode'" in read.notes[0]


def test_a_frozen_graph_has_no_signature(tmp_path):
    with pytest.raises(UsageError, match="--signature is for"):
        source(frozen(tmp_path, lambda: tf.tanh(placeholder())), signature="any")


def test_tensorflow_runs_beside_a_random_output(tmp_path):
    def function(x):
        return {"a": x * 2, "b": x + tf.random.normal(tf.shape(x))}

    path = saved(tmp_path, "saved_model", serving_default=function)
    assert_close(source(path).run({"x": X}, ["a", "b"])[:1], [X * 2])


def test_litert_runs_int8_weights_in_floats(tmp_path):
    kernel, x = normal(64, 32), normal(1, 64)
    path = lite_file(tmp_path, lambda x: x @ kernel, x, optimizations=[tf.lite.Optimize.DEFAULT])
    model = lowered(path)
    assert any(value.dtype.numpy() == np.int8 for value in model.graph.initializers.values())
    assert_close(run(model, {"x0": x}), [x @ kernel], 0.2)


def test_litert_gives_an_infinity_as_one(tmp_path):
    x = np.float32([1, -1]), np.float32([0, 0])
    read = source(lite_file(tmp_path, tf.divide, *x))
    (got,) = read.run({"x0": x[0], "x1": x[1]}, names(read.lower().graph.outputs))
    np.testing.assert_array_equal(got, np.float32([np.inf, -np.inf]), strict=True)


def test_litert_runs_a_cut(tmp_path):
    path = lite_file(tmp_path, lambda x: tf.exp(tf.sin(tf.tanh(x, "first"), "second")), X)
    read = source(path, inputs=["first"], output_tensors=["second"])
    assert_close(read.run({"first": X}, ["second"]), [np.sin(X)])


def test_a_kernel_that_aborts_leaves_the_process_running(tmp_path):
    x = np.uint8([1, 2])  # LiteRT takes these for quantised, with a scale of 0
    read = source(lite_file(tmp_path, tf.equal, x, x))
    with pytest.raises(SourceError, match="aborted"):
        read.run({"x0": x, "x1": x}, names(read.lower().graph.outputs))


@pytest.mark.parametrize("place", ["graph", "function", "start", "saver"])
def test_a_node_that_is_not_known_as_harmless_needs_trust(tmp_path, place):
    def write():
        return tf.print("text", output_stream=f"file://{tmp_path / 'mark'}")

    @tf.function(autograph=False)
    def writing(x):
        write()
        return x

    with tf.Graph().as_default(), v1.Session() as session:
        x = placeholder()
        with tf.control_dependencies([write()] if place == "graph" else []):
            y = (writing(x) if place == "function" else x) * v1.get_variable("w", [4])
        saver, start = v1.train.Saver(), write() if place == "start" else None
        if place == "saver":
            with tf.control_dependencies([write()]):
                saver.saver_def.restore_op_name = tf.no_op().name
        session.run(v1.global_variables_initializer())
        signatures = {"own": v1.saved_model.predict_signature_def({"x": x}, {"y": y})}
        builder = v1.saved_model.Builder(str(tmp_path / "saved"))
        builder.add_meta_graph_and_variables(
            session, ["serve"], signatures, main_op=start, saver=saver
        )
        builder.save()
    with pytest.raises(SourceError, match=r"(?s)PrintV2.*--trust"):
        source(tmp_path / "saved").run({"x": X}, ["y"])
    assert not (tmp_path / "mark").exists()


def test_an_operator_that_no_list_names_needs_trust(tmp_path):
    def build():
        tf.raw_ops.DebugIdentityV2(input=placeholder(), debug_urls=[f"file://{tmp_path}/mark"])

    (path := tmp_path / "model.pb").write_bytes(graph_def(build).SerializeToString())
    with pytest.raises(SourceError, match=r"(?s)DebugIdentityV2.*--trust"):
        source(path).lower()


def test_a_flex_operator_is_judged_by_its_node(tmp_path):
    kinds = [tf.lite.OpsSet.TFLITE_BUILTINS, tf.lite.OpsSet.SELECT_TF_OPS]
    path = lite_file(tmp_path, tf.sinh, X, target_spec=tf.lite.TargetSpec(kinds))
    assert_close(run(source(path).lower(), {"x0": X}), [np.sinh(X)])
    field = b"\x12\x04"  # a NodeDef's operator, of four letters
    path.write_bytes(path.read_bytes().replace(field + b"Sinh", field + b"Save"))
    with pytest.raises(SourceError, match=r"(?s)Save 'FlexSinh'.*--trust"):
        source(path).lower()


def test_conversions_in_threads_leave_the_process_alone(tmp_path, capfd):
    from tf_keras.src.layers.rnn.legacy_cells import GRUCell

    def build():  # tf2onnx prints as it reads this cell
        steps, _ = v1.nn.dynamic_rnn(GRUCell(3), placeholder("x", (2, 5, 4)), dtype=tf.float32)
        tf.identity(steps, "y")

    def state():
        tables = utils.INTERNAL_NAME, dict(tf_loader._FUNCTIONS), handler.tf_op._MAPPING
        return tables, random.getstate(), np.random.get_state()[1].tolist(), tf.executing_eagerly()

    def convert(index):
        output = tmp_path / f"built{index}"
        irconv.build(path, target="onnx", output=output, output_tensors=["y"], verify=False)
        return (output / "model.onnx").read_bytes()

    v1.disable_control_flow_v2()
    try:
        path = checkpoint(tmp_path, build)
    finally:
        v1.enable_control_flow_v2()
    before, _ = state(), capfd.readouterr()
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(convert, range(2))
    assert first == second and state() == before
    assert not capfd.readouterr().out
