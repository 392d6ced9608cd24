"""What the npy target keeps of a source, and what it leaves out."""

import json

import keras
import ml_dtypes
import numpy as np
import onnx
import pytest
import tensorflow as tf
import tf_keras
from tensorflow_cases import lite_file
from tensorflow_sources import checkpoint, dense, frozen, normal, placeholder, source, v1, variable

import irconv


def exported(given, folder, **options):
    """The arrays in the files, by the source's names."""
    irconv.build(given, target="npy", output=folder / "out", **options)
    origins = json.loads((folder / "out" / "provenance.json").read_text())["weights"]
    return {origin["name"]: np.load(folder / "out" / path) for path, origin in origins.items()}


@pytest.mark.parametrize("optimiser", [None, v1.train.AdamOptimizer, v1.train.RMSPropOptimizer])
def test_weights_that_are_named_like_training_state(tmp_path, optimiser):
    wanted = [
        "Momentum/kernel",
        "optimizer/kernel",
        "encoder",
        "encoder/Momentum",
        "beta1_power_of",
    ]

    def build():
        y = placeholder()
        for name in wanted:
            y = y @ variable(name, 4, 4)
        if optimiser is not None:
            optimiser(0.1).minimize(tf.reduce_sum(y), v1.train.get_or_create_global_step())

    assert set(exported(checkpoint(tmp_path, build), tmp_path)) == set(wanted)


def test_what_is_left_out_on_a_guess_is_named(tmp_path):
    def build():
        v1.train.MomentumOptimizer(0.1, 0.9).minimize(tf.reduce_sum(dense(placeholder())))

    path = checkpoint(tmp_path, build)
    path.with_name("model.ckpt.meta").unlink()
    report = irconv.build(path, target="npy", output=tmp_path / "out")
    assert "dense/weights/Momentum" in report.verification.notes[0]


def test_quantised_weights_come_with_their_scales(tmp_path):
    kernel = normal(64, 48)
    settings = {"optimizations": [tf.lite.Optimize.DEFAULT]}
    found = exported(lite_file(tmp_path, lambda x: x @ kernel, normal(1, 64), **settings), tmp_path)
    (name,) = [name for name, array in found.items() if array.dtype == np.int8]
    restored = (found[name] - found[f"{name}/zero_point"]) * found[f"{name}/scale"]
    np.testing.assert_allclose(restored, kernel.T, atol=0.02)


def test_the_weights_of_every_signature_and_method(tmp_path):
    def times(weight):
        return lambda x: x @ weight

    root, spec = tf.Module(), [tf.TensorSpec([1, 4], name="x")]
    root.weights = {n: tf.Variable(normal(4, 9 + i), name=n) for i, n in enumerate("abc")}
    root.methods = {
        name: tf.function(times(weight), spec, autograph=False)
        for name, weight in root.weights.items()
    }
    signatures = {"serving_default": root.methods["a"], "second": root.methods["b"]}
    tf.saved_model.save(root, saved := tmp_path / "saved", signatures)
    found = exported(saved, tmp_path)
    assert set(found) == {"a", "b", "c"}
    np.testing.assert_array_equal(found["c"], normal(4, 11))
    assert set(source(saved, signature="second").weights()) == {"b"}
    lite = tmp_path / "model.tflite"
    lite.write_bytes(tf.lite.TFLiteConverter.from_saved_model(str(saved)).convert())
    assert sorted(x.size for x in source(lite).weights().values()) == [36, 40]


@pytest.mark.parametrize("library", [keras, tf_keras], ids=["keras3", "keras2"])
def test_a_saved_model_less_its_optimiser(tmp_path, library):
    model = library.Sequential([library.Input((4,)), library.layers.Dense(3)])
    model.compile("adam", "mse", run_eagerly=True)
    model.train_on_batch(normal(2, 4), normal(2, 3))
    tf.saved_model.save(model, str(tmp_path / "saved"))
    assert sorted(x.shape for x in source(tmp_path / "saved").weights().values()) == [(3,), (4, 3)]


def test_tables_and_single_numbers_of_a_frozen_graph(tmp_path):
    def build():
        table = tf.constant(np.arange(5, dtype=np.int64), name="table")
        ids = tf.gather(table, placeholder("ids", [None], tf.int32))
        tf.reshape(tf.cast(ids, tf.float32) * tf.constant(0.5, name="gain") + 1, [-1, 1])

    assert set(source(frozen(tmp_path, build)).weights()) == {"table", "gain"}


def test_an_onnx_model_with_weights_in_nodes_and_branches(tmp_path):
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 21]>
        g (float[2] x, bool c) => (float[2] y) {
            q = Constant <value = int8[2] {3, -4}> ()
            scale = Constant <value_float = 0.5> ()
            shape = Constant <value_ints = [2]> ()
            w = DequantizeLinear(q, scale)
            r = Reshape(w, shape)
            y = If (c) <
                then_branch = a () => (float[2] s) <float[2] k = {1, 2}> { s = Add(r, k) },
                else_branch = b () => (float[2] t) <float[2] k = {5, 6}> { t = Add(x, k) }>
        }""")
    found = {name: array.tolist() for name, array in exported(model, tmp_path).items()}
    assert found == {"q": [3, -4], "scale": 0.5, "k": [1, 2], "k_2": [5, 6]}


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, ml_dtypes.float8_e5m2, ml_dtypes.int4])
def test_a_dtype_that_numpy_lacks_is_widened(tmp_path, dtype):
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 21]>
        g (float[2] x) => (float[2] y) { wide = Cast <to = 1> (w)  y = Add(x, wide) }""")
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.array([3, -4], dtype), "w"))
    assert exported(model, tmp_path)["w"].tolist() == [3, -4]
