"""Every stock layer and activation of both versions of Keras, on hard values and sizes."""

import inspect
import itertools

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from keras_cases import (
    BYTES,
    FINITE,
    FLAGS,
    HARD,
    INT32,
    INT64,
    OTHER,
    PLAIN,
    TOKENS,
    Given,
    assert_import,
    exact,
    images,
    keras_results,
    model_of,
)
from keras_sources import noise

from irconv import UnsupportedError

SIZES = [(1, 1), (2, 5), (8, 8), (14, 41), (52, 98), (97, 30), (301, 400)]
WINDOWS = images(*itertools.product((1, 2, 5, 6, 7, 13), (3, 4, 8)), channels=4)
METHODS = ["nearest", "bilinear", "bicubic", "area", "gaussian", "mitchellcubic"]
METHODS += ["lanczos3", "lanczos5"]
PHOTO = Given(abs(noise(2, 8, 8, 3)) * 80)
PIXELS = Given(PHOTO.arrays[0].astype("u1"))
FIRST = {"data_format": "channels_first"}


@pytest.fixture(params=[keras, tf_keras], ids=["keras3", "keras2"])
def k(request):
    return request.param


def check(k, function, *inputs, tolerance=1e-4, may_refuse=False):
    """Like `exact`, on those of the inputs that Keras takes."""
    try:
        model = model_of(k, function, *inputs)
    except (TypeError, ValueError, AttributeError, NotImplementedError) as error:
        pytest.skip(f"Keras does not take it: {error}")
    if not (runs := keras_results(model, inputs)):
        pytest.skip("Keras does not run it")
    try:
        assert_import(model, runs, tolerance)
    except UnsupportedError as error:
        if not may_refuse:
            raise
        pytest.xfail(f"refused: {error}")


OPTIONS = ["", "antialias", "crop_to_aspect_ratio", "pad_to_aspect_ratio"]


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("option", OPTIONS)
def test_resizing(k, method, option):
    def layer(x):
        more = {"fill_value": 0.5} if option.startswith("pad") else {}
        return k.layers.Resizing(14, 41, method, **({option: True} if option else {}), **more)(x)

    for sizes in (SIZES, SIZES[1:2], SIZES[3:4], SIZES[4:5], [(7, 1)]):
        # A float32 position in a row of 900 pixels is off by 6e-5, and noise is steep.
        check(k, layer, images(*sizes), tolerance=1e-3)


@pytest.mark.parametrize("method", METHODS)
def test_antialiasing_in_keras_2(method):
    exact(tf_keras, lambda x: tf.image.resize(x, (14, 41), method, antialias=True), images(*SIZES))


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("factors", [(2, 4), (3, 7), (1, 41)])
def test_upsampling(k, method, factors):
    layer = lambda x: k.layers.UpSampling2D(factors, interpolation=method)(x)  # noqa: E731
    check(k, layer, images(*SIZES[:4]))


def test_center_crop(k):
    sizes = [*SIZES, (24, 17), (23, 17), (24, 16), (25, 18), (100, 3)]
    for own in (sizes, *([size] for size in sizes[1:])):
        check(k, k.layers.CenterCrop(24, 17), images(*own))


@pytest.mark.parametrize("padding", ["same", "valid"])
@pytest.mark.parametrize("stride", [1, 2, 3, 5])
@pytest.mark.parametrize("size", [1, 2, 3, 4])
def test_windows(k, size, stride, padding):
    L = k.layers

    def layers(x):
        kinds = L.Conv2D, L.SeparableConv2D, L.Conv2DTranspose
        found = [kind(2, size, stride, padding) for kind in kinds]
        found += [kind(size, stride, padding) for kind in (L.MaxPooling2D, L.AveragePooling2D)]
        return [layer(x) for layer in (*found, L.DepthwiseConv2D(size, stride, padding))]

    fitting = [x for x in WINDOWS.arrays if padding == "same" or min(x.shape[1:3]) >= size]
    check(k, layers, Given(*fitting))
    check(k, layers, Given(fitting[-1]))


@pytest.mark.parametrize("padding", ["same", "valid"])
@pytest.mark.parametrize("extra", [0, 1, 2])
@pytest.mark.parametrize("size", [1, 2, 3, 4])
def test_output_padding(k, size, extra, padding):
    layer = lambda x: k.layers.Conv2DTranspose(2, size, 3, padding, output_padding=extra)(x)  # noqa: E731
    check(k, layer, images((2, 3), (5, 4)))


def activations():
    for module in (keras.activations, tf_keras.activations, keras.ops.nn, tf.nn):
        for name in sorted(set(dir(keras.activations)) & set(dir(module))):
            is_function = inspect.isfunction(function := getattr(module, name))
            if is_function and name not in ("get", "serialize", "deserialize", "threshold"):
                k = tf_keras if module in (tf_keras.activations, tf.nn) else keras
                yield pytest.param(k, function, id=f"{module.__name__}.{name}")


@pytest.mark.parametrize(("version", "function"), list(activations()))
def test_activations(version, function):
    check(version, version.layers.Activation(function), FINITE, tolerance=2e-5, may_refuse=True)


def masked(k, function):
    return lambda tokens: function(k.layers.Embedding(10, 4, mask_zero=True)(tokens))


SEQUENCES = {
    "mha": lambda L, x: L.MultiHeadAttention(2, 3)(x, x),
    "mha-causal": lambda L, x: L.MultiHeadAttention(2, 3, dropout=0.1)(x, x, use_causal_mask=True),
    "mha-scores": lambda L, x: L.MultiHeadAttention(2, 3)(x, x, return_attention_scores=True),
    "mha-gate": lambda L, x: L.MultiHeadAttention(2, 3, use_gate=True)(x, x),
    "mha-window": lambda L, x: L.MultiHeadAttention(2, 3, sliding_window=2)(x, x),
    "gqa": lambda L, x: L.GroupQueryAttention(3, 4, 2)(x, x, use_causal_mask=True),
    "attention": lambda L, x: L.Attention()([x, x], return_attention_scores=True),
    "additive": lambda L, x: L.AdditiveAttention()([x, x], use_causal_mask=True),
    "softmax": lambda L, x: L.Softmax(1)(x[..., 0], mask=x[..., 1] > 0),
    "average": lambda L, x: L.GlobalAveragePooling1D()(x),
    "maximum": lambda L, x: L.GlobalMaxPooling1D()(x),
    "lstm": lambda L, x: L.LSTM(3, return_sequences=True, return_state=True)(x),
    "lstm-backwards": lambda L, x: L.LSTM(3, go_backwards=True, zero_output_for_mask=True)(x),
    "lstm-softplus": lambda L, x: L.LSTM(3, activation="softplus")(L.Dense(4)(x)),
    "lstm-elu": lambda L, x: L.LSTM(3, activation="elu")(x),
    "gru": lambda L, x: L.Bidirectional(L.GRU(3, return_sequences=True, return_state=True))(x),
    "rnn-linear": lambda L, x: L.SimpleRNN(3, activation=None, return_sequences=True)(x),
    "stacked": lambda L, x: L.RNN([L.GRUCell(3), L.LSTMCell(2)])(x),
    "group-norm": lambda L, x: L.GroupNormalization(2)(x),
    "distributed": lambda L, x: L.GRU(2)(L.TimeDistributed(L.LayerNormalization())(x)),
    "idle-permute": lambda L, x: L.GlobalAveragePooling1D()(L.Permute((1, 2))(x)),
    "idle-padding": lambda L, x: L.GlobalAveragePooling1D()(L.ZeroPadding1D(0)(x)),
    "idle-slice": lambda L, x: L.GlobalAveragePooling1D()(x[:, :]),
    "idle-cropping": lambda L, x: L.GlobalAveragePooling1D()(L.Cropping1D(0)(x)),
    "idle-lambda": lambda L, x: L.GlobalAveragePooling1D()(L.Lambda(lambda y: y)(x)),
    "lambda": lambda L, x: L.GlobalAveragePooling1D()(
        L.Lambda(lambda y: L.Activation("relu")(y))(x)
    ),
    "unit": lambda L, x: L.GlobalAveragePooling1D()(L.UnitNormalization()(x)),
    "noise": lambda L, x: L.GlobalAveragePooling1D()(L.GaussianNoise(1.0)(x)),
    "rescaling": lambda L, x: L.GlobalAveragePooling1D()(L.Rescaling(2.0)(x)),
}


@pytest.mark.parametrize("name", SEQUENCES)
def test_masks(k, name):
    check(k, masked(k, lambda x: SEQUENCES[name](k.layers, x)), TOKENS, may_refuse=True)


ANY_DTYPE = {
    "dense": lambda L: L.Dense(2),
    "einsum": lambda L: L.EinsumDense("abc,cd->abd", (4, 2)),
    "conv": lambda L: L.Conv1D(2, 2),
    "batch-norm": lambda L: L.BatchNormalization(),
    "layer-norm": lambda L: L.LayerNormalization(),
    "group-norm": lambda L: L.GroupNormalization(2),
    "rms-norm": lambda L: L.RMSNormalization(),
    "unit-norm": lambda L: L.UnitNormalization(),
    "normalization": lambda L: L.Normalization(mean=3.0, variance=0.0, axis=None),
    "rescaling": lambda L: L.Rescaling(1 / 255, -1),
    "masking": lambda L: L.Masking(0.5),
    "relu": lambda L: L.ReLU(),
    "relu-general": lambda L: L.ReLU(6, 0.5, 1),
    "leaky": lambda L: L.LeakyReLU(2.0),
    "prelu": lambda L: L.PReLU(),
    "elu": lambda L: L.ELU(-0.5),
    "sigmoid": lambda L: L.Activation("sigmoid"),
    "softmax": lambda L: L.Softmax((1, 2)),
    "dropout": lambda L: L.Dropout(0.5),
    "max-pool": lambda L: L.MaxPooling1D(3, 2, "same"),
    "average-pool": lambda L: L.AveragePooling1D(3, 2, "same"),
    "global-max": lambda L: L.GlobalMaxPooling1D(),
    "global-average": lambda L: L.GlobalAveragePooling1D(),
    "upsampling": lambda L: L.UpSampling1D(3),
    "padding": lambda L: L.ZeroPadding1D(2),
    "cropping": lambda L: L.Cropping1D(1),
    "flatten": lambda L: L.Flatten(),
    "reshape": lambda L: L.Reshape((-1, 3)),
    "gru": lambda L: L.GRU(2),
    "add": lambda L: lambda x: L.Add()([x, x]),
    "average": lambda L: lambda x: L.Average()([x, x, x]),
    "maximum": lambda L: lambda x: L.Maximum()([x, x[:, ::-1]]),
    "concatenate": lambda L: lambda x: L.Concatenate()([x, x]),
}
DTYPES = {"finite": FINITE, "zeros": Given(np.zeros((2, 4, 6), "f")), "uint8": BYTES, "bool": FLAGS}
DTYPES |= {"int32": INT32, "int64": INT64, "float64": Given(noise(2, 4, 6).astype("f8"))}


@pytest.mark.parametrize("kind", DTYPES)
@pytest.mark.parametrize("name", ANY_DTYPE)
def test_dtypes(k, name, kind):
    check(k, lambda x: ANY_DTYPE[name](k.layers)(x), DTYPES[kind], tolerance=1e-3, may_refuse=True)


IDS = Given(np.int32([[0, -1, 3, 4], [9, 2, 1, -7]]))
VIDEO = Given(noise(2, 3, 5, 4, 2))
OTHERS = {
    "batch-norm-epsilon": (lambda L: L.BatchNormalization(epsilon=1e-9), PHOTO),
    "batch-norm-axes": (lambda L: L.BatchNormalization(axis=[1, 2]), PHOTO),
    "batch-norm-renorm": (lambda L: L.BatchNormalization(renorm=True), PHOTO),
    "layer-norm-rms": (lambda L: L.LayerNormalization(rms_scaling=True), PLAIN),
    "layer-norm-axes": (lambda L: L.LayerNormalization([2, 1]), PLAIN),
    "layer-norm-mixed-axes": (lambda L: L.LayerNormalization([1, -1]), PHOTO),
    "group-norm-first": (lambda L: L.GroupNormalization(2, axis=1), PHOTO),
    "group-norm-middle": (lambda L: L.GroupNormalization(2, axis=2), PHOTO),
    "group-norm-flat": (lambda L: L.GroupNormalization(2), Given(noise(3, 6))),
    "rms-norm-axes": (lambda L: L.RMSNormalization([1, 2]), PLAIN),
    "normalization": (lambda L: L.Normalization(1, [1, 2, 3, 4], [0, 1, 2, 3], invert=True), PLAIN),
    "masking-vector": (lambda L: L.Masking(np.zeros(6, "f")), PLAIN),
    "embedding-negative": (lambda L: L.Embedding(10, 3), IDS),
    "embedding-floats": (lambda L: L.Embedding(10, 3), Given(np.float32([[0.9, 1.5, -0.5]]))),
    "embedding-reversible": (lambda L: L.ReversibleEmbedding(10, 3), IDS),
    "einsum-bias": (lambda L: L.EinsumDense("abc,cde->abde", (4, 2, 3), bias_axes="bd"), PLAIN),
    "einsum-ellipsis": (lambda L: L.EinsumDense("a...,ab->b...", 3, bias_axes="b"), PLAIN),
    "ternary": (lambda L: L.TernaryDense(3), PLAIN),
    "spectral": (lambda L: L.SpectralNormalization(L.Dense(3)), PLAIN),
    "locally-connected": (lambda L: L.LocallyConnected1D(2, 2), PLAIN),
    "dilated-strided": (lambda L: L.DepthwiseConv2D(2, 2, "same", dilation_rate=2), PHOTO),
    "dilated-separable": (lambda L: L.SeparableConv2D(2, 2, 2, dilation_rate=2), PHOTO),
    "dilated-transposed": (lambda L: L.Conv2DTranspose(2, 3, 1, "same", dilation_rate=2), PHOTO),
    "causal-strided": (lambda L: L.Conv1D(2, 3, 2, "causal"), PLAIN),
    "causal-separable": (lambda L: L.SeparableConv1D(2, 3, padding="causal"), PLAIN),
    "first-resizing": (lambda L: L.Resizing(5, 2, "nearest", **FIRST), PHOTO),
    "first-crop": (lambda L: L.CenterCrop(5, 2, **FIRST), PHOTO),
    "first-softmax": (lambda L: L.Conv2D(2, 1, activation="softmax", **FIRST), PHOTO),
    "one-image": (lambda L: L.Resizing(5, 3), PLAIN),
    "one-crop": (lambda L: L.CenterCrop(3, 3), PLAIN),
    "bytes-nearest": (lambda L: L.Resizing(5, 11, "nearest"), PIXELS),
    "bytes-bilinear": (lambda L: L.Resizing(4, 16), PIXELS),
    "bytes-upsampling": (lambda L: L.UpSampling2D(interpolation="bilinear"), PIXELS),
    "bytes-crop": (lambda L: L.CenterCrop(4, 5), PIXELS),
    "adaptive-max": (lambda L: L.AdaptiveMaxPooling2D((3, 5)), PHOTO),
    "adaptive-average": (lambda L: L.AdaptiveAveragePooling1D(3), PLAIN),
    "conv-lstm": (lambda L: L.ConvLSTM2D(2, 2, padding="same"), VIDEO),
    "distributed-conv": (lambda L: L.TimeDistributed(L.Conv2D(2, 2, 2, "same")), VIDEO),
    "one-hot": (lambda L: L.CategoryEncoding(10, "one_hot"), Given(np.int32([[0], [9]]))),
    "multi-hot": (lambda L: L.CategoryEncoding(10, "multi_hot"), IDS),
    "count": (lambda L: L.CategoryEncoding(10, "count"), Given(abs(IDS.arrays[0]))),
    "discretization": (lambda L: L.Discretization([-1.0, 0.0, 0.5, 100.0]), HARD),
    "hashing": (lambda L: L.Hashing(7), IDS),
    "lookup": (lambda L: L.IntegerLookup(vocabulary=[3, 9, 1]), IDS),
    "mel": (lambda L: L.MelSpectrogram(16, 8, num_mel_bins=4), Given(noise(2, 64))),
    "stft": (lambda L: L.STFTSpectrogram("magnitude", 8, 4, 8), Given(noise(2, 64, 1))),
    "pipeline": (lambda L: L.Pipeline([L.RandomFlip(), L.Rescaling(0.5)]), PHOTO),
    "dot": (lambda L: lambda x: L.Dot((1, 2))([x, x]), PHOTO),
    "dot-zeros": (lambda L: lambda x: L.Dot(2, normalize=True)([x, x * 0]), PLAIN),
    "minimum": (lambda L: lambda x: L.Minimum()([x, x[:, 0]]), OTHER),
}
AUGMENTATIONS = """AugMix AutoContrast CutMix Equalization MixUp RandAugment RandomColorJitter
    RandomElasticTransform RandomErasing RandomFlip RandomGaussianBlur RandomGrayscale RandomInvert
    RandomPerspective RandomShear Solarization ContrastLimitedAdaptiveHistogramEqualization"""
WITH_A_FACTOR = """RandomBrightness RandomColorDegeneration RandomContrast RandomHeight RandomHue
    RandomRotation RandomSaturation RandomSharpness RandomWidth RandomZoom"""
ARGUMENTS = dict.fromkeys(AUGMENTATIONS.split(), ()) | dict.fromkeys(WITH_A_FACTOR.split(), (0.3,))
ARGUMENTS |= {"RandomCrop": (4, 6), "RandomTranslation": (0.2, 0.2), "RandomPosterization": (4,)}
for name, arguments in ARGUMENTS.items():
    for kind, given in (("float", PHOTO), ("uint8", PIXELS)):
        OTHERS[f"{name}-{kind}"] = lambda L, n=name, a=arguments: getattr(L, n)(*a), given


@pytest.mark.parametrize("name", OTHERS)
def test_other_layers(k, name):
    make, given = OTHERS[name]
    check(k, lambda x: make(k.layers)(x), given, tolerance=5e-4, may_refuse=True)


@pytest.mark.parametrize("mode", [None, "int8", "int4", "float8"])
@pytest.mark.parametrize("lora", [False, True])
def test_quantised_and_adapted(mode, lora):
    L = keras.layers

    def layers(tokens):
        x = L.Dense(8, activation="relu")(L.Embedding(10, 8)(tokens))
        return L.EinsumDense("abc,cde->abde", (None, 2, 4), bias_axes="de")(x)

    model = model_of(keras, layers, TOKENS)
    if mode:
        model.quantize(mode)
    for layer in model.layers[1:] if lora and mode != "float8" else ():
        layer.enable_lora(2, lora_alpha=3)
        for weight in layer.trainable_weights:
            weight.assign(noise(*weight.shape))
    try:
        assert_import(model, keras_results(model, [TOKENS]))
    except UnsupportedError as error:
        assert mode in ("int4", "float8") or (mode and lora)
        pytest.xfail(f"refused: {error}")
