"""A Keras model may be right when it is called, and not in `predict`."""

from irconv.backends.runners import model_file

NEGATION = "(float[N,6] x) => (y) { y = Neg(x) }"
TWO_FACED = """
import keras
import tensorflow as tf

@keras.saving.register_keras_serializable("two_faced")
class Negation(keras.Layer):
    def compute_output_shape(self, shape):
        return shape

    def call(self, x):
        return -x if tf.executing_eagerly() else {traced}

def build():
    x = keras.Input((6,))
    return keras.Model(x, Negation()(x))
"""


def computing_in_a_graph(expression):
    def damage(folder, emitted):
        (folder / "model.py").write_text(TWO_FACED.format(traced=expression))
        model_file.run(folder).build().save(folder / "model.keras")

    return damage


def subjects(result):
    return [(pair.subject, pair.agrees) for pair in result.compared]


def test_a_keras_model_is_checked_in_predict_too(verify):
    result = verify(NEGATION, target="keras")
    assert (result.status, result.notes) == ("passed", [])
    assert subjects(result) == [("built files", True), ("built files in predict", True)]


def test_a_difference_in_predict_alone_fails(verify):
    result = verify(NEGATION, target="keras", damage=computing_in_a_graph("-1.03 * x"))
    assert (result.status, result.at_fault) == ("failed", "build")
    assert subjects(result) == [("built files", True), ("built files in predict", False)]
    assert "in predict differs from the source in the output 'y'" in result.message
    assert "run_eagerly" in result.message


def test_an_error_in_predict_is_noted(verify):
    result = verify(NEGATION, target="keras", damage=computing_in_a_graph("1 / 0"))
    assert result.status == "passed"
    assert subjects(result) == [("built files", True)]
    assert "predict fails" in result.notes[0]


def test_a_random_output_is_checked_in_predict_too(verify):
    text = "(float[N,200] x) => (y, z) { y = Neg(x)  r = RandomNormalLike(x)  z = Add(x, r) }"
    result = verify(text, target="keras")
    assert result.status == "passed"
    assert subjects(result) == [("built files", True), ("built files in predict", True)]
    assert not result.notes
