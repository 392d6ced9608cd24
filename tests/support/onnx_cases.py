"""ONNX operators on hard values, as families of one-line graphs that share their inputs.

In a line, `y` is the result and `t`, `u` and `v` are steps. `{3}` and `{1,2}` are constants of the
family's dtype, `@0` and `@[0,1]` are int64, and `%[1,2]` is float32.
"""

import functools
import itertools
import re
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import onnx
from helpers import parse

FLOATS = ["float32", "float64", "float16"]
INTEGERS = ["int64", "int32", "int8", "uint8"]
INF = np.inf
_CONSTANT = re.compile(r"\{([^ }]+)\}|@\[(.*?)\]|@(-?\d+)|%\[(.*?)\]")


@dataclass
class Family:
    dtype: str
    shapes: dict[str, str]  # of the inputs
    feeds: list[dict[str, np.ndarray]]
    lines: list[str]
    # The right result of a line for which both references take integers through floats.
    exact: dict[str, Callable[..., np.ndarray]] = field(default_factory=dict)


def model_of(family, numbers):
    """One graph with an output for each of these lines."""
    constants = []

    def constant(match):
        dtype = [family.dtype, "int64", "int64", "float32"][match.lastindex - 1]
        values = np.array(match[match.lastindex].split(",")).astype(dtype)
        is_scalar = match.lastindex in (1, 3) and values.size == 1
        name = f"k{len(constants)}"
        constants.append(onnx.numpy_helper.from_array(values[0] if is_scalar else values, name))
        return name

    lines = (re.sub(r"(?<![\w\"])([abctuvy])\b", rf"\1_{n}", family.lines[n]) for n in numbers)
    element = {"float32": "float", "float64": "double"}.get(family.dtype, family.dtype)
    inputs = ", ".join(f"{element}[{shape}] {name}" for name, shape in family.shapes.items())
    outputs = ", ".join(f"y_{n}" for n in numbers)
    model = parse(f"({inputs}) => ({outputs}) {{ {_CONSTANT.sub(constant, ' '.join(lines))} }}")
    model.graph.initializer.extend(constants)
    return model


def hard(dtype):
    """Zeros, signs, halves, the ends of the range, and integers that floats round."""
    if dtype in FLOATS:
        sizes = [0, 1e-3, 0.25, 0.5, 1, 1.5, 2.5, 3, 7, 20, 100, 3e4, INF]
        sizes += [] if dtype == "float16" else [1e-8, 1e5]
        return np.array([*sizes, *(-float(size) for size in sizes)], dtype)
    top = np.iinfo(dtype).max
    sizes = [0, 1, 2, 7, 100, 2**24 + 1, 2**31 + 5, 2**53 + 1, 2**53 + 2, 2**62 + 3, top]
    signs = [1] if dtype == "uint8" else [1, -1]
    return np.array(sorted({sign * n for n in sizes for sign in signs if n <= top}), dtype)


def drawn(values, *shape):
    return np.random.default_rng(sum(shape)).choice(values, shape)


def normal(dtype, *shape):
    return np.random.default_rng(sum(shape)).normal(size=shape).astype(dtype)


def unary(dtype):
    names = "Abs Sign"
    lines = [f"y = Cast <to = {to}> (x)" for to in (1, 9, 10, 11)]
    lines += ["y = Clip(x, {0}, {6})", "y = Clip(x, {1})", "y = Clip(x, , {3})"]
    pairs = "Add Sub Mul Div Max Min Less Equal"
    lines += [f"y = {name}(x, {{3}})" for name in pairs.split()]
    lines += ["y = Sub({3}, x)", "t = Less(x, {2})  y = Where(t, {5}, x)"]
    lines += ["y = Mod <fmod = 1> (x, {3})", "t = Less(x, {2})  y = Where(t, {5}, {1})"]
    if dtype in FLOATS:
        names += """ Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Elu Erf Exp Floor
            HardSigmoid HardSwish IsInf IsNaN LeakyRelu Log Mish Neg Reciprocal Relu Round Selu
            Shrink Sigmoid Sin Sinh Softplus Softsign Sqrt Tan Tanh ThresholdedRelu"""
        names += " Celu" if dtype == "float32" else ""
        lines += [f"y = Pow(x, {{{n}}})" for n in (2, 3, -1, 0, 1, 1.5)]
        # Frameworks take a root for these, which differs from C's pow at -0.0 and -inf.
        lines += [f"t = Abs(x)  y = Pow(t, {{{n}}})" for n in (0.5, -0.5)]
        lines += ["y = Pow({2}, x)", "y = Div({3}, x)", "y = Pow(x, @3)", "y = PRelu(x, {0.25})"]
        for form in ("none", "tanh"):
            lines += [f't = Clip(x, {{-6e4}}, {{6e4}})  y = Gelu <approximate = "{form}"> (t)']
        lines += ["t = Sigmoid(x)  y = Mul(x, t)"]
        lines += [f"y = {name} <alpha = 2.0> (x)" for name in ("Elu", "LeakyRelu", "Selu")]
        lines += ["y = HardSigmoid <alpha = 0.16666667> (x)", "y = IsInf <detect_negative = 0> (x)"]
        lines += [f"t = Clip(x, {{-100}}, {{100}})  y = Cast <to = {to}> (t)" for to in (3, 6, 7)]
    else:
        names += " BitwiseNot" if dtype == "uint8" else " BitwiseNot Neg Relu"
        lines += [f"y = Cast <to = {to}> (x)" for to in (2, 3, 6, 7)]
        lines += ["y = Mod(x, {7})", "y = BitwiseAnd(x, {7})"]
    if dtype in ("int64", "int32"):
        big = f"{{{2**53 + 1 if dtype == 'int64' else 2**24 + 1}}}"
        pairs = "Add Sub Mul Div Mod Max Min Less GreaterOrEqual Equal BitwiseXor"
        lines += [f"y = {name}(x, {big})" for name in pairs.split()]
        lines += [f"y = Clip(x, {{0}}, {big})", "y = Div(x, {-7})", "y = Mod(x, {-7})"]
        lines += [f"t = Less(x, {{2}})  y = Where(t, {big}, {other})" for other in ("x", "{1}")]
        lines += [f"y = Pad(x, @[0,1,0,1], {big})", f"y = Sub({big}, x)", "y = PRelu(x, {3})"]
        lines += ["y = Pow(x, {1})", "t = Mod(x, {46000})  y = Pow(t, {2})"]
        lines += [f"t = Shape(x)  y = ConstantOfShape <value = {dtype}[1] {big[0]} {big[1:]}> (t)"]
    lines += [f"y = {name}(x)" for name in names.split()]
    values = hard(dtype)
    return Family(dtype, {"x": "N,L"}, [{"x": values[None]}, {"x": values[:1, None]}], lines)


def binary(dtype):
    names = "Add Sub Mul Max Min Less LessOrEqual Greater GreaterOrEqual Equal"
    names += " Div Pow Mean Sum" if dtype in FLOATS else " BitwiseAnd BitwiseOr BitwiseXor"
    lines = [f"y = {name}(x, z)" for name in names.split()]
    lines += ["t = Less(x, z)  y = Where(t, x, z)", "y = Max(x, z, x)"]
    lines += ["y = Mod <fmod = 1> (x, d)"]
    lines += [] if dtype in FLOATS else ["y = Div(x, d)", "y = Mod(x, d)"]
    x, z = np.array(list(itertools.product(hard(dtype), repeat=2)), dtype).T[:, None]
    feed = {"x": x, "z": z, "d": np.where(z == 0, 3, z).astype(dtype)}
    return Family(dtype, dict.fromkeys(feed, "N,L"), [feed], lines)


def rows(dtype):
    """Reductions and what else works along an axis, with ties and rows that are masked whole."""
    names = "ReduceMax ReduceMin ReduceSum ReduceMean ReduceProd ReduceL1"
    along = "ArgMax ArgMin"
    if dtype in FLOATS:
        names += " ReduceSumSquare ReduceL2 ReduceLogSum ReduceLogSumExp"
        along += " Hardmax LpNormalization"
    elif dtype not in ("int64", "int32"):
        names = "ReduceMax ReduceMin"
    lines = [f"y = {name}(x, @[{axes}])" for name in names.split() for axes in ("1", "2", "0,2")]
    lines += [f"y = {name} <axis = {axis}> (x)" for name in along.split() for axis in (1, 2)]
    lines += ["t = Flatten(x)  y = ArgMax <axis = 1, keepdims = 0> (t)"]
    lines += ["y = ArgMax <axis = 2, select_last_index = 1> (x)"]
    for name in ("Softmax", "LogSoftmax") if dtype in FLOATS else ():
        masked = "t = Less(x, {1})  u = Min(x, {100})  v = Where(t, {-inf}, u)"
        lines += [f"{masked}  y = {name} <axis = {axis}> (v)" for axis in (1, 2)]
    for results, largest in itertools.product(("y, t", "t, y"), (0, 1)):
        lines += [f"{results} = TopK <largest = {largest}> (x, @[3])"]
    if dtype not in ("int8", "uint8"):
        lines += ["y = CumSum(x, @1)", "y = CumSum <exclusive = 1, reverse = 1> (x, @2)"]
    values = hard(dtype)
    if dtype in FLOATS:
        masked = np.where(normal(dtype, 2, 3, 5) > 0, -INF, 1).astype(dtype)
        masked[0, 0] = masked[1, :, 1] = -INF
        ties = drawn(
            np.array([0, -0.0, *([2, -2] if dtype == "float16" else [100, -100]), 1], dtype),
            3,
            4,
            5,
        )
        samples = [masked, ties, drawn(np.array([INF, 2], dtype), 2, 2, 5), normal(dtype, 1, 1, 5)]
    else:
        near = np.array([0, 1, 2, 3], dtype) + np.iinfo(dtype).max // 64
        signed = near[:, None] * np.array([1] if dtype == "uint8" else [1, -1], dtype)
        samples = [
            drawn(near, 2, 3, 5),
            drawn(signed.ravel(), 3, 2, 5),
            drawn(values, 1, 1, 5) // 8,
        ]
    means = {
        f"y = ReduceMean(x, @[{','.join(map(str, axes))}])": functools.partial(
            whole_mean, axes=axes
        )
        for axes in ([] if dtype in FLOATS else [(1,), (2,), (0, 2)])
    }
    return Family(dtype, {"x": "N,L,5"}, [{"x": x} for x in samples], lines, means)


def whole_mean(x, axes):
    total = x.sum(axes, np.int64, keepdims=True)
    return (np.sign(total) * (abs(total) // (x.size // total.size))).astype(x.dtype)


def moves(dtype):
    """Operators that only move elements, and so must keep every bit."""
    exact = {
        "y = Resize(x, , %[1,1,2,2])": lambda x: x.repeat(2, 2).repeat(2, 3),
        "y = Resize(x, , %[1,1,1,0.75])": lambda x: x[..., [0, 1, 3]],
    }
    lines = [
        *(f'y = Pad <mode = "{mode}"> (x, @[0,0,2,1,0,0,1,3])' for mode in ("edge", "wrap")),
        'y = Pad <mode = "reflect"> (x, @[0,0,0,1,0,0,0,3])',
        "y = Pad(x, @[0,0,2,-1,0,0,1,3], {5})",
        "y = Pad(x, @[0,1,2,0,0,1,1,0])",
        "y = Gather <axis = 3> (x, @[-1,0,2])",
        "y = Gather <axis = 2> (x, @-1)",
        "t = ArgMax <axis = 3> (x)  u = Sub(t, @4)  y = GatherElements <axis = 3> (x, u)",
        "t = Reshape(@[0,-1,-1,2], @[2,2])  y = GatherND(x, t)",
        "y = Slice(x, @[-1], @[-99], @[2], @[-2])",
        "y = Slice(x, @[-9], @[9], @[2], @[3])",
        "y = Tile(x, @[1,2,1,2])",
        "y = Expand(x, @[2,1,1,1,1])",
        "t = Gather(x, @[0])  u = Shape(x)  y = Expand(t, u)",
        "y = Concat <axis = 1> (x, x)",
        "t, y = Split <axis = 3> (x, @[1,3])",
        "y = Trilu(x, @1)",
        "y = Trilu <upper = 0> (x)",
        "y = Flatten <axis = 2> (x)",
        "y = Transpose <perm = [3,1,0,2]> (x)",
        'y = DepthToSpace <blocksize = 2, mode = "CRD"> (x)',
        "y = DepthToSpace <blocksize = 2> (x)",
        "y = NonZero(x)",
        "y = Unique(x)",
        "t = Greater(x, {1})  u = Reshape(t, @[-1])  y = Compress(x, u)",
        *exact,
        "t = Cast <to = 7> (x)  u = Clip(t, @-5, @5)  y = OneHot(u, @3, {2,7})",
    ]
    lines += ["t = Reshape(@[0,0], @[2,1])  u = Gather(x, @[-1,-1])  y = ScatterND(x, t, u)"]
    for how in ("none", "add", "mul", "max", "min"):
        if how in ("none", "max", "min") or dtype != "float16":
            lines += [
                "t = Reshape(@[-1], @[1,1])  u = Gather(x, @[0])"
                f'  y = ScatterND <reduction = "{how}"> (x, t, u)',
                "t = ArgMin <axis = 3> (x)  u = Gather <axis = 3> (x, @[0])"
                f'  y = ScatterElements <axis = 3, reduction = "{how}"> (x, t, u)',
            ]
    feeds = [{"x": drawn(hard(dtype), n, 4, h, 4)} for n, h in ((2, 3), (1, 1))]
    return Family(dtype, {"x": "N,4,H,4"}, feeds, lines, exact)


def products(dtype):
    lines = ["y = MatMul(x, z)", "y = MatMul(x, {3,-1,1})", "y = Gemm(x, z, {1,2})"]
    lines += ["t = Reshape({3,-1,1,0,1,2}, @[3,2])  y = MatMul(x, t)"]
    for equation in ("ij,jk->ik", "ij,jk", "...j,jk->k...", "ij,jk->"):
        lines += [f'y = Einsum <equation = "{equation}"> (x, z)']
    exact = {lines[2]: lambda x, z: x @ z + np.array([1, 2], dtype)}
    large = 100 if dtype in FLOATS else np.iinfo(dtype).max // 64
    values = np.array([0, 1, -1, large, large + 1, -large - 2], dtype)
    feeds = [
        {"x": drawn(values, n, 3), "z": np.array([[1, 2], [-1, 0], [3, 1]], dtype)} for n in (1, 4)
    ]
    return Family(dtype, {"x": "N,3", "z": "3,2"}, feeds, lines, exact)


def windows(dtype):
    """Pools, resizing and norms at sizes that do not divide, and at size 1."""
    lines = []
    for name, strides, settings in itertools.product(
        ("MaxPool", "AveragePool", "LpPool"),
        ("[1,1]", "[2,3]"),
        (
            "pads = [1,1,1,1]",
            "pads = [1,1,1,1], ceil_mode = 1",
            "pads = [0,2,2,0]",
            'auto_pad = "SAME_UPPER"',
            'auto_pad = "SAME_LOWER"',
        ),
    ):
        lines += [f"y = {name} <kernel_shape = [3,3], strides = {strides}, {settings}> (x)"]
        if name == "AveragePool":
            lines += [lines[-1].replace(">", ", count_include_pad = 1>")]
    for mode, how, size in itertools.product(
        ("nearest", "linear", "cubic"),
        ("half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners"),
        (", %[1,1,2,2]", ", %[1,1,3,1.7]", ", , t"),
    ):
        settings = f'mode = "{mode}", coordinate_transformation_mode = "{how}"'
        sized = "u = Shape <end = 2> (x)  t = Concat <axis = 0> (u, @[7,1])" if "t" in size else ""
        lines += [f"{sized}  y = Resize <{settings}> (x, {size})"]
    affine = "{1,2,3,4}, {0,1,0,-1}"
    twice = "t = Neg(x)  u = Concat <axis = 3> (x, t)"  # PyTorch raises on a single pixel
    lines += [f"{twice}  y = InstanceNormalization(u, {affine})", "y = LRN <size = 3> (x)"]
    for n in (1, 2, 4):
        lines += [f"{twice}  y = GroupNormalization <num_groups = {n}> (u, {affine})"]
    lines += [f"y = BatchNormalization(x, {affine}, {{1,0,-1,9}}, {{0,1,2,3}})"]
    lines += [f"t = Transpose <perm = [0,2,3,1]> (x)  y = LayerNormalization(t, {affine})"]
    lines += [f"y = {name}(x)" for name in ("GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool")]
    samples = [
        normal(dtype, 2, 4, 7, 10) - 5,
        normal(dtype, 1, 4, 1, 1),
        normal(dtype, 1, 4, 2, 41),
    ]
    samples += [np.zeros((1, 4, 3, 3), dtype)]
    return Family(dtype, {"x": "N,4,H,W"}, [{"x": x} for x in samples], lines)


def masked_windows(dtype):
    """The lowest value must win over the padding."""
    lines = [line for line in windows(dtype).lines if "MaxPool" in line]
    lowest = -INF if dtype in FLOATS else np.iinfo(dtype).min
    x = drawn(np.array([lowest] * 9 + [1], dtype), 1, 4, 7, 10)
    return Family(dtype, {"x": "N,4,H,W"}, [{"x": x}], lines[: None if dtype in FLOATS else -1])


def ranges(dtype, with_empty=False):
    lines = ["y = Range(a, b, c)", "y = Range(a, b, {3})", "y = Range(b, a, {-2})"]
    lines = [f"a = Gather(x, @0)  b = Gather(x, @1)  c = Gather(x, @2)  {line}" for line in lines]
    far = 100 if dtype in FLOATS else np.iinfo(dtype).max // 2
    bounds = [(0, 7, 2), (far, far + 7, 1), (-far, 9 - far, 4)]
    bounds += [(5, 5, 1), (5, 0, 1), (7, -3, -4)] if with_empty else []
    return Family(dtype, {"x": "3"}, [{"x": np.array(x, dtype)} for x in bounds], lines)


def empty_ranges(dtype):
    return ranges(dtype, with_empty=True)


FAMILIES = {
    f"{make.__name__}-{dtype}": (make, dtype)
    for make, dtypes in [
        (unary, FLOATS + INTEGERS),
        (binary, FLOATS + INTEGERS),
        (rows, FLOATS + INTEGERS),
        (moves, FLOATS + INTEGERS),
        (products, ["float32", "float64", "int64", "int32"]),
        (windows, ["float32"]),
        (masked_windows, ["float32", "int8"]),
        (ranges, ["float32", "int64", "int32"]),
        (empty_ranges, ["float32", "int64"]),
    ]
    for dtype in dtypes
}
