"""Every function of `keras.ops`, and TensorFlow's in Keras 2: imported right, or refused."""

import operator

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from keras import ops
from keras_cases import (
    BYTES,
    FINITE,
    FLAGS,
    HARD,
    INT32,
    INT64,
    OTHER,
    PLAIN,
    SMALL,
    TIES,
    Given,
    assert_import,
    images,
    keras_results,
    model_of,
)
from keras_sources import noise

from irconv import UnsupportedError

KINDS = {"float": HARD, "int32": INT32, "int64": INT64, "uint8": BYTES, "bool": FLAGS}
PAIRS = {
    "float": (HARD, OTHER),
    "int32": (INT32, SMALL),
    "int64": (INT64, Given(SMALL.arrays[0].astype("i8"))),
    "mixed": (INT32, OTHER),
    "bytes": (BYTES, SMALL),
    "bool": (FLAGS, Given(noise(2, 4, 6) ** 2 > 0.5)),
}
FREE = Given(noise(2, 4, 6), noise(1, 1, 6), noise(3, 9, 6))
IMAGE = images((6, 8), channels=4)
PHOTO = Given(abs(noise(2, 6, 8, 3)) / 4)
SQUARE = Given(noise(2, 3, 3) @ noise(2, 3, 3).transpose(0, 2, 1) + np.eye(3, dtype="f"))
PLACES = Given(np.int32([[0, -1, 3, -4], [2, 2, 1, -2]]))
IDS = Given(np.int32([[0, -1, 3, 4], [9, 2, 1, -7]]))
COLUMNS = Given(np.arange(24, dtype="i4").reshape(2, 4, 3) % 9 - 3)

UNARY = """abs absolute angle arccos arccosh arcsin arcsinh arctan arctanh bitwise_not
    cbrt ceil celu conj conjugate copy cos cosh deg2rad elu erf erfc erfinv exp exp2 expm1 fabs
    fliplr flipud floor gelu glu hard_shrink hard_sigmoid hard_silu hard_swish hard_tanh i0 imag
    isfinite isinf isnan isneginf isposinf isreal leaky_relu lgamma log log10 log1p log2 log_sigmoid
    logical_not nan_to_num negative ones_like rad2deg ravel real reciprocal relu relu6 round rsqrt
    selu sigmoid sign signbit silu sin sinc sinh size soft_shrink softplus softsign sparse_plus
    sparse_sigmoid sqrt square squareplus stop_gradient swish tan tanh tanh_shrink tril triu trunc
    zeros_like diff flip transpose nonzero bitwise_invert"""
BINARY = """add append arctan2 bitwise_and bitwise_or bitwise_xor copysign divide divide_no_nan
    float_power floor_divide fmax fmin fmod gcd greater greater_equal heaviside hypot isclose isin
    lcm less less_equal logaddexp logaddexp2 logical_and logical_or logical_xor maximum minimum mod
    multiply nextafter not_equal power subtract true_divide allclose equal"""
ALONG_AN_AXIS = """all amax amin any argmax argmin argsort average count_nonzero cumprod cumsum
    log_softmax logsumexp max mean median min nanargmax nanargmin nancumprod nancumsum nanmax
    nanmean nanmedian nanmin nanprod nanstd nansum nanvar norm normalize prod ptp softmax sort
    sparsemax std sum var trapezoid"""

CASES = {}
for name in UNARY.split():
    for kind, given in KINDS.items():
        CASES[f"{name}-{kind}"] = getattr(ops, name), given
for name in BINARY.split():
    for kind, pair in PAIRS.items():
        CASES[f"{name}-{kind}"] = getattr(ops, name), *pair
for name in ALONG_AN_AXIS.split():
    f = getattr(ops, name)
    for kind, given in (KINDS | {"ties": TIES, "finite": FINITE}).items():
        CASES[f"{name}-{kind}"] = lambda x, f=f: f(x, axis=1), given
    CASES[f"{name}-all"] = lambda x, f=f: f(x, axis=None), FREE
    CASES[f"{name}-axes"] = lambda x, f=f: f(x, axis=(1, -1), keepdims=True), FREE
del CASES["softmax-float"]  # a row with +inf is NaN, in places that no framework agrees on
for f in (operator.add, operator.mul, operator.truediv, operator.floordiv, operator.mod):
    for kind, given in KINDS.items():
        CASES[f"{f.__name__}-literals-{kind}"] = lambda x, f=f: [f(x, 7), f(x, 0.3)], given
for kind, given in KINDS.items():
    CASES[f"compare-literals-{kind}"] = (
        lambda x: [x > 300, x <= 0.3, ops.equal(x, 2**24), x != -1],
        given,
    )
    CASES[f"powers-{kind}"] = lambda x: [x**2, x**3, x**0], given
    CASES[f"clip-{kind}"] = lambda x: [ops.clip(x, 1, 6), ops.clip(x, 6, 1)], given
    CASES[f"where-{kind}"] = lambda c, x: [ops.where(c, x, 2), ops.where(x, c, c)], FLAGS, given
    CASES[f"top_k-{kind}"] = lambda x: list(ops.top_k(x, 3)), given
    CASES[f"pad-{kind}"] = lambda x: ops.pad(x, ((0, 0), (1, 2), (0, 1))), given
    CASES[f"repeat-{kind}"] = lambda x: ops.repeat(x, 3, axis=1), given
    CASES[f"matmul-{kind}"] = lambda x: ops.matmul(x, ops.swapaxes(x, 1, 2)), given
del CASES["matmul-uint8"]  # Keras casts a float that is out of range, which is undefined

KERNEL, DEPTHWISE = noise(3, 2, 4, 5), noise(3, 2, 4, 2)
SINGLE = {
    "gelu-forms": (lambda x: [ops.gelu(x, False), keras.activations.gelu(x)], FINITE),
    "relu-general": (lambda x: keras.activations.relu(x, 0.1, 3.0, 0.5), HARD),
    "mish": (keras.activations.mish, FINITE),
    "elu-alpha": (lambda x: [ops.elu(x, 0.3), ops.celu(x, 2.0), ops.leaky_relu(x, 3)], HARD),
    "threshold": (lambda x: ops.threshold(x, 0.5, -2.0), HARD),
    "cast": (lambda x: [ops.cast(x, to) for to in ("int32", "bool", "float16")], FINITE),
    "saturate_cast": (lambda x: ops.saturate_cast(x, "uint8"), FINITE),
    "round-decimals": (lambda x: ops.round(x, 1), PLAIN),
    "clip-arrays": (lambda x: ops.clip(x, noise(6), -noise(6)), HARD),
    "get_item": (
        lambda x: [x[:, -5::-1], x[:, 3:-9:-2], x[:, 7:], x[..., -1], x[:, -2:0:-1]],
        FREE,
    ),
    "take": (lambda x, i: ops.take(x, i, axis=1), HARD, PLACES),
    "take-constant": (lambda x: [ops.take(x, -1, axis=2), ops.take(x, [1, -2], axis=1)], HARD),
    "take-flat": (lambda x, i: ops.take(x, i), HARD, PLACES),
    "take_along_axis": (lambda x, i: ops.take_along_axis(x, i, axis=2), HARD, COLUMNS),
    "take_along_axis-broadcast": (
        lambda x, i: ops.take_along_axis(x, i[:, :, None], axis=1),
        HARD,
        PLACES,
    ),
    "one_hot": (lambda i: [ops.one_hot(i, 4), ops.one_hot(i, 4, 1, "int32")], IDS),
    "multi_hot": (lambda i: ops.multi_hot(i, 4), IDS),
    "bincount": (lambda i: ops.bincount(ops.abs(i), minlength=12), IDS),
    "digitize": (lambda x: ops.digitize(x, np.float32([-1, 0, 0.5, 100])), HARD),
    "searchsorted": (lambda x: ops.searchsorted(np.float32([-1, 0, 3]), ops.ravel(x)), HARD),
    "in_top_k": (lambda x, i: ops.in_top_k(ops.abs(i[:, 0]) % 6, x[:, 0], 2), TIES, IDS),
    "top_k-ties": (lambda x: list(ops.top_k(x, 4)), TIES),
    "argpartition": (lambda x: ops.argpartition(x, 2), PLAIN),
    "argmax-keepdims": (lambda x: [ops.argmax(x, 1, True), ops.argmin(x, -1, True)], TIES),
    "max-initial": (lambda x: ops.max(x, 1, initial=0.5), HARD),
    "pad-modes": (
        lambda x: [ops.pad(x, ((0, 0), (0, 0), (2, 1)), how) for how in ("reflect", "symmetric")],
        FREE,
    ),
    "pad-value": (lambda x: ops.pad(x, ((0, 0), (1, 0), (2, 1)), constant_values=-3.0), FREE),
    "roll": (lambda x: [ops.roll(x, 3, 1), ops.roll(x, (-5, 2), (1, 2))], FREE),
    "roll-flat": (lambda x: ops.roll(x, 3), FREE),
    "repeat-each": (lambda x: ops.repeat(x, [1, 0, 2, 1], axis=1), PLAIN),
    "tile": (lambda x: [ops.tile(x, (1, 2, 1)), ops.tile(x, 2)], FREE),
    "split": (lambda x: ops.split(x, 3, 2) + ops.split(x, [1, 4], 2), FREE),
    "split-free": (lambda x: ops.split(x, 2, 1), Given(noise(1, 2, 3), noise(1, 6, 3))),
    "array_split": (lambda x: ops.array_split(x, 4, 2), PLAIN),
    "hsplit": (lambda x: ops.hsplit(x, 2) + ops.dsplit(x, 2), PLAIN),
    "unstack": (lambda x: ops.unstack(x, axis=1), PLAIN),
    "stacks": (lambda x: [f([x, -x]) for f in (ops.hstack, ops.vstack, ops.dstack)], FREE),
    "column_stack": (lambda x: ops.column_stack([x[:, 0], x[:, 1]]), PLAIN),
    "concatenate-mixed": (lambda x, i: ops.concatenate([x, i], 1), HARD, INT32),
    "squeeze-all": (lambda x: ops.squeeze(x[:, :1]), FREE),
    "squeeze": (lambda x: ops.squeeze(ops.expand_dims(x, (1, -1)), (1, -1)), FREE),
    "axes": (lambda x: [ops.moveaxis(x, 1, -1), ops.swapaxes(x, 0, 2)], FREE),
    "rot90": (lambda x: ops.rot90(x, 1, (1, 2)), FREE),
    "rearrange": (lambda x: ops.rearrange(x, "n h w -> n w h"), PLAIN),
    "reshape": (lambda x: ops.reshape(x, (-1, 2, np.int64(3))), FREE),
    "broadcast_to": (lambda x: ops.broadcast_to(x[:1, :1], (3, 2, 6)), FREE),
    "full_like": (lambda x: ops.full_like(x, 2.5), FREE),
    "slice": (lambda x: ops.slice(x, (0, 1, 2), (1, 2, 3)), PLAIN),
    "slice_update": (lambda x: ops.slice_update(x, (0, 1, 2), noise(1, 2, 3)), HARD),
    "scatter_update": (lambda x: ops.scatter_update(x, [[0, 1, 2]], [5.0]), HARD),
    "select": (lambda x: ops.select([x > 1, x < 0], [x, -x], 7.0), HARD),
    "diagonal": (lambda x: [ops.diagonal(x, 1, 1, 2), ops.trace(x, 0, 1, 2)], PLAIN),
    "diag": (lambda x: [ops.diag(x[0, 0]), ops.diagflat(x[0, 0], 1)], HARD),
    "triangles": (lambda x: [ops.tril(x, -1), ops.triu(x, 2)], FREE),
    "einsum": (lambda x: ops.einsum("nij,nkj->nik", x, x), FREE),
    "dot": (lambda x: [ops.dot(x, noise(6, 2)), ops.tensordot(x, noise(6, 2), 1)], FREE),
    "inner": (lambda x: [ops.inner(x, noise(2, 6)), ops.outer(x, x), ops.vdot(x, x)], PLAIN),
    "kron": (lambda x: ops.kron(x, noise(1, 2, 2)), PLAIN),
    "cross": (lambda x: ops.cross(x[..., :3], x[..., 3:]), PLAIN),
    "cdist": (lambda x: ops.cdist(x, x + 1), PLAIN),
    "correlate": (lambda x: ops.correlate(x[0, 0], x[0, 1, :3]), PLAIN),
    "cov": (lambda x: [ops.cov(x[0]), ops.corrcoef(x[0])], PLAIN),
    "vander": (lambda x: ops.vander(x[0, 0], 3), PLAIN),
    "quantile": (lambda x: [ops.quantile(x, 0.3, 1), ops.percentile(x, 70, 2)], PLAIN),
    "shifts": (lambda x: [ops.left_shift(x, 1), ops.right_shift(x, 3)], INT32),
    "ldexp": (lambda x, i: ops.ldexp(x, i), FINITE, SMALL),
    "moments": (lambda x: list(ops.moments(x + 100, [1])), FREE),
    "normalize-1": (lambda x: ops.normalize(x, order=1), FINITE),
    "normalize-zeros": (lambda x: ops.normalize(x * 0), FINITE),
    "layer_normalization": (lambda x: ops.layer_normalization(x, noise(6), noise(6)), FREE),
    "rms_normalization": (lambda x: ops.rms_normalization(x, noise(6)), FREE),
    "batch_normalization": (
        lambda x: ops.batch_normalization(x, noise(6), noise(6) ** 2, -1),
        FREE,
    ),
    "binary_crossentropy": (
        lambda x, y: ops.binary_crossentropy(ops.cast(y, "float32"), x, from_logits=True),
        FINITE,
        FLAGS,
    ),
    "categorical_crossentropy": (
        lambda x, y: ops.categorical_crossentropy(ops.softmax(y), x, from_logits=True),
        FINITE,
        PLAIN,
    ),
    "sparse_categorical_crossentropy": (
        lambda x, i: ops.sparse_categorical_crossentropy(ops.abs(i), x, from_logits=True),
        FINITE,
        PLACES,
    ),
    "psnr": (lambda x: ops.psnr(x, x * 0.9, 1.0), PLAIN),
    "conv": (lambda x: ops.conv(x, KERNEL, 2, "same"), IMAGE),
    "conv_transpose": (lambda x: ops.conv_transpose(x, noise(3, 2, 5, 4), 2, "same"), IMAGE),
    "depthwise_conv": (lambda x: ops.depthwise_conv(x, DEPTHWISE, 2, "same"), IMAGE),
    "separable_conv": (lambda x: ops.separable_conv(x, DEPTHWISE, noise(1, 1, 8, 3)), IMAGE),
    "pools": (lambda x: [f(x, 2, 5, "same") for f in (ops.max_pool, ops.average_pool)], IMAGE),
    "adaptive_max_pool": (lambda x: ops.adaptive_max_pool(x, (4, 3)), IMAGE),
    "adaptive_average_pool": (lambda x: ops.adaptive_average_pool(x, (4, 3)), IMAGE),
    "blocks": (lambda x: [ops.depth_to_space(x, 2), ops.space_to_depth(x, 2)], IMAGE),
    "unfold": (lambda x: ops.unfold(x, 2), IMAGE),
    "dot_product_attention": (
        lambda x: ops.dot_product_attention(x, x, x, mask=x[:, None, :, :6, 0] > 0.5),
        IMAGE,
    ),
    "dot_product_attention-causal": (
        lambda x: ops.dot_product_attention(x, x, x, is_causal=True, scale=3.0),
        IMAGE,
    ),
    "extract_sequences": (lambda x: ops.extract_sequences(x, 3, 2), FREE),
    "fft": (lambda x: list(ops.fft((x, -x))), PLAIN),
    "rfft": (lambda x: list(ops.rfft(x)), PLAIN),
    "irfft": (lambda x: ops.irfft((x, -x)), PLAIN),
    "stft": (lambda x: list(ops.stft(x[:, 0], 4, 2, 4)), PLAIN),
    "segment_sum": (lambda x: ops.segment_sum(x[0], np.int32([0, 2, 2, -1]), 4), PLAIN),
    "segment_max": (lambda x: ops.segment_max(x[0], np.int32([0, 2, 2, -1]), 4), PLAIN),
    "solve": (lambda x: ops.solve(x, x + 1), SQUARE),
    "matrix_power": (lambda x: ops.matrix_power(x, 2), SQUARE),
    **{name: (getattr(ops, name), SQUARE) for name in ("det", "inv", "cholesky", "logdet")},
    "image.crop_images": (lambda x: ops.image.crop_images(x, 1, 2, 1, 0), PHOTO),
    "image.pad_images": (lambda x: ops.image.pad_images(x, 1, 2, 1, 0), PHOTO),
    "image.extract_patches": (lambda x: ops.image.extract_patches(x, 3, 2, padding="same"), PHOTO),
    "image.resize": (lambda x: ops.image.resize(x, (5, 13), "lanczos3", True, True), PHOTO),
    "image.affine_transform": (
        lambda x: ops.image.affine_transform(x, np.float32([[1, 0.2, 1, 0, 1, 0, 0, 0]] * 2)),
        PHOTO,
    ),
    **{
        f"image.{name}": (getattr(ops.image, name), PHOTO)
        for name in ("rgb_to_grayscale", "rgb_to_hsv", "hsv_to_rgb", "gaussian_blur", "sobel_edges")
    },
}
CASES |= SINGLE

TF_MATH = "abs ceil cos erf exp floor log negative sign sin sqrt square rsqrt sigmoid"
TF_NN = "elu relu relu6 selu silu softplus softsign tanh gelu leaky_relu log_softmax"
TF_BINARY = "add subtract multiply divide truediv maximum minimum pow less equal floordiv"
TF_REDUCTIONS = "reduce_max reduce_min reduce_mean reduce_sum reduce_prod reduce_any argmax"

KERAS_2 = {}
for name in TF_MATH.split():
    for kind in ("float", "int64"):
        KERAS_2[f"{name}-{kind}"] = getattr(tf.math, name), KINDS[kind]
for name in TF_NN.split():
    KERAS_2[name] = getattr(tf.nn, name), FINITE
for name in TF_BINARY.split():
    for kind in ("float", "int32", "int64"):
        KERAS_2[f"{name}-{kind}"] = getattr(tf.math, name), *PAIRS[kind]
for name in TF_REDUCTIONS.split():
    for kind, given in KINDS.items():
        KERAS_2[f"{name}-{kind}"] = lambda x, name=name: getattr(tf, name)(x, 1), given
KERAS_2 |= {
    "clip": (lambda x: [tf.clip_by_value(x, 1, 6), tf.clip_by_value(x, 6, 1)], HARD),
    "literals": (lambda x: [x > 2**53, x == 2**53, x + 2**53, x * 3], INT64),
    "get_item": SINGLE["get_item"],
    "split": (lambda x: tf.split(x, [1, -1, 2], 2), FREE),
    "matmul": (lambda x: tf.matmul(x, x, transpose_b=True), FREE),
    "silu-beta": (lambda x: tf.nn.silu(x, 2.0), FINITE),
    "squeeze": (lambda x: tf.squeeze(x[:, :1], []), FREE),
    "resize": (lambda x: tf.image.resize(x, (5, 13), "nearest"), PHOTO),
    "resize-aspect": (lambda x: tf.image.resize(x, (5, 13), preserve_aspect_ratio=True), PHOTO),
}


def right_or_refused(k, function, *inputs):
    try:
        model = model_of(k, function, *inputs)
    except (TypeError, ValueError, NotImplementedError, AttributeError) as error:
        pytest.skip(f"Keras does not take it: {error}")
    if not (runs := keras_results(model, inputs)):
        pytest.skip("Keras does not run it")
    try:
        assert_import(model, runs)
    except UnsupportedError as error:
        pytest.xfail(f"refused: {error}")


@pytest.mark.parametrize("name", CASES)
def test_keras_3(name):
    right_or_refused(keras, *CASES[name])


@pytest.mark.parametrize("name", KERAS_2)
def test_keras_2(name):
    right_or_refused(tf_keras, *KERAS_2[name])
