"""Stock layers of both versions of Keras, many to a model."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from keras_sources import agrees, noise, operators, randomise

from irconv.frontends.keras.tracing import tf_trace

TOKENS = np.array(
    [[3, 1, 4, 1, 5, 2], [2, 7, 1, 0, 0, 0], [0, 0, 6, 2, 8, 3], [0, 5, 0, 0, 9, 0], [0] * 6],
    np.int32,
)


@pytest.fixture(params=[keras, tf_keras], ids=["keras3", "keras2"])
def k(request):
    return request.param


@pytest.fixture(autouse=True)
def nothing_is_traced(caplog):
    """A traced layer would agree with Keras too, and hide that its function went unused."""
    caplog.set_level("INFO", tf_trace.__name__)
    yield
    assert not [r.getMessage() for r in caplog.get_records("call") if r.name == tf_trace.__name__]


def side_by_side(k, x, *layers):
    return randomise(k.Model(x, [layer(x) for layer in layers]))


def test_images_of_free_size(k):
    L = k.layers
    model = side_by_side(
        k,
        k.Input((None, None, 4)),
        L.Conv2D(3, (2, 3), padding="same", activation="relu"),
        L.Conv2D(3, 3, strides=(2, 3), padding="same", use_bias=False),
        L.Conv2D(3, 1, strides=3, padding="same"),
        L.Conv2D(3, 2, dilation_rate=(3, 2), padding="same"),
        L.Conv2D(6, 3, groups=2),
        L.DepthwiseConv2D(3, strides=2, depth_multiplier=2, padding="same"),
        L.SeparableConv2D(5, 3, depth_multiplier=2, dilation_rate=2),
        *(
            L.Conv2DTranspose(2, size, stride, padding)
            for size, stride in ((3, 2), (4, 2), (2, 3), (2, 1))
            for padding in ("same", "valid")
        ),
        L.Conv2DTranspose(2, 3, 2, "same", output_padding=0),
        L.Conv2DTranspose(2, 3, 3, "valid", output_padding=(2, 1)),
        L.MaxPooling2D(3, 2, "same"),
        L.MaxPooling2D(),
        L.AveragePooling2D((2, 3), 2, "same"),
        L.AveragePooling2D(3, 1, "same"),
        L.GlobalAveragePooling2D(keepdims=True),
        L.GlobalMaxPooling2D(),
        L.ZeroPadding2D(((0, 1), (2, 3))),
        L.Cropping2D(((1, 0), (2, 1))),
        *(L.UpSampling2D((2, 4), interpolation=how) for how in ("nearest", "bilinear", "bicubic")),
        *(L.Resizing(5, 13, interpolation=how) for how in ("nearest", "bilinear")),
        L.Rescaling([1.0, 2.0, 3.0, 4.0], -1),
        L.Normalization(mean=[1, 2, 3, 4], variance=[4, 3, 2, 0.5]),
        L.BatchNormalization(scale=False),
        L.GroupNormalization(2),
        L.GroupNormalization(4, center=False),
        L.LayerNormalization(),
        L.UnitNormalization(),
        L.PReLU(shared_axes=[1, 2]),
        L.SpatialDropout2D(0.3),
        L.RandomFlip(),
        L.Reshape((-1, 2)),
        L.Flatten(),
    )
    lowered = agrees(model, [noise(2, 9, 11, 4)], [noise(1, 12, 8, 4)])
    assert lowered.graph.inputs[0].shape[0] == "N"


def test_other_ranks_and_channels_first(k):
    L, first = k.layers, {"data_format": "channels_first"}
    line = side_by_side(
        k,
        k.Input((9, 4)),
        L.Conv1D(3, 3, padding="causal", dilation_rate=2),
        L.Conv1DTranspose(3, 3, 2, "same"),
        L.DepthwiseConv1D(2, padding="same"),
        L.SeparableConv1D(3, 3, strides=2, padding="same"),
        L.MaxPooling1D(2, padding="same"),
        L.AveragePooling1D(3),
        L.GlobalMaxPooling1D(**first),
        L.GlobalAveragePooling1D(keepdims=True),
        L.UpSampling1D(3),
        L.ZeroPadding1D((1, 2)),
        L.Cropping1D((2, 0)),
        L.Permute((2, 1)),
        L.BatchNormalization(axis=1),
        L.LayerNormalization(axis=1, scale=False),
        L.LayerNormalization(axis=[1, 2]),
        L.EinsumDense("abc,cde->abde", (9, 2, 3), bias_axes="e"),
        L.EinsumDense("abc,bd->adc", (5, 4), bias_axes="d", activation="tanh"),
        k.Sequential([L.Flatten(), L.BatchNormalization(), L.RepeatVector(2)]),
    )
    agrees(line, [noise(2, 9, 4)])
    volume = side_by_side(
        k,
        k.Input((4, 5, 6, 2)),
        L.Conv3D(3, 2, strides=(1, 2, 2), padding="same"),
        L.Conv3DTranspose(3, 3, 2),
        L.MaxPooling3D(padding="same"),
        L.GlobalAveragePooling3D(**first),
        L.UpSampling3D((1, 2, 3)),
        L.ZeroPadding3D(1, **first),
        L.Cropping3D(((1, 1), (0, 2), (1, 0)), **first),
        L.Flatten(**first),
        L.TimeDistributed(L.Conv2D(3, 2)),
        L.TimeDistributed(L.Dense(3)),
    )
    agrees(volume, [noise(2, 4, 5, 6, 2)])


def test_channels_first_needs_no_transposes_of_data():
    L, first = keras.layers, {"data_format": "channels_first"}
    layers = [L.Conv2D(4, 3, **first), L.MaxPooling2D(**first), L.UpSampling2D(**first)]
    model = randomise(keras.Sequential([keras.Input((3, 8, 10)), *layers]))
    assert operators(agrees(model, [noise(2, 3, 8, 10)])).count("Transpose") == 1  # the kernel's


def test_activations(k):
    L = k.layers
    names = "elu exponential gelu hard_sigmoid linear mish relu selu sigmoid softmax softplus"
    names += " softsign swish tanh" + " relu6 hard_silu leaky_relu log_softmax" * (k is keras)
    model = side_by_side(
        k,
        k.Input((3, 8)),
        *map(L.Activation, names.split()),
        L.ReLU(6),
        L.ReLU(negative_slope=0.1),
        L.ReLU(2, 0.3, 0.5),
        L.ReLU(2, 0.3),
        L.LeakyReLU(0.4),
        L.ELU(0.7),
        L.Softmax(1),
        L.Softmax([1, 2]),
        L.Dense(3, activation=L.LeakyReLU(0.1)),
    )
    agrees(model, [4 * noise(2, 3, 8)])


def test_merges(k):
    L = k.layers
    x, y, z = k.Input((3, 4)), k.Input((3, 4)), k.Input((4,))
    kinds = L.Add, L.Average, L.Maximum, L.Minimum, L.Multiply
    outputs = [kind()([x, y, z]) for kind in kinds] + [
        L.Subtract()([x, y]),
        L.Concatenate(1)([x, y]),
        L.Dot(2, normalize=True)([x, y]),
        L.Dot(1)([x, y]),
        L.Dot((2, 1))([x, z]),
        L.Dot(-1)([z, z]),
    ]
    agrees(k.Model([x, y, z], outputs), [noise(2, 3, 4), noise(2, 3, 4)[::-1] ** 2, noise(2, 4)])


def recurrent_layers(L):
    every = {"return_sequences": True, "return_state": True}
    return [
        L.LSTM(3, **every),
        L.LSTM(3, go_backwards=True, use_bias=False, **every),
        L.LSTM(3, activation="softsign", recurrent_activation="hard_sigmoid"),
        L.GRU(3, zero_output_for_mask=True, **every),
        L.GRU(3, zero_output_for_mask=True, activation=None),
        L.GRU(3, reset_after=False, recurrent_activation="hard_sigmoid", go_backwards=True),
        L.SimpleRNN(3, activation="relu", **every),
        L.RNN(L.GRUCell(3), **every),
        L.Bidirectional(L.LSTM(3, **every)),
        L.Bidirectional(L.GRU(3), merge_mode="ave"),
        L.Bidirectional(L.SimpleRNN(3, return_sequences=True), merge_mode=None),
        L.Bidirectional(
            L.LSTM(3, return_sequences=True),
            backward_layer=L.GRU(3, return_sequences=True, go_backwards=True),
            merge_mode="mul",
        ),
    ]


@pytest.mark.parametrize("mask_zero", [False, True])
def test_recurrent_layers(mask_zero):
    k = keras
    tokens = k.Input((None,), dtype="int32")
    x = k.layers.Embedding(10, 4, mask_zero=mask_zero)(tokens)
    outputs = tf.nest.flatten([layer(x) for layer in recurrent_layers(k.layers)])
    lowered = agrees(randomise(k.Model(tokens, outputs)), [TOKENS])
    assert operators(lowered).count("LSTM") == 5


def test_recurrent_layers_of_keras_2():
    """Few, since Keras 2 takes seconds to build each."""
    L, tokens = tf_keras.layers, tf_keras.Input((None,), dtype="int32")
    x = L.Embedding(10, 4, mask_zero=True)(tokens)
    old = {"reset_after": False, "recurrent_activation": "hard_sigmoid"}
    x, *states = L.Bidirectional(L.SimpleRNN(3, return_sequences=True, return_state=True))(x)
    y = L.LSTM(3, recurrent_activation="hard_sigmoid")(x, initial_state=states)
    model = tf_keras.Model(tokens, [y, L.GRU(3, go_backwards=True, **old)(x)])
    agrees(randomise(model), [TOKENS])


def test_initial_states():
    k, L = keras, keras.layers
    x, mask, h, c = k.Input((6, 4)), k.Input((6,), dtype="bool"), k.Input((3,)), k.Input((3,))
    masked = L.Masking()(x)
    outputs = [
        L.LSTM(3, return_state=True)(masked, initial_state=[h, c]),
        L.GRU(3, return_sequences=True, return_state=True)(x, initial_state=h, mask=mask),
        L.Bidirectional(L.GRU(3, return_state=True))(x, initial_state=[h, c], mask=mask),
    ]
    model = randomise(k.Model([x, mask, h, c], tf.nest.flatten(outputs)))
    agrees(model, [noise(5, 6, 4) * (TOKENS > 0)[..., None], TOKENS > 1, noise(5, 3), -noise(5, 3)])


def test_masks_travel_as_in_keras(k):
    L = k.layers
    first, second = k.Input((6,), dtype="int32"), k.Input((6,), dtype="int32")
    embed = L.Embedding(10, 4, mask_zero=True)
    x, y, plain = embed(first), embed(second), L.Embedding(10, 4)(first)
    attended = L.MultiHeadAttention(2, 3)(own := embed(first), own)
    carriers = [
        *(
            kind()([x, other])
            for kind in (L.Add, L.Multiply, L.Maximum, L.Concatenate)
            for other in (y, plain)
        ),
        L.Concatenate(1)([x, plain]) if k is keras else L.Concatenate(1)([x, y]),
        L.Conv1D(2, 1)(x),
        L.Dropout(0.5)(L.LayerNormalization()(L.Dense(2)(x))),
        L.BatchNormalization()(L.Activation("relu")(x)),
        L.TimeDistributed(L.Dense(2))(x),
        L.SimpleRNN(2, return_sequences=True)(x),
        L.Bidirectional(L.SimpleRNN(2, return_sequences=True))(x),
        k.Sequential([k.Input((6, 4)), L.Dense(2)])(x),
        L.Attention(use_scale=True)([x, y]),
        L.AdditiveAttention()([x, y, plain], use_causal_mask=True),
        attended,
        L.Add()([own, attended]),
        x + 1,
    ]
    outputs = carriers + [L.GlobalAveragePooling1D()(carrier) for carrier in carriers]
    model = randomise(k.Model([first, second], outputs))
    agrees(model, [TOKENS[:4], TOKENS[[1, 2, 3, 1]]])


def test_attention(k):
    L = k.layers
    x, y, mask = k.Input((None, 4)), k.Input((None, 5)), k.Input((None, None), dtype="bool")
    image = k.Input((3, 2, 4))
    outputs = [
        L.MultiHeadAttention(2, 3)(x, x, use_causal_mask=True),
        L.MultiHeadAttention(2, 3, 4, output_shape=(2, 3))(x, y, y, attention_mask=mask),
        L.MultiHeadAttention(1, 3, dropout=0.1, use_bias=False)(x, y, attention_mask=mask),
        *L.MultiHeadAttention(2, 2)(x, y, return_attention_scores=True),
        L.MultiHeadAttention(2, 2)(image, image),
        L.Attention(score_mode="concat", use_scale=True)([x, x]),
    ]
    model = randomise(k.Model([x, y, mask, image], outputs))
    agrees(model, [noise(2, 6, 4), noise(2, 3, 5), noise(2, 6, 3) > 0.3, noise(2, 3, 2, 4)])


def test_operations_of_keras_3():
    ops, x = keras.ops, keras.Input((None, 4, 6))
    outputs = [
        *(2 - x / 3, x**2, -abs(x), x @ noise(6, 2), x[:, ::-1, 1:-1], x[..., 0], x[:, None, -1]),
        ops.where(ops.logical_and(x > 0, x != 1), x, 0.5),
        ops.cast(ops.any(x > 1, axis=-1), "int32") / 2,
        *(f(x, axis=(1, 2), keepdims=True) for f in (ops.mean, ops.sum, ops.max, ops.min)),
        *(f(x) for f in (ops.tanh, ops.gelu, ops.softmax, ops.square, ops.silu, ops.exp)),
        ops.argmax(x, -1),
        ops.clip(x, -1, 0.5),
        ops.concatenate([x, ops.ones_like(x)], -1),
        ops.stack(ops.split(x, 3, axis=3), -2),
        ops.squeeze(ops.expand_dims(ops.transpose(x, (0, 3, 1, 2)), 1), 1),
        ops.reshape(ops.flip(x, 2), (-1, 24)),
        ops.tile(x, (1, 1, 2, 1)),
    ]
    agrees(keras.Model(x, outputs), [noise(2, 3, 4, 6)])


def test_operations_of_keras_2(tmp_path):
    x = tf_keras.Input((None, 4, 6))
    outputs = [
        *(2 - x / 3, x**2, -abs(x), x @ noise(6, 2), x[:, ::-1, 1:-1], x[..., 0], x[:, None, -1]),
        tf.where(tf.logical_and(x > 0, tf.not_equal(x, 1)), x, 0.5),
        tf.cast(tf.reduce_any(x > 1, axis=-1), "float32"),
        *(f(x, axis=(1, 2), keepdims=True) for f in (tf.reduce_mean, tf.reduce_max)),
        *(f(x) for f in (tf.tanh, tf.nn.gelu, tf.nn.softmax, tf.square, tf.nn.relu6)),
        tf.argmax(x, -1),
        tf.clip_by_value(x, -1, 0.5),
        tf.concat([x, tf.ones_like(x)], -1),
        tf.stack(tf.split(x, 3, axis=3), -2),
        tf.squeeze(tf.expand_dims(tf.transpose(x, (0, 3, 1, 2)), 1), 1),
        tf.reshape(x, (tf.shape(x)[0], -1, 24)),
    ]
    tf_keras.Model(x, outputs).save(tmp_path / "model.h5")
    agrees(tmp_path / "model.h5", [noise(2, 3, 4, 6)])


def test_mixed_precision(k):
    L, half = k.layers, {"dtype": "mixed_float16"}
    layers = [L.Dense(4, **half), L.BatchNormalization(**half), L.Dense(2, dtype="float32")]
    agrees(randomise(k.Sequential([k.Input((3,)), *layers])), [noise(2, 3)], tolerance=1e-2)
