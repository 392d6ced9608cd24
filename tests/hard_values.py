"""Operators on the values and sizes at which frameworks disagree, by family."""

import numpy as np
from onnx import TensorProto, helper, numpy_helper
from operator_cases import const, fixed, free, op

INF = np.inf


def _normal(*shape, scale=1.0, seed=0):
    return (np.random.default_rng(seed).normal(size=shape) * scale).astype(np.float32)


def _pairs(values):
    return np.repeat(values, len(values)), np.tile(values, len(values))


def _integers(dtype):
    """Both signs, and odd numbers just past what float32 and float64 hold."""
    bounds = np.iinfo(dtype)
    sizes = [0, 1, 2, 7, 2**24 + 1, 30000001, 2**31 + 1, 2**53 + 1, 2**53 + 2, 2**62 + 3]
    values = [n for size in sizes for n in {size, -size} if bounds.min < n < bounds.max]
    return np.array([*values, bounds.max, bounds.max - 1, bounds.min + 1], dtype)


def _truncated(a, b):
    quotients = [abs(p) // abs(q) * (1 if p * q > 0 else -1) for p, q in np.broadcast(a, b)]
    return np.array(quotients, a.dtype)


def integer_arithmetic(dtype):
    x = _integers(dtype)
    a, b = _pairs(x)
    divisors, large = np.where(b == 0, 3, b).astype(dtype), int(x[-2]) // 2 + 2
    signed = np.dtype(dtype).kind == "i"
    cases = [getattr(op, name)(x) for name in ["Abs", "Sign", "BitwiseNot"]]
    cases += [op.Neg(x), op.Relu(x)] if signed else []
    names = (
        "Add Sub Mul Max Min Equal Less LessOrEqual Greater GreaterOrEqual BitwiseAnd BitwiseXor"
    )
    for function in (getattr(op, name) for name in names.split()):
        cases += [function(a, b), function(x, const(large, x)), function(const(large, x), x)]
    for operand, by in [(divisors, divisors), *((const(n, x), dtype(n)) for n in (7, large))]:
        quotient = _truncated(a.astype(object), np.asarray(by).astype(object)).astype(dtype)
        cases += [op.Div(a, operand).gives(quotient), op.Mod(a, operand)]
        cases += [op.Mod(a, operand, fmod=1)]
    cases += [
        op.Clip(x, const(0, x), const(large, x)),
        op.Clip(x, const(0, x), const(6, x)),
        op.Clip(x, None, const(large, x)),
        op.Clip(x, fixed(dtype(1)), fixed(dtype(large))),
        op.Where(a < b, a, b),
        op.Where(a < b, const(large, x), b),
        op.Where(a < b, const(large, x), const(1, x)),
        op.Where(a < b, const(2, x), const(1, x)),
        op.Max(a, b, divisors),
        op.Add(fixed(x), const(x[::-1])),
        op.Add(fixed(x[:4]), const(x[-4:])),
    ]
    for to in (np.int32, np.int64, np.uint8, np.bool_, np.float32, np.float64):
        cases.append(op.Cast(x, to=helper.np_dtype_to_tensor_dtype(np.dtype(to))))
    if x.itemsize >= 4:
        bases, powers = (
            np.array([3, -3, 7, 0, 1, -1], dtype),
            np.array([19, 19, 11, 0, 5, 3], dtype),
        )
        powers = powers * (x.itemsize // 4) + (x.itemsize == 8) * np.array(
            [1, 1, 0, 0, 0, 0], dtype
        )
        roots = np.array([46339, -4097, 3] if x.itemsize == 4 else [2**31 + 1, -94906267], dtype)
        cases += [op.Pow(bases, powers), op.Pow(roots, const(2, x)), op.PRelu(a, b)]
        cases += [op.Pow(const(3, x), powers), op.Pow(roots, const(2, np.float32)).gives(roots**2)]
        cases += [
            op.Pow(roots, const(2, np.int32 if x.itemsize == 8 else np.int64)).gives(roots**2)
        ]
        inverse = op.Pow(np.array([1, -1, -1, 2, -7], dtype), np.array([-3, -3, -2, -1, -1], dtype))
        cases += [inverse.gives(np.array([1, -1, 1, 0, 0], dtype))]
    return cases


def integer_reductions(dtype):
    top = int(np.iinfo(dtype).max) // 16
    x = np.array([[top - 2, top, top - 1, top], [-top, 3, 2 - top, -7], [5, top, 1, 0]]).astype(
        dtype
    )
    small = np.array([[1, 2, 1], [3, 1, 0], [1, 1, 1], [0, 2, 5]], dtype)
    cases = [op.ReduceMax(x, [1]), op.ReduceMin(x, [0]), op.ArgMax(x, axis=1), op.ArgMin(x, axis=1)]
    cases += [op.ArgMax(x, axis=1, select_last_index=1), op.TopK(x, [3], outputs=2)]
    cases += [op.TopK(x, [2], largest=0, outputs=2), op.Einsum(x, small, equation="ij,jk->ik")]
    if x.itemsize >= 4:
        means = _truncated(x.astype(object).sum(1), 4).astype(dtype)
        factors = np.array([[top, 3, -1], [top - 2, 1, 5]], dtype)
        roots = np.array([[4097, 4099] if x.itemsize == 4 else [2**30 + 1, 2**29 + 3]], dtype)
        cases += [op.ReduceSum(x, [1]), op.ReduceL1(x, [1]), op.ReduceProd(factors, [1])]
        cases += [op.ReduceMean(x, [1], keepdims=0).gives(means), op.ReduceSumSquare(roots, [1])]
        cases += [op.CumSum(x, 1), op.CumSum(x, 0, exclusive=1, reverse=1)]
        cases += [op.MatMul(x, small), op.MatMul(x, const(small)), op.MatMul(x, small[:, 0].copy())]
        cases += [op.Gemm(x, const(small), const(x[:, 0])).gives(x @ small + x[:, 0])]
        cases += [op.Einsum(fixed(x[:, :3].copy()), equation="ii"), op.MatMul(x[0].copy(), small)]
        cases += [op.Einsum(np.stack([x, x]), small, equation="...ij, jk")]
        cases += [op.Einsum(x, equation="ij->i"), op.ReduceSum(x.reshape(1, 3, 4, 1), [1, 2])]
    return cases


def integer_movement(dtype):
    top = int(np.iinfo(dtype).max) - 2
    x = np.array([[top, 1, top - 1], [0, top - 4, 5]], dtype)
    places, image = np.array([[-1, 0, 1], [0, -2, -1]]), np.tile(x, (2, 2))[None, None, :, :4]
    fill = numpy_helper.from_array(np.array([top], dtype))
    cases = [
        op.Pad(x, [0, 1, 1, 2], const(top, x)),
        op.Pad(x, [0, 1, 1, 2], fixed(dtype(top))),
        op.Pad(x, fixed([0, 1, 1, 2]), const(top, x)),
        *(op.Pad(x, [0, 1, 0, 2], mode=mode) for mode in ("edge", "reflect", "wrap")),
        op.Pad(image, [0, 1, 1, 0, 0, 1, 1, 0]),
        op.OneHot(places, 3, const([top - 1, top], x)).gives(
            np.eye(3, dtype=dtype)[places] + top - 1
        ),
        op.ConstantOfShape(op.Shape(x), value=fill),
        op.Expand(const(top, x), op.Shape(x)),
        op.Expand(x, [2, 1, 1]),
        op.Tile(x, [2, 2]),
        op.Concat(x, const(x), axis=0),
        op.Concat(x, const(np.tile(x, (9, 1))), axis=0),
        op.Gather(const(x), places),
        op.Gather(x, places, axis=1),
        op.GatherElements(x, places, axis=0),
        op.GatherND(x, places[:, :2].copy()),
        op.ScatterND(x, const([[1]]), const(x[:1])),
        op.Trilu(x),
        op.NonZero(x),
        op.Unique(x, outputs=4),
        op.Slice(x, [-1], [-9], [1], [-1]),
        op.Flatten(image),
        op.Reshape(image, [0, 2, -1]),
        op.SpaceToDepth(image, blocksize=2),
        op.DepthToSpace(image.reshape(1, 4, 2, 2), blocksize=2),
        op.Resize(image, None, const([1, 1, 2, 1], np.float32)).gives(image.repeat(2, 2)),
        op.Resize(image, None, None, [1, 1, 3, 4]).gives(image[:, :, [0, 1, 3]]),
    ]
    for how in ("add", "mul", "max", "min"):
        updates = np.array([[1, 1, 1], [1, 2, 1]], dtype)
        cases.append(op.ScatterElements(x, const(places), fixed(updates), axis=1, reduction=how))
    if x.itemsize > 1:
        ends = [dtype(n) for n in (top - 7, top, 2)]
        cases += [op.Range(*ends), op.Range(const(ends[0]), ends[1], const(ends[2]))]
        cases += [op.Range(ends[1], ends[0], const(-3, x))]
        step = top // 4
        wide = op.Range(dtype(0), dtype(3 * step + 1), dtype(step))
        cases += [wide.gives(np.arange(4, dtype=dtype) * step)]
    return cases


def _floats(dtype):
    sizes = [0, 1e-30, 1e-8, 1e-4, 0.1, 0.5, 1, 1.5, 2.5, 3, 6, 20, 88, 100, 1e4, 1e7 + 1, INF]
    with np.errstate(over="ignore"):
        return np.array([sign * size for size in sizes for sign in (1, -1)], dtype)


def activations(dtype):
    x = _floats(dtype)
    finite = x[np.isfinite(x)]
    names = """Abs Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Elu Erf Exp Floor HardSigmoid
        IsInf IsNaN LeakyRelu Log Neg Reciprocal Relu Round Selu Sigmoid Sign Sin Sinh Softplus Sqrt
        Tan Tanh ThresholdedRelu"""
    cases = [getattr(op, name)(x) for name in names.split()]
    # At an infinity these are inf * 0 or inf / inf, as ONNX writes them.
    cases += [getattr(op, name)(finite) for name in ["Gelu", "HardSwish", "Mish", "Softsign"]]
    cases += [op.Gelu(finite, approximate="tanh"), op.Mul(finite, op.Sigmoid(finite))]
    cases += [op.Elu(x, alpha=0.3), op.Selu(x, alpha=2.0, gamma=3.0), op.Shrink(x, bias=0.25)]
    cases += [op.LeakyRelu(x, alpha=alpha) for alpha in (-0.5, 0.2, 2.0)]
    cases += [op.HardSigmoid(x, alpha=1 / 6), op.PRelu(x[:, None], const([0.25], x))]
    cases += [op.PRelu(x, x[::-1].copy()), op.IsInf(x, detect_negative=0)]
    for low, high in [(0, 6), (0, 1), (-1, 1), (2, 1)]:
        cases.append(op.Clip(x, const(low, x), const(high, x)))
    cases += [op.Celu(x, alpha=2.0)] if dtype == np.float32 else []
    held = finite[abs(finite) <= 1e4]
    return [*cases, op.Cast(held, to=TensorProto.INT32), op.Cast(x, to=TensorProto.BOOL)]


def float_arithmetic(dtype):
    x = _floats(dtype)
    a, b = _pairs(x)
    cases = []
    for name in [
        "Add",
        "Sub",
        "Mul",
        "Div",
        "Pow",
        "Max",
        "Min",
        "Equal",
        "Less",
        "GreaterOrEqual",
    ]:
        function = getattr(op, name)
        cases += [function(a, b), function(x, const(3, x)), function(const(0.1, x), x)]
    cases += [op.Pow(x, const(n, x)) for n in (0, 2, -1, -2, 1.5)]
    cases += [op.Pow(abs(x), const(n, x)) for n in (0.5, -0.5)]
    cases += [op.Pow(x, const(3)), op.Pow(x, np.arange(len(x)) % 5 - 2)]
    cases += [
        op.Mod(a, b, fmod=1),
        op.Mod(x, const(3, x), fmod=1),
        op.Mod(x, const(-0.1, x), fmod=1),
    ]
    cases += [op.Where(a < b, a, b), op.Where(a < b, const(-INF, x), b), op.Mean(a, b, a)]
    multiples = np.arange(-60, 60).astype(dtype)
    for name in ("Floor", "Ceil", "Round"):
        cases += [getattr(op, name)(op.Div(multiples, const(n, x))) for n in (6, 7, 41)]
    return cases


def float_reductions(dtype):
    rows = [[0] * 4, [1, 3, 3, 1], [100, -100, 0, 100], [1e4, -1e4, 1e4, 5], [-1e4] * 4, [1e-3] * 4]
    finite = np.array(rows, dtype)
    x = np.array([*rows, [-INF, 0, -INF, 2], [-INF] * 4, [1, INF, INF, 0]], dtype)
    masked = x[:-1].copy()
    names = "L1 L2 LogSum Max Mean Min Sum"
    cases = [getattr(op, f"Reduce{name}")(x, [1]) for name in names.split()]
    cases += [op.ReduceLogSumExp(x[:-2].copy(), [1]), op.ReduceProd(finite, [1])]
    cases += [op.ReduceSumSquare(finite, [1]), op.ReduceMax(x[None, :, :, None], [1, 2])]
    cases += [op.ReduceMax(masked.T[None].copy(), [1]), op.CumSum(x, 1), op.Hardmax(finite)]
    cases += [op.CumSum(x, 1, exclusive=1), op.CumSum(x, 1, reverse=1)]
    for function in (op.Softmax, op.LogSoftmax):
        cases += [
            function(masked),
            function(masked.T.copy(), axis=0),
            function(x[:, :1].copy()[:7]),
        ]
    for function in (op.ArgMax, op.ArgMin):
        cases += [
            function(x, axis=1),
            function(x, axis=0),
            function(x, axis=1, select_last_index=1),
        ]
    ties = np.round(_normal(3, 300)).astype(dtype)
    cases += [op.ArgMax(ties, axis=1), op.ArgMin(ties, axis=1), op.ArgMax(ties.T.copy())]
    tiny = np.array([[-0.0, 0, -1], [0, -0.0, -1]], dtype)
    cases += [op.ArgMax(tiny, axis=1), op.ArgMin(-tiny, axis=1)]
    for data, count in [(x, 1), (x, 3), (ties, 1), (ties, 40), (ties, 300), (tiny, 2)]:
        cases += [op.TopK(data, [count], largest=largest, outputs=2) for largest in (0, 1)]
    return [*cases, op.Trilu(x), op.Unique(x, outputs=4), op.NonZero(x)]


def normalisations():
    cases = []
    gain, shift = const(_normal(4)), const(_normal(4, seed=1))
    noise = _normal(2, 4, 5, 4)
    for x in (noise * 0, noise * 0 + 3, noise * 1e-4, noise * 1e4, noise + 10, noise[:, :, :1, :1]):
        image = free(np.ascontiguousarray(x), 0, 2, 3)
        cases += [op.InstanceNormalization(image, gain, shift), op.LRN(image, size=3)]
        cases += [op.GroupNormalization(image, gain, shift, num_groups=n) for n in (1, 2, 4)]
        cases += [op.BatchNormalization(image, gain, shift, shift, const(_normal(4) ** 2))]
        cases += [op.LpNormalization(image, axis=1, p=p) for p in (1, 2)]
        cases += [op.GlobalAveragePool(image), op.GlobalMaxPool(image)]
        cases += [op.LayerNormalization(x.transpose(0, 2, 3, 1).copy(), gain, shift)]
    one = free(noise[:1, :, :1, :1].copy(), 0, 2, 3)
    return [*cases, *(op.GroupNormalization(one, gain, shift, num_groups=n) for n in (2, 4))]


def attention():
    """Rows that a mask hides whole, by each of the usual fills."""
    q, k, v = (free(_normal(2, 2, 5, 4, seed=seed), 0, 2) for seed in range(3))
    seen = np.tril(np.ones((5, 5), bool)) & (np.arange(5) >= np.array([2, 0])[:, None, None, None])
    mask, cases = free(seen, 0, 2, 3), []
    for scale in (0.5, 500.0):
        keys = op.Transpose(k, perm=[0, 1, 3, 2])
        scores = op.Mul(op.MatMul(q, keys), const(scale, np.float32))
        for fill in (const(n, np.float32) for n in (-INF, np.finfo(np.float32).min, -1e9)):
            bias = op.Where(mask, const(0, np.float32), fill)
            for masked in (op.Add(scores, bias), op.Where(mask, scores, fill)):
                cases.append(op.MatMul(op.Softmax(masked), v))
    return cases


def windows():
    cases, kernel = [], const(_normal(2, 2, 3, 3))
    for height, width in [(1, 1), (2, 3), (7, 10)]:
        values = np.round(_normal(1, 2, height, width, scale=2)) - 3
        x = free(values, 0, 2, 3)
        low = free(np.where(values < -3, -1e4, values).astype(np.float32), 0, 2, 3)
        paddings = [{"pads": [1] * 4}, {"pads": [0, 1, 2, 1]}]
        for padding in [*paddings, {"auto_pad": "SAME_UPPER"}, {"auto_pad": "SAME_LOWER"}]:
            for strides in ([1, 1], [2, 3]):
                how = {"kernel_shape": [3, 3], "strides": strides, **padding}
                cases += [op.Conv(x, kernel, **how), op.MaxPool(low, **how)]
                cases += [op.AveragePool(x, count_include_pad=n, **how) for n in (0, 1)]
            cases += [op.ConvTranspose(x, kernel, **how), op.MaxPool(x, outputs=2, **how)]
        how = {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1] * 4, "ceil_mode": 1}
        cases += [op.MaxPool(x, **how), op.AveragePool(x, **how), op.LpPool(x, **how)]
        cases += [op.AveragePool(x, count_include_pad=1, **how)]
        cases += [op.Pad(x, [0, 0, 2, 1, 0, 0, 1, 3], mode=mode) for mode in ("edge", "wrap")]
        volume = free(values[:, :, None], 0, 2, 3, 4)
        cases += [op.MaxPool(volume, kernel_shape=[3] * 3, pads=[1] * 6, strides=[2] * 3)]
        cases += [op.AveragePool(volume, kernel_shape=[3] * 3, pads=[1] * 6)]
    return cases


def resizing(sizes):
    """`sizes` are pairs of the input's size and the result's."""
    cases = []
    for before, after in sizes:
        ramps = np.add.outer(np.arange(before[0]) % 7, np.arange(before[1]) % 11 * 7)
        image = (ramps[None, None] + 100).astype(np.float32)
        for x in (fixed(image), free(image, 0, 2, 3)):
            for how in ("asymmetric", "half_pixel", "pytorch_half_pixel", "align_corners"):
                modes = [{"nearest_mode": n} for n in ("floor", "round_prefer_floor", "ceil")]
                for mode in [*modes, {"mode": "linear"}, {"mode": "cubic"}]:
                    settings = {"coordinate_transformation_mode": how, **mode}
                    cases.append(op.Resize(x, None, None, [1, 1, *after], **settings))
    return cases


def whole_factors():
    """Some frameworks multiply a position by the rounded reciprocal of the factor."""
    cases, image = [], _normal(1, 1, 3, 50)
    for factor in (3, 7, 41):
        scales = const([1, 1, 2, factor], np.float32)
        for x in (fixed(image), free(image, 0, 2, 3)):
            floor = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
            cases += [op.Resize(x, None, scales, **how) for how in ({}, floor, {"mode": "linear"})]
    return cases


def indexing():
    x, places = _normal(3, 4), np.array([[-1, 0], [2, -3]])
    x[0, 0], x[1, 2] = INF, -INF
    cases = [op.Gather(data, places) for data in (x, const(x))]
    cases += [op.Gather(x, given, axis=1) for given in (places, const(places), np.int64(-2), -1)]
    cases += [op.Gather(const(x), places.astype(np.int32)), op.GatherND(x, places)]
    cases += [op.GatherElements(x, fixed(places), axis=axis) for axis in (0, 1)]
    cases += [op.ScatterND(x, fixed(places), fixed(x[0, :2])), op.Expand(x[:1].copy(), [3, 4])]
    for how in ("none", "add", "mul", "max", "min"):
        cases.append(op.ScatterElements(x, fixed(places), fixed(x[1:, :2]), axis=1, reduction=how))
    cases += [op.OneHot(np.array([-1, 0, 4, 7, -9]), 5, const([-INF, 1], x))]
    for start, end, step in [(-9, 9, 2), (9, -9, -2), (2, 1, 1), (1, 2, -1), (-1, -(2**63), -1)]:
        cases.append(op.Slice(x, [start], [end], [0], [step]))
        cases.append(op.Slice(x, fixed([start]), fixed([end]), [0], [step]))
    cases += [op.Split(_normal(7, 2), num_outputs=3, outputs=3), op.Pad(x, [1] * 4, const(-INF, x))]
    cases += [op.Split(fixed(_normal(7, 2)), num_outputs=4, outputs=4)]
    for bounds in [(0, 1, 0.1), (0, 0.3, 0.1), (1, -1, -0.25), (1, 0, 1), (0, 0.6, 0.2)]:
        cases.append(op.Range(*map(np.float32, bounds)))
    return cases
