"""The gradients of Keras's functions in trainable builds, also at zeros, ties and large values."""

import keras
import numpy as np
import pytest
from gradient_cases import build, differences, keras_source
from keras import layers, ops


def of_x(names, **settings):
    return {
        name: lambda x, y, name=name: getattr(ops, name)(x, **settings) for name in names.split()
    }


def of_both(names):
    return {name: getattr(ops, name) for name in names.split()}


def image(x):
    return ops.reshape(x, (1, 4, 6, 2))


def steps(x):
    return ops.reshape(ops.tanh(x), (1, 6, 8))


def heads(x):
    return ops.reshape(ops.tanh(x), (1, 6, 2, 4))


def seen(y):
    """True where a key may be seen. Some queries see none."""
    return ops.expand_dims(ops.logical_and(y[:, :6] > 0, y[:, :1] > 0), 0)


def places(y):
    return ops.cast(y > 0, "int32") + ops.cast(y > 1, "int32")


def on(shaped, layer):
    return lambda x, y: layer(shaped(x))


def plain(layer):
    return lambda x, y: layer(x)


ACTIVATIONS = {
    **of_x("relu relu6 leaky_relu elu selu celu gelu silu sigmoid softplus softsign tanh glu"),
    **of_x("hard_sigmoid hard_silu hard_tanh hard_shrink soft_shrink tanh_shrink log_sigmoid"),
    **of_x("sparse_plus sparse_sigmoid squareplus softmax log_softmax"),
    "mish": plain(layers.Activation("mish")),
    "relu_1": plain(layers.ReLU(1.0)),
    "relu_6": plain(layers.ReLU(6.0)),
    "relu_general": plain(layers.ReLU(2.0, 0.1, 0.5)),
    "relu_leaking": plain(layers.ReLU(2.0, 0.1)),
    "steep_leak": plain(layers.LeakyReLU(2.0)),
    "elu_half": plain(layers.ELU(0.5)),
    "prelu": plain(layers.PReLU(keras.initializers.Constant(0.25))),
    "clip": lambda x, y: ops.clip(x, -1, 1),
    "clip_0_1": lambda x, y: ops.clip(x, 0, 1),
    "clip_0_6": lambda x, y: ops.clip(x, 0, 6),
    "floor_0": lambda x, y: ops.maximum(x, 0.0),
    "floor_first": lambda x, y: ops.maximum(0.0, x),
    "maximum_layer": lambda x, y: layers.Maximum()([x, y]),
    "masked_softmax": lambda x, y: layers.Softmax()(x, mask=y > 0),
    "softmax_axes": on(image, layers.Softmax((1, 2))),
}
ELEMENTWISE = {
    **of_x("abs sign sqrt rsqrt exp exp2 expm1 log log2 reciprocal square erf erfc cbrt"),
    **of_x("arctan arcsin arcsinh arctanh sinh cosh sinc round nan_to_num"),
    **of_both("maximum minimum fmax fmin arctan2 hypot logaddexp logaddexp2"),
    **of_both("divide divide_no_nan"),
    "power": lambda x, y: ops.power(ops.abs(x), ops.tanh(y) + 2),
    "log1p": lambda x, y: ops.log1p(ops.maximum(x, -0.9)),
    "mod": lambda x, y: ops.mod(x, 1.5),
}
REDUCTIONS = {
    **of_x("sum mean max min std var logsumexp cumsum norm normalize ptp", axis=1),
    **of_x("sort median nansum nanmax", axis=1),
    "prod": lambda x, y: ops.prod(ops.tanh(x), axis=1),
    "cumprod": lambda x, y: ops.cumprod(ops.tanh(x), axis=1),
    "top_k": lambda x, y: ops.top_k(x, 3)[0],
    "norm_1": lambda x, y: ops.norm(x, 1, 1),
    "normalize_3": lambda x, y: ops.normalize(x, order=3),
    "variance": lambda x, y: ops.moments(x, [1])[1],
    "masked_logsumexp": lambda x, y: ops.logsumexp(ops.where(y > 0, x, -np.inf), 1),
    "unit": plain(layers.UnitNormalization()),
    "cosine": lambda x, y: layers.Dot(1, normalize=True)([x, y]),
    "layer_norm": plain(layers.LayerNormalization()),
    "rms_norm": plain(layers.RMSNormalization()),
    "group_norm": on(image, layers.GroupNormalization(1)),
    "crossentropy": lambda x, y: ops.binary_crossentropy(ops.sigmoid(y), x, from_logits=True),
    "clipped_crossentropy": lambda x, y: ops.binary_crossentropy(ops.sigmoid(y), x),
    "sparse": lambda x, y: ops.sparse_categorical_crossentropy(places(y)[:, 0], x, True),
    "attention": lambda x, y: ops.dot_product_attention(
        heads(x), heads(y), heads(x), mask=ops.expand_dims(seen(y), 0)
    ),
    "attention_layer": lambda x, y: layers.Attention()([steps(x), steps(y)], use_causal_mask=True),
    "heads": lambda x, y: layers.MultiHeadAttention(2, 4)(
        steps(x), steps(y), attention_mask=seen(y)
    ),
}
SPATIAL = {
    "max_pool": on(image, layers.MaxPooling2D()),
    "max_pool_same": on(image, layers.MaxPooling2D(3, 2, "same")),
    "max_pool_1d": on(steps, layers.MaxPooling1D(3, 1, "same")),
    "global_max": on(image, layers.GlobalMaxPooling2D()),
    "global_max_1d": on(steps, layers.GlobalMaxPooling1D()),
    "average": on(image, layers.AveragePooling2D(3, 2, "same")),
    **{
        f"{how}_{size}": on(image, layers.Resizing(*size, interpolation=how))
        for how in ("nearest", "bilinear", "bicubic")
        for size in ((8, 12), (3, 7))
    },
    "grouped": on(lambda x: ops.reshape(x, (1, 3, 4, 4)), layers.Conv2D(4, 2, groups=2)),
    "grouped_1d": on(steps, layers.Conv1D(4, 2, groups=2)),
    "dilated": on(image, layers.DepthwiseConv2D(2, dilation_rate=2, padding="same")),
    "transposed": on(image, layers.Conv2DTranspose(3, 3, 2, "same")),
    "take": lambda x, y: ops.take(x, places(y)[0], axis=1),
    "take_along_axis": lambda x, y: ops.take_along_axis(x, places(y), axis=1),
    "segment_sum": lambda x, y: ops.segment_sum(x, places(y)[:, 0], 3),
    "reflect": lambda x, y: ops.pad(x, ((1, 1), (2, 0)), "reflect"),
    "patches": lambda x, y: ops.image.extract_patches(image(x), 2),
}
FAMILIES = {
    "activations": ACTIVATIONS,
    "elementwise": ELEMENTWISE,
    "reductions": REDUCTIONS,
    "spatial": SPATIAL,
}
DIFFERENT_IN_TORCH = {"prelu", "selu"}  # the frameworks' own layers have other slopes at 0


@pytest.mark.parametrize("target", ["torch", "keras"])
@pytest.mark.parametrize("family", FAMILIES)
def test_gradients(family, target, tmp_path):
    source = keras_source(FAMILIES[family])
    found = differences(FAMILIES[family], source, build(source, target, tmp_path)[0])
    expected = DIFFERENT_IN_TORCH & FAMILIES[family].keys() if target == "torch" else set()
    assert set(found) == {(name, "ties") for name in expected}, found
