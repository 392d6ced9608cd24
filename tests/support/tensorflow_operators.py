"""TensorFlow's operators on hard values and sizes, by name."""

# ruff: noqa: E731

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import tensorflow as tf
from tensorflow_cases import INF, counting, every, floats, integers, pairs
from tensorflow_sources import normal

raw, v1 = tf.raw_ops, tf.compat.v1
WIDE = (np.int32, np.int64)
INTEGERS = (np.int8, np.uint8, np.int16, *WIDE)


@dataclass
class Case:
    function: Callable
    arrays: tuple
    free: object = True  # the axes that are free in a second import; see `assert_import`
    floor: float = 1e-30
    by_specification: bool = False  # where onnxruntime's kernel goes through float64


CASES: dict[str, Case] = {}


def case(name, function, *arrays, **settings):
    name = f"{name}-{np.asarray(arrays[0]).dtype}"
    assert name not in CASES, name
    CASES[name] = Case(function, arrays, **settings)


def variants(function, *settings):
    """The function with each of the settings, as outputs of one graph."""
    return lambda *arrays: [function(*arrays, **one) for one in settings]


def _functions():
    names = """abs acos acosh asin asinh atan atanh ceil erf erfc exp expm1 floor is_finite is_inf
        is_nan log log1p log_sigmoid negative reciprocal reciprocal_no_nan rint round rsqrt sigmoid
        sign softplus sqrt square tanh sinh cosh"""
    for dtype in (np.float32, np.float64):
        for name in names.split():
            floor = 2e-7 if name == "sigmoid" else 1e-30  # onnxruntime's kernel
            # ONNX's reference, which stands in for these in float64, overflows.
            is_bounded = dtype == np.float64 and name in ("erf", "log_sigmoid", "softplus")
            x = floats(dtype, 20 if is_bounded else INF)
            case(name, getattr(tf.math, name), x, free=False, floor=max(floor, 1e-12 * is_bounded))
        for name in ("sin", "cos", "tan"):
            case(name, getattr(tf.math, name), floats(dtype, 1e4), free=False)
    for name in ("elu", "selu", "relu", "relu6", "leaky_relu", "softsign", "silu", "gelu"):
        case(name, getattr(tf.nn, name), floats(most=1e9), floor=1e-6)
    slopes = variants(tf.nn.leaky_relu, *every(alpha=[-0.5, 0.0, 2.0]))
    case("slopes", slopes, floats(most=1e9))
    case("gelu_tanh", partial(tf.nn.gelu, approximate=True), floats(most=1e9), floor=1e-6)
    case("old_leaky_relu", lambda x: [tf.maximum(x * n, x) for n in (0.1, 2, -1)], floats())
    for name in ("abs", "negative", "sign", "square", "round"):
        for dtype in WIDE:
            case(name, getattr(tf.math, name), integers(dtype), free=False)
    for dtype in WIDE:
        case("relus", lambda x: [tf.nn.relu(x), tf.nn.relu6(x)], integers(dtype))
    for x in (floats(most=100), *map(integers, INTEGERS), np.array([True, False])):
        kinds = [tf.bool, tf.int8, tf.int32, tf.int64, tf.float16, tf.float32, tf.float64]
        case("cast", variants(tf.cast, *every(dtype=kinds)), x)
    for x in (floats(), integers(np.int64), np.array([True, False])):
        case("alike", lambda x: [tf.zeros_like(x), tf.ones_like(x), tf.stop_gradient(x)], x)
        case("fill", lambda x: [tf.fill(tf.shape(x), x[end]) for end in (0, -1)], x)


def _arithmetic():
    names = """add subtract multiply maximum minimum equal not_equal less less_equal greater
        greater_equal squared_difference"""
    more = "divide divide_no_nan multiply_no_nan pow atan2 xdivy xlogy xlog1py"
    for name in (*names.split(), *more.split()):
        case(name, getattr(tf.math, name), *pairs(floats()), free=False)
    dividing = {"floordiv": tf.math.floordiv, "floormod": tf.math.floormod}
    dividing |= {"truncatediv": tf.truncatediv, "truncatemod": tf.truncatemod}
    for name, function in dividing.items():
        case(name, function, *pairs(floats(), floats()[2:]), free=False)
    for dtype in INTEGERS:
        x = integers(dtype)
        for name in names.split()[: None if dtype in WIDE else -1]:
            case(name, getattr(tf.math, name), *pairs(x), free=False)
        for name, function in dividing.items():
            if dtype in WIDE or name != "truncatemod":
                case(name, function, *pairs(x, x[x != 0]), free=False)
        for name in ("bitwise_and", "bitwise_or", "bitwise_xor", "left_shift", "right_shift"):
            case(name, getattr(tf.bitwise, name), *pairs(x), free=False)
        case("invert", tf.bitwise.invert, x, free=False)
        case("clip", lambda x: tf.clip_by_value(x, 2, x.dtype.max - 3), x)
        case("add_n", lambda x: tf.add_n([x, x, x]), x)
        case("where", lambda x, y: tf.where(x > y, x, y), *pairs(x))
    for dtype in WIDE:
        bases, powers = pairs(np.array([-7, -1, 0, 1, 2, 3], dtype), np.array([0, 1, 11], dtype))
        case("pow", lambda x, y: [x**y, x**2, x**19], bases, powers)
        case("div", lambda x: raw.Div(x=x, y=tf.constant(-3, x.dtype)), integers(dtype))
    flags = pairs(np.array([True, False]))
    case("logic", lambda x, y: [x & y, x | y, x ^ y, ~x, x == y, tf.where(x, y, ~y)], *flags)
    case("add_n", lambda x: tf.add_n([x, x, x]), floats())
    case(
        "clip",
        lambda x: [
            raw.ClipByValue(t=x, clip_value_min=low, clip_value_max=2.0) for low in (-1.0, 3.0)
        ],
        floats(),
    )
    case("of_sizes", lambda x: [(tf.shape(x) - 6) // 4, (tf.shape(x) - 6) % 4], counting(3, 11))
    case("rows", lambda x: v1.where(x[:, 0] > 0, x, tf.math.log(x)), counting(4, 4))
    for dtype in (np.float32, *WIDE):
        x, sides = counting(2, 3, 3, dtype=dtype), [False, True]
        y = np.abs(counting(3, 3)).astype(dtype) % 2
        case("matmul", variants(tf.matmul, *every(transpose_a=sides, adjoint_b=[False])), x, y)
    products = ["bij,bjk->bik", "...aA,...Ab->...ab", "bii,bjj->bij", "bij,bij->"]
    case("einsum", lambda x: [tf.einsum(text, x, x) for text in products], counting(2, 3, 3))
    case("det", tf.linalg.det, normal(2, 3, 3), free=[0])
    for bounds in ([0, 1, 0.1], [0, 0.3, 0.1], [1, -1, -0.25], [0, 0.6, 0.2], [0, 3000, 0.1]):
        case(f"range{bounds}", lambda x: tf.range(x[0], x[1], x[2]), np.float32(bounds))
    for bounds in ([2**53 + 1, 2**53 + 8, 2], [5, -4, -3], [3, 3, 1]):
        case(f"range{bounds}", lambda x: tf.range(x[0], x[1], x[2]), np.int64(bounds))
    case("linspace", lambda x: tf.linspace(x[0], x[1], 7), np.float32([-1, 2.5]), floor=1e-6)


def _reductions():
    rows = [[0] * 4, [1, 3, 3, 1], [100, -100, 0, 200], [-1e4] * 4, [1e-3] * 4]
    finite = np.float32(rows)
    masked = np.float32([*rows, [-INF, 0, -INF, 2], [-INF] * 4])
    over = every(axis=[None, 0, -1, [], [0, 1]], keepdims=[False, True])
    for name in ("sum", "mean", "max", "min", "prod"):
        function = variants(getattr(tf, f"reduce_{name}"), *over)
        case(f"reduce_{name}", function, finite if name == "prod" else masked)
        if name != "mean":  # which has no value
            case(f"reduce_{name}_of_none", function, np.zeros((0, 3), np.float32))
        for dtype in WIDE:
            x = counting(2, 3, dtype=dtype) // 8 * np.array([[1], [-1]], dtype) + 1
            case(f"reduce_{name}", function, x, by_specification=name not in ("max", "min"))
    for name in ("all", "any"):
        function = variants(getattr(tf, f"reduce_{name}"), *over)
        case(f"reduce_{name}", function, finite > 0)
        case(f"reduce_{name}_of_none", function, np.zeros((0, 3), bool))
    case("computed_axes", lambda x, axes: tf.reduce_sum(x, axes), finite, np.int32([1]), free=[0])
    case("logsumexp", partial(tf.reduce_logsumexp, axis=1), masked)
    case("moments", lambda x: [*tf.nn.moments(x, [1]), tf.norm(x, axis=1)], finite)
    case("l2_normalize", partial(tf.nn.l2_normalize, axis=1), finite)
    case("count_nonzero", partial(tf.math.count_nonzero, axis=1), masked)
    for name in ("softmax", "log_softmax"):
        case(name, variants(getattr(tf.nn, name), *every(axis=[0, -1])), masked[:-1], floor=1e-12)
        case(f"{name}_3", getattr(tf.nn, name), counting(2, 3, 4), floor=1e-6)
    ways = every(axis=[0, -1], exclusive=[False, True], reverse=[False, True])
    for x in (masked, counting(3, 4, dtype=np.int32), counting(3, 4, dtype=np.int64)):
        case("cumsum", variants(tf.cumsum, *ways), x)
        case("cumprod", variants(tf.math.cumprod, *ways), finite if x is masked else x)
        for name in ("argmax", "argmin"):
            case(name, variants(getattr(tf, name), *every(axis=[0, -1], output_type=WIDE)), x)
        case("top_k", variants(tf.math.top_k, *every(k=[1, 3])), x)
        case("sort", lambda x: [tf.sort(x), tf.argsort(x, 0, "DESCENDING")], x)
        case("unique", lambda x: tf.unique_with_counts(tf.reshape(x, [-1])), x)
    labels = np.int32([0, 1, 1, 3, 2])
    sparse = tf.nn.sparse_softmax_cross_entropy_with_logits
    case("sparse_cross_entropy", lambda x, y: sparse(y, x), finite, labels, free=[0])
    dense = tf.nn.softmax_cross_entropy_with_logits
    case("cross_entropy", lambda x, y: dense(y, x), finite, np.eye(4, dtype="f")[labels], free=[0])
    binary = tf.nn.sigmoid_cross_entropy_with_logits
    case("binary_cross_entropy", lambda x: binary(tf.ones_like(x), x), floats(most=1e4))


def _arrays():
    cuts = np.s_[::-1, -9:9:2, 9:-9:-2, 2:1, -1, -9::-1, None, 1:-1]
    pads = [[0, 2], [2, 1], [0, 0]]
    for dtype in (np.float32, np.int64, np.uint8):
        x = counting(3, 4, 5, dtype=dtype)
        case("slices", lambda x: [y for cut in cuts for y in (x[cut], x[..., cut, 1])], x)
        case("slice", lambda x: tf.slice(x, [1, 0, 2], [-1, 2, 0]), x)
        case("stack", lambda x: [tf.stack([x, x], -1), *tf.unstack(x, 4, -2)], x)
        case("concat", lambda x: [tf.concat([x, x[:, :0], x], -2), tf.concat([x, x], 0)], x)
        case("split", lambda x: [*tf.split(x, 2, -2), *tf.split(x, [1, 0, -1], 2)], x)
        case("tile", lambda x: [tf.tile(x, [1, 0, 2]), tf.repeat(x, [2, 0, 1], 0)], x)
        case("broadcast", lambda x: tf.broadcast_to(x[:, :1], [2, 3, 2, 5]), x)
        case("reverse", lambda x: [tf.reverse(x, [-1, 0]), tf.reverse(x, []), tf.transpose(x)], x)
        case("roll", lambda x: [tf.roll(x, [7, -1, 1], [0, -1, 0]), tf.roll(x, 0, 1)], x)
        modes = every(paddings=[pads], mode=["CONSTANT", "REFLECT", "SYMMETRIC"])
        case("pad", variants(tf.pad, *modes), x)
        case("pad_with", lambda x: tf.pad(x, pads, constant_values=x[0, 0, 0]), x)
        places = np.int32([[2, 0], [1, 1], [0, 2]])
        picks = [*every(axis=[0, -1]), *every(axis=[1, -1], batch_dims=[1])]
        case("gather", variants(tf.gather, *picks), x, places)
        case("gather_nd", variants(tf.gather_nd, *every(batch_dims=[0, 1])), x, places, free=False)
        case("mask", lambda x: tf.boolean_mask(x, x % 2 == 0), x, free=False)
        bands = every(num_lower=[-1, 0, 1], num_upper=[-1, 0, 2])
        case("band", variants(tf.linalg.band_part, *bands), x)
        offsets = every(k=[-1, 0, 2])
        case("diag", variants(tf.linalg.diag, *offsets), x)
        case("diag_part", variants(tf.linalg.diag_part, *offsets), x)
        case("set_diag", lambda x: tf.linalg.set_diag(x, x[:, :, 0]), x)
        for axes in ((0, 1), (1, 0), (2, 0)):
            lengths = np.int32([2, 0, 3, 1, 2][: x.shape[axes[0]]])
            turn = partial(tf.reverse_sequence, batch_axis=axes[0], seq_axis=axes[1])
            case(f"reverse_sequence{axes}", turn, x, lengths)
    x = counting(3, 4, 5)
    for bounds in ([-9, 9, 2], [9, -9, -2], [-9, -12, -1], [-1, 0, -1]):
        case(f"slice{bounds}", lambda x, n: x[:, n[0] : n[1] : n[2]], x, np.int32(bounds))
    case("index", lambda x, n: [x[n[0]], x[:, n[1]]], x, np.int32([-1, 2]))
    case("slice_from", lambda x, n: tf.slice(x, n, [-1, 1, -1]), x, np.int32([1, 2, 3]))
    case("reshape_none", lambda x: tf.reshape(x[:0], [4, 0, 5]), x)
    case("squeeze", lambda x: [tf.squeeze(x[:1, :, None], -2), tf.expand_dims(x, -2)], x)
    case("squeeze_all", tf.squeeze, counting(1, 3, 1), free=False)
    case("sizes", lambda x: [tf.size(x), tf.shape(x, tf.int64), *tf.shape_n([x, x[0]])], x)
    case("eye", lambda x: tf.eye(tf.shape(x)[0], tf.shape(x)[1]), x)
    case("where_is", lambda x: [tf.where(x), tf.where(x > 0), tf.where(x > 99)], x)
    case("band_of_infinities", lambda x: tf.linalg.band_part(x, -1, 0), np.full((3, 3), -INF, "f"))
    case("gather_infinities", lambda x: tf.gather(x, [0, 33]), floats())
    case("sequence_mask", partial(tf.sequence_mask, maxlen=4), np.int32([-1, 0, 2, 9]))
    case("invert_permutation", tf.math.invert_permutation, np.int32([2, 0, 3, 1]))
    for dtype in (*WIDE, np.uint8):
        ids = np.array([[-1, 0, 4], [5, -5, 2]]).astype(dtype)
        case("one_hot", variants(tf.one_hot, *every(depth=[5], axis=[-1, 0, 1, 2])), ids)
        case("one_hot_mask", lambda x: tf.one_hot(x, 5, 0.0, -INF), ids)
    for dtype in (np.float32, np.int64):
        image = counting(2, 4, 6, 8, dtype=dtype)
        case("blocks", lambda x: [tf.nn.space_to_depth(x, 2), tf.nn.depth_to_space(x, 2)], image)
        for shape, block, edges in [
            ((6, 5, 3), [3], [[1, 0]]),
            ((6, 5, 4, 2), [2, 3], [[1, 0], [0, 2]]),
            ((4, 5, 4, 2), [2, 2], [[0, 1], [1, 1]]),
            ((6, 5, 4, 2), [3], [[0, 1]]),
            ((4, 3, 2, 3, 2), [2, 1, 2], [[1, 0], [0, 0], [0, 1]]),
        ]:
            x = counting(*shape, dtype=dtype)
            case(
                f"space_to_batch{shape}{block}",
                lambda x, block=block, edges=edges: tf.space_to_batch(x, block, edges),
                x,
            )
            case(
                f"batch_to_space{shape}{block}",
                lambda x, block=block, edges=edges: tf.batch_to_space(x, block, edges),
                x,
            )


def _scatters():
    places, ids = np.int32([[1], [3], [1]]), np.int32([0, 0, 2, 2, 5])
    for dtype in (np.float32, np.int64):
        x = counting(5, 2, dtype=dtype) // (1 if dtype == np.float32 else 4)
        case("scatter_nd", lambda x, at: tf.scatter_nd(at, x[:3], [4, 2]), x, places)
        for name in ("add", "sub", "max", "min", "update"):
            function = getattr(tf, f"tensor_scatter_nd_{name}")
            at = places[:2] if name == "update" else places
            case(f"scatter_{name}", lambda x, at, y, f=function: f(x, at, y), x, at, x[-len(at) :])
        for name in ("sum", "mean", "max", "min", "prod"):
            case(f"segment_{name}", getattr(tf.math, f"segment_{name}"), x, ids)
            if name != "mean" or dtype == np.float32:
                function = partial(getattr(tf.math, f"unsorted_segment_{name}"), num_segments=4)
                case(f"unsorted_segment_{name}", function, x, np.int32([2, -1, 0, 2, 0]))
        case("partition", lambda x, at: tf.dynamic_partition(x, at, 7), x, ids)
        case("stitch", lambda x: tf.dynamic_stitch([[0, 2], [1, 2, 3]], [x[:2], x[2:]]), x)
        dense = lambda x, at: tf.sparse.to_dense(tf.SparseTensor(at, x[:2, 0], [3, 4]), x[4, 1])
        case("sparse_to_dense", dense, x, np.int64([[0, 1], [2, 3]]))
    for name in ("sum", "mean", "sqrt_n"):
        function = variants(getattr(tf.sparse, f"segment_{name}"), *every(num_segments=[None, 7]))
        case(f"sparse_segment_{name}", function, counting(5, 2), np.int32([4, 0, 0, 1, 3]), ids)
    counts = every(minlength=[None, 3], maxlength=[None, 3])
    counts.append({"minlength": 8})
    case("bincount", variants(tf.math.bincount, *counts), ids)
    case("bincount_weighted", variants(tf.math.bincount, *counts), ids, counting(5))
    for binary in (False, True):
        by_row = partial(tf.math.bincount, axis=-1, maxlength=4, binary_output=binary)
        case(f"bincount_rows_{binary}", by_row, np.stack([ids, ids // 2]))
    lengths, values = np.int64([2, 0, 3]), counting(5, dtype=np.int64)
    ragged = tf.RaggedTensor.from_row_lengths
    case("ragged_dense", lambda x, n: ragged(x, n, validate=False).to_tensor(-1), values, lengths)
    case("ragged_cropped", lambda x, n: ragged(x, n).to_tensor(shape=[4, 2]), values, lengths)
    case("ragged_sparse", lambda x, n: ragged(x, n).to_sparse().indices, values, lengths)
    case("ragged_gather", lambda x, n: tf.gather(ragged(x, n), [2, 1, 0]).values, values, lengths)
    case("ragged_range", lambda n: tf.ragged.range(1, n, 2).values, np.int64([6, 0, 3]))
    case("ragged_range", lambda n: tf.ragged.range(n, 0.0, -0.3).values, np.float32([1, -1, 2]))
    sparse = tf.sparse.from_dense
    holes = np.int64([[0, 2**53 + 1, 0], [0, 0, 0], [4, 0, 4], [0, 0, 0]])
    case("sparse_reshape", lambda x: tf.sparse.reshape(sparse(x), [-1, 2]).indices, holes)
    case("sparse_fill", lambda x: tf.sparse.fill_empty_rows(sparse(x), 7)[0].values, holes)
    for name in ("union", "intersection", "difference"):
        combine = getattr(tf.sets, name)
        case(f"set_{name}", lambda x, f=combine: f(x[:2], x[2:]).values, holes)


def _windows():
    def kernel(*shape):
        return tf.constant(np.round(normal(*shape) * 4))

    for height, width in [(7, 10), (9, 8)]:
        x, name = counting(2, height, width, 4) - 200, f"{height}x{width}"
        sliding = {"free": [0, 1, 2]}
        how = every(strides=[1, 2, [3, 4]], padding=["SAME", "VALID"])
        wide = [*every(strides=[1], padding=["SAME", "VALID"], dilations=[[2, 3]]), *how]
        wide += every(strides=[2], padding=[[[0, 0], [1, 2], [0, 1], [0, 0]]])
        convolve = lambda x, size, **how: tf.nn.conv2d(x, kernel(*size), **how)
        for size in [(3, 2, 4, 3), (1, 1, 2, 4)]:
            case(f"conv{name}{size}", variants(partial(convolve, size=size), *wide), x, **sliding)
        spread = lambda x, **how: tf.nn.depthwise_conv2d(x, kernel(3, 2, 4, 2), **how)
        steps = every(strides=[[1, 1, 1, 1], [1, 2, 2, 1]], padding=["SAME", "VALID"])
        steps += every(strides=[[1] * 4], padding=["SAME"], dilations=[[2, 2]])
        case(f"depthwise{name}", variants(spread, *steps), x, **sliding)
        for size in (1, 2, 3):
            for pool in (tf.nn.max_pool2d, tf.nn.avg_pool2d):
                function = variants(partial(pool, ksize=size), *how)
                case(f"{pool.__name__}{name}_{size}", function, x, **sliding)
        with_places = partial(tf.nn.max_pool_with_argmax, ksize=3, strides=2)
        for batch in (False, True):
            ways = every(padding=["SAME", "VALID"], include_batch_in_index=[batch])
            case(f"argmax_pool{name}{batch}", variants(with_places, *ways), x, **sliding)
        patches = every(
            sizes=[[1, 2, 3, 1]],
            strides=[[1, 2, 1, 1]],
            padding=["SAME", "VALID"],
            rates=[[1, 1, 1, 1], [1, 2, 2, 1]],
        )
        case(f"patches{name}", variants(tf.image.extract_patches, *patches), x, **sliding)

        def transposed(x, size, stride, padding, less):
            shape = tf.shape(x)
            lengths = shape[1:3] * stride - less + (size - 1 if padding == "VALID" else 0)
            wanted = [shape[0], lengths[0], lengths[1], 3]
            return tf.nn.conv2d_transpose(x, kernel(size, size, 3, 4), wanted, stride, padding)

        ways = every(size=[1, 2, 3, 4], stride=[2, 3], padding=["SAME", "VALID"], less=[0, 1])
        case(f"transposed{name}", variants(transposed, *ways), x, **sliding)
    volume, how = (
        counting(1, 5, 4, 7, 2),
        every(strides=[[1, 2, 1, 3, 1]], padding=["SAME", "VALID"]),
    )
    sliding = {"free": [0, 1, 2, 3]}
    convolve = lambda x, **how: tf.nn.conv3d(x, kernel(2, 3, 3, 2, 3), **how)
    case("conv3d", variants(convolve, *how), volume, **sliding)
    for pool in (tf.nn.max_pool3d, tf.nn.avg_pool3d):
        case(pool.__name__, variants(partial(pool, ksize=3), *how), volume, **sliding)
    grow = lambda x: tf.nn.conv3d_transpose(x, kernel(3, 3, 2, 3, 2), [1, 9, 8, 13, 3], 2)
    case("conv3d_transpose", grow, volume, **sliding)
    case("conv1d", lambda x: tf.nn.conv1d(x, kernel(4, 2, 3), 3, "SAME"), volume[0, 0], free=[0, 1])
    case("max_pool", lambda x: tf.nn.max_pool2d(x, 2, 2, "SAME"), counting(1, 3, 3, 1, dtype="i4"))
    x, gains = counting(2, 3, 3, 6), tf.constant(np.abs(normal(6)))
    ways = every(depth_radius=[1, 5], bias=[2.0], alpha=[0.3], beta=[0.5, 0.75])
    case("lrn", variants(tf.nn.local_response_normalization, {}, *ways), x)
    for training in (False, True):
        norm = lambda x, on=training: v1.nn.fused_batch_norm(
            x, gains, gains, gains, gains, 1e-2, is_training=on
        )[0]
        case(f"batch_norm_{training}", norm, x, free=[0, 1, 2], floor=1e-5)


def _resized(x, kind, size, **grid):
    return getattr(raw, f"Resize{kind}")(images=x, size=size, **grid)


def _adjusted(x, name, amounts):
    return [getattr(tf.image, f"adjust_{name}")(x, amount) for amount in amounts]


def _images():
    grids = [{}, {"align_corners": True}, {"half_pixel_centers": True}]
    sizes = [((7, 7), (25, 4)), ((480, 6), (224, 1)), ((3, 50), (123, 150)), ((6, 1), (14, 5))]
    for before, after in sizes:
        x, name = normal(1, *before, 2), f"{before}{after}"
        near = {"free": [0, 1, 2], "floor": 3e-4}  # a pixel's place is rounded to float32
        for kind in ("Bilinear", "NearestNeighbor", "Bicubic", "Area"):
            resize = partial(_resized, kind=kind, size=after)
            ways = grids[:2] if kind == "Area" else grids
            case(f"resize_{kind}{name}", variants(resize, *ways), x, **near)
        methods = ["bilinear", "bicubic", "lanczos3", "gaussian", "mitchellcubic"]
        ways = every(size=[after], method=methods, antialias=[True])
        case(f"resize_smooth{name}", variants(tf.image.resize, *ways), x, **near)
    grow = lambda x, method: tf.image.resize(x, tf.shape(x)[1:3] * [2, 41], method)
    methods = every(method=["nearest", "bilinear", "bicubic"])
    case("resize_by_factors", variants(grow, *methods), normal(1, 3, 50, 1), floor=3e-4)
    for dtype in (np.uint8, np.int64):
        labels = counting(1, 5, 4, 1, dtype=dtype)
        case("resize_labels", lambda x: tf.image.resize(x, (7, 8), "nearest"), labels)
    boxes = np.float32([[0, 0, 1, 1], [0.9, -0.2, 0.1, 0.7], [0.3, 0.3, 0.3, 1.4]])
    crops = every(
        box_indices=[[0, 1, 0]],
        crop_size=[(3, 4), (1, 1)],
        extrapolation_value=[-3.0],
        method=["bilinear", "nearest"],
    )
    crop = variants(tf.image.crop_and_resize, *crops)
    case("crop_and_resize", crop, normal(2, 7, 6, 2), boxes, free=[0, 1, 2], floor=1e-5)
    levels = np.float32([-0.5, 0, 0.2, 255])
    colours = np.stack(np.meshgrid(levels, levels, levels), -1).reshape(2, 4, 8, 3)
    for name, amounts in [
        ("contrast", [0, 2.5]),
        ("saturation", [0, 0.5, 3]),
        ("hue", [-0.7, 0.1]),
    ]:
        adjust = partial(_adjusted, name=name, amounts=amounts)
        case(f"adjust_{name}", adjust, colours, free=[0, 1, 2], floor=1e-4)


def _detection():
    boxes = np.float32([[0, 0, 2, 2], [0, 0, 2, 1], [2, 2, 0.1, 0], [5, 5, 6, 6], [7, 7, 8, 9]])
    scores = np.float32([0.9, 0.8, 0.7, 0.5, -0.5])
    ways = every(max_output_size=[2, 7], iou_threshold=[0.5, 0.4], score_threshold=[-INF, 0.5])
    case("nms", variants(tf.image.non_max_suppression, *ways), boxes, scores)
    case("nms_of_points", variants(tf.image.non_max_suppression, *ways), boxes * 0, scores)
    call = lambda x, y, f, **how: list(f(boxes=x, scores=y, **how))
    for padded in (False, True):
        fourth = partial(call, f=raw.NonMaxSuppressionV4, pad_to_max_output_size=padded)
        case(f"nms_counted_{padded}", variants(fourth, *ways), boxes, scores)
        fifth = partial(fourth, f=raw.NonMaxSuppressionV5, soft_nms_sigma=0.0)
        case(f"nms_scored_{padded}", variants(fifth, *ways), boxes, scores)
    soft = partial(fifth, soft_nms_sigma=0.5, **ways[-1])
    case("nms_soft", soft, boxes, scores)
    both = np.stack([scores, scores[::-1] + 0.01], -1)
    for shared in (True, False):
        sets = np.stack([boxes] if shared else [boxes, boxes[::-1]], 1) / 4
        for setting in every(clip_boxes=[True, False], pad_per_class=[True, False]):
            combined = lambda x, y, setting=setting: list(
                tf.image.combined_non_max_suppression(x, y, 2, 6, 0.45, 0.2, **setting)
            )
            arrays = np.stack([sets, sets[::-1]]), np.stack([both, both / 3])
            case(f"nms_combined_{shared}{list(setting.values())}", combined, *arrays, free=False)


def _complex_numbers():
    x, signal = normal(2, 3, 12), tf.signal
    joined = lambda x: tf.complex(x, tf.reverse(x, [-1]) * 2)
    spectra = {
        "fft": lambda x: signal.fft(joined(x)),
        "ifft": lambda x: signal.ifft(joined(x)),
        "fft2d": lambda x: signal.fft2d(tf.cast(x, tf.complex64)),
        "ifft2d": lambda x: signal.ifft2d(joined(x)),
        "shifted": lambda x: signal.fftshift(signal.fft(joined(x)), -1),
        "product": lambda x: signal.rfft(x) * tf.math.conj(signal.rfft(x * x))[:, :1] * (1 + 2j),
        "quotient": lambda x: tf.square(joined(x)) / (joined(x * x) + 1) / 2,
        "polar": lambda x: tf.complex(x, 0.0) * tf.exp(tf.complex(0.0, x)),
        "matmul": lambda x: tf.matmul(joined(x), joined(x + 1), adjoint_b=True),
        "moved": lambda x: tf.transpose(tf.concat([joined(x), -joined(x)], 1), [0, 2, 1]),
    }
    functions = {
        name: lambda x, z=z: [part(z(x)) for part in (tf.math.real, tf.math.imag, tf.abs)]
        for name, z in spectra.items()
    }
    functions |= {f"irfft{n}": lambda x, n=n: signal.irfft(joined(x), [n]) for n in (8, 9, 22, 30)}
    functions |= {
        "irfft2d": lambda x: signal.irfft2d(joined(x), [2, 8]),
        "rfft3d": lambda x: signal.irfft3d(signal.rfft3d(x[:, None], [2, 4, 8]) * 2j),
        "angle": lambda x: tf.math.angle(signal.rfft(x)),
        "istft": lambda x: signal.inverse_stft(signal.stft(x, 6, 2, 8), 6, 2, 8),
        "dct": lambda x: signal.idct(signal.dct(x, norm="ortho") * x),
        "mfcc": signal.mfccs_from_log_mel_spectrograms,
    }
    for name, function in functions.items():
        case(f"complex_{name}", function, x, floor=1e-4, free=[0])


def _searches():
    for count, dtype in itertools.product((3, 70), (np.float32, np.int64)):
        bounds = np.arange(count) // 2 * 1.5
        buckets = lambda x, bounds=bounds: raw.Bucketize(input=x, boundaries=list(bounds))
        case(f"bucketize{count}", buckets, np.arange(-2, 60, 0.5).astype(dtype))
    table = np.float32([[0, 1, 1, 3], [-1, 0, 2, 2]])
    case("searchsorted", partial(tf.searchsorted, side="right"), table, table[::-1])


def _signals():
    x = normal(2, 3, 12)
    near = {"floor": 1e-4, "free": [0]}
    for length in (8, 12, 16, 7):
        case(f"rfft{length}", lambda x, n=length: tf.abs(tf.signal.rfft(x, [n])), x, **near)
    for lengths in ([3, 12], [2, 8], [4, 16]):
        case(f"rfft2d{lengths}", lambda x, n=lengths: tf.abs(tf.signal.rfft2d(x, n)), x, **near)
    case("fft", lambda x: tf.abs(tf.signal.fft(tf.cast(x, tf.complex64))), x, **near)
    parts = lambda x: [f(tf.signal.rfft(x, [16])) for f in (tf.math.real, tf.math.imag)]
    case("rfft_parts", parts, x, floor=1e-4)
    case("stft", lambda x: tf.abs(tf.signal.stft(x, 6, 2, 8)), x[0], **near)
    case("frame", lambda x: tf.signal.frame(x, 5, 3, pad_end=True), x, free=[0, 2])
    logits = np.eye(4, dtype="f")[[[0, 0, 3, 0, 1, 1], [2, 3, 3, 2, 2, 1]]].transpose(1, 0, 2)
    for how in every(merge_repeated=[True, False], blank_index=[None, 0]):

        def decode(x, lengths, how=how):
            (found,), score = tf.nn.ctc_greedy_decoder(x, lengths, **how)
            return found.indices, found.values, found.dense_shape, score

        case(f"ctc{list(how.values())}", decode, logits, np.int32([6, 4]), free=False)
    x = np.arange(-300, 300, dtype="f") / 64
    ranges = every(
        min=[-1.0, 0.0, -0.37], max=[3.0], num_bits=[4, 8, 16], narrow_range=[False, True]
    )
    case("fake_quant", variants(tf.quantization.fake_quant_with_min_max_args, *ranges), x)
    by_channel = tf.quantization.fake_quant_with_min_max_vars_per_channel
    case("fake_quant_channels", lambda x: by_channel(x, [-1.0, 0], [1.5, 4]), x.reshape(-1, 2))
    ways = every(
        input_min=[-2.0],
        input_max=[3.0],
        signed_input=[True, False],
        num_bits=[4, 8],
        range_given=[True, False],
        narrow_range=[True, False],
    )
    case("quantize_dequantize", variants(tf.quantization.quantize_and_dequantize_v2, *ways), x)


def _control_flow():
    x = counting(4, 3)

    def block_cell(x, **settings):
        gates = dict.fromkeys(("wci", "wcf", "wco"), normal(3))
        state = {"cs_prev": x * 2, "h_prev": -x, "w": normal(6, 12), "b": normal(12)}
        found = raw.LSTMBlockCell(x=x, **state, **gates, **settings)
        return found.cs, found.h

    ways = every(forget_bias=[0.5], cell_clip=[-1.0, 0.3], use_peephole=[False, True])
    case("block_cell", variants(block_cell, *ways), normal(2, 3), free=[0], floor=1e-6)

    def filled(x, size, rounds, index=lambda i: i, **settings):
        def step(i, array):
            return i + 1, array.write(index(i), x[i] * 2)

        array = tf.TensorArray(tf.float32, size, element_shape=[3], **settings)
        return tf.while_loop(lambda i, _: i < rounds, step, (0, array))[1].stack()

    for name, function in {
        "whole": lambda x: filled(x, 4, 4),
        "part": lambda x: filled(x, 4, 2),
        "never": lambda x: filled(x, 4, tf.shape(x)[0] - 4),
        "growing": lambda x: filled(x, 0, 3, dynamic_size=True),
        "backwards": lambda x: filled(x, 4, 4, lambda i: 3 - i),
        "map": lambda x: tf.map_fn(lambda row: row * row[0], x),
        "scan": lambda x: tf.scan(lambda total, row: total * 2 + row, x),
        "scan_from": lambda x: tf.scan(lambda total, row: total * 2 + row, x, tf.ones(3)),
        "scan_back": lambda x: tf.scan(tf.add, x, tf.ones(3), reverse=True),
        "fold": lambda x: [fold(lambda a, row: a * 2 + row, x) for fold in (tf.foldl, tf.foldr)],
        "until": lambda x: tf.while_loop(lambda y: tf.reduce_max(y) < 99, lambda y: [y * 2], [x]),
        "at_most": lambda x: tf.while_loop(
            lambda y: y[0, 0] < 1e9, lambda y: [y * 2], [x], maximum_iterations=3
        ),
        "nested": lambda x: tf.map_fn(lambda row: tf.scan(tf.add, row, 1.0), x),
        "cond": lambda x: [tf.cond(x[0, 0] > n, lambda: x + 1, lambda: -x) for n in (-99, 99)],
        "cond_same": lambda x: tf.cond(x[0, 0] > -99, lambda: (x, x), lambda: (x * 0, x)),
        "cond_constants": lambda x: tf.cond(x[0, 0] > 0, lambda: 1.0, lambda: 2.0),
        "switch": lambda x: [
            tf.switch_case(tf.shape(x)[0] + n, [lambda: x, lambda: -x, lambda: x * x])
            for n in (-9, -4, -3, 5)
        ],
    }.items():
        graph = tf.function(function, autograph=False)
        case(f"flow_{name}", lambda x, f=graph: f(x), x, free=[0])


for _family in (
    *(_functions, _arithmetic, _reductions, _arrays, _scatters),
    *(_windows, _images, _detection, _signals, _complex_numbers, _searches, _control_flow),
):
    _family()
