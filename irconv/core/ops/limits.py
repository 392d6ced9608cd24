"""Forms of operators that back ends turn down and that legalisation has a remedy for."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator

import onnx_ir as ir

from irconv.core import dtypes, provenance
from irconv.core.graph import (
    attribute,
    constant,
    dims,
    dtype,
    is_constant,
    is_never_negative,
    kind,
    loop_can_stop,
    made_by,
    operand,
    pad_pairs,
    present,
    rank,
    reduced_axes,
    required,
    scalar,
    slice_axes,
    slice_steps,
    static_shape,
)
from irconv.core.kinks import Kink
from irconv.core.ops import families, windows
from irconv.core.ops.operators import channels_first_dims, plain_kind
from irconv.core.ops.support import Limit, limit
from irconv.core.ops.windows import Spread, Window
from irconv.core.shapes.symbols import assuming, expression, may_be_empty

PRIMITIVE_DTYPES = frozenset(
    ["bool", "float16", "float32", "float64", "int8", "int16", "int32", "int64", "uint8"]
)
_SELECTING = {"Compress", "NonMaxSuppression", "NonZero", "Unique"}
_STEPS_TO_A_ROOT = 6
_KEEPING_ZEROS = {
    *("Abs", "AveragePool", "Cast", "Div", "GlobalAveragePool", "Mul", "Pow", "Transpose"),
    *("ReduceMean", "ReduceSum", *families.RESHAPES),
}
_PASSING_MASKS = {"Add", "Cast", "Div", "Expand", "Mul", "Transpose", "Where", *families.RESHAPES}


def attribute_outside(name: str, *allowed: object) -> Limit:
    """The attribute has none of the `allowed` values. The first is its default."""
    return Limit(
        f"{name} other than {' or '.join(map(str, allowed))}",
        lambda node: attribute(node, name, allowed[0]) not in allowed,
    )


def computed(description: str, *indices: int) -> Limit:
    """One of these inputs is present and not constant."""
    return Limit(
        f"computed {description}",
        lambda node: any(operand(node, i) and not is_constant(node.inputs[i]) for i in indices),
    )


def rank_outside(low: int, high: int) -> Limit:
    """The first input has fewer than `low` or more than `high` axes."""
    return Limit(
        f"a rank outside {low} to {high}", lambda node: not low <= rank(required(node)) <= high
    )


class DtypeLimit(Limit):
    """The target has no kernel for these dtypes. The remedy is to compute in a wider one."""

    def __init__(self, names: Iterable[str]) -> None:
        lacking = sorted(names)
        super().__init__(
            f"{', '.join(lacking)} data", lambda node: dtype(_data(node)).name in lacking
        )


def _data(node: ir.Node) -> ir.Value:
    return required(node, 1 if kind(node) == "Where" else 0)


INTEGERS = DtypeLimit(filter(dtypes.is_integer, PRIMITIVE_DTYPES))
SMALL_INTEGERS = DtypeLimit(["int8", "int16", "uint8"])
BOOLEANS = DtypeLimit(["bool"])
HALVES = DtypeLimit(["bfloat16", "float16"])
DOUBLES = DtypeLimit(["float64"])

VARIADIC = Limit("other than two inputs", lambda node: len(node.inputs) != 2)
MIXED_DTYPES = Limit(
    "inputs of different dtypes", lambda node: len({value.dtype for value in present(node)}) > 1
)
NEGATIVE_PADS = Limit(
    "negative pads", lambda node: any(min(pair) < 0 for pair in pad_pairs(node) or ())
)
TRAINED_FILL = Limit(
    "a fill that needs a gradient", lambda node: provenance.is_trained(operand(node, 2))
)
COMPUTED_PADS = Limit("computed pads", lambda node: pad_pairs(node) is None)
FREE_KERNEL = Limit("a kernel of free size", lambda node: not windows.has_fixed_kernel(node))
DILATION = Limit("dilation", lambda node: max(attribute(node, "dilations") or [1]) > 1)
GROUPS = Limit("groups", lambda node: attribute(node, "group", 1) > 1)
GROUPS_IN_3D = Limit(
    "groups in three dimensions", lambda node: GROUPS.applies(node) and rank(required(node)) == 5
)
EMPTY = Limit("an empty input", lambda node: 0 in dims(required(node)))
EMPTIED = Limit(
    "an input that the data may leave empty", lambda node: bool(emptied_axes(required(node)))
)
SCALAR = Limit("a scalar input", lambda node: rank(required(node)) == 0)
EVEN_SIZE = Limit("an even size", lambda node: attribute(node, "size") % 2 == 0)
FREE_DEPTH = Limit(
    "index tuples of free length", lambda node: not isinstance(dims(required(node, 1))[-1], int)
)
DEPTH_FIRST = Limit("the channel order DCR", lambda node: attribute(node, "mode", "DCR") == "DCR")
DEPTH_LAST = Limit("the channel order CRD", lambda node: not DEPTH_FIRST.applies(node))
SINGLE_PIXEL_BLOCKS = Limit("blocks of one pixel", lambda node: attribute(node, "blocksize") == 1)


@limit("computed axes or steps")
def COMPUTED_AXES(node: ir.Node) -> bool:
    """Of a Reduce*, Squeeze, Unsqueeze, CumSum, Slice or Pad."""
    if kind(node) == "Slice":
        return slice_axes(node) is None or slice_steps(node) is None
    axes = operand(node, 3 if kind(node) == "Pad" else 1)
    return axes is not None and not is_constant(axes) and static_shape(axes) != (0,)


@limit("integers and an exponent that may be negative")
def NEGATIVE_POWERS(node: ir.Node) -> bool:
    if kind(node) != "Pow" or not dtypes.is_signed(dtype(required(node))):
        return False
    known = constant(exponent := required(node, 1))
    return not is_never_negative(exponent) if known is None else bool((known < 0).any())


@limit("an integer fill that float64 may not hold")
def WIDE_FILL(node: ir.Node) -> bool:
    fill = operand(node, 2)
    if fill is None or dtype(fill).name != "int64" or 0 in dims(fill):
        return False
    return scalar(fill) is None or abs(scalar(fill)) > 2**53


@limit("int64 data, whose remainder would be taken in float64")
def WIDE_REMAINDERS(node: ir.Node) -> bool:
    return dtype(required(node)).name == "int64" and _depends_on_data(required(node))


@limit("a fill that is computed or trained")
def COMPUTED_FILL(node: ir.Node) -> bool:
    fill = operand(node, 2)
    return fill is not None and constant(fill) is None


@limit("padding that is neither 'same' nor 'valid'")
def EXPLICIT_PADS(node: ir.Node) -> bool:
    if plain_kind(node) == "ConvTranspose":
        spread = Spread.of(node)
        return spread.is_padded and not spread.is_same
    window = Window.of(node)
    if window.is_same:
        return window.is_padded and bool(attribute(node, "count_include_pad"))
    return window.reach != ((0, 0),) * window.rank


@limit("padding that differs between the two ends of an axis")
def UNEVEN_PADS(node: ir.Node) -> bool:
    if plain_kind(node) == "ConvTranspose":
        spread = Spread.of(node)
        return spread.crops is None or not all(
            before >= 0 and 0 <= before - after < stride
            for (before, after), stride in zip(spread.crops, spread.strides, strict=True)
        )
    pads = Window.of(node).pads
    return pads is None or any(before != after for before, after in pads)


@limit("padding that differs between the two ends of an axis, other than 'same' with no stride")
def UNEVEN_BUT_NOT_SAME(node: ir.Node) -> bool:
    window = Window.of(node)
    return UNEVEN_PADS.applies(node) and (window.is_strided or not window.is_same)


@limit("padding of more than half the kernel")
def WIDE_PADS(node: ir.Node) -> bool:
    window = Window.of(node)
    return any(
        max(pair) > k // 2 for pair, k in zip(window.pads or (), window.kernel, strict=False)
    )


@limit("both stride and dilation")
def STRIDE_WITH_DILATION(node: ir.Node) -> bool:
    window = Window.of(node)
    return window.is_strided and window.is_dilated


@limit("groups and unequal strides")
def GROUPS_WITH_UNEQUAL_STRIDES(node: ir.Node) -> bool:
    return GROUPS.applies(node) and len(set(Window.of(node).strides)) > 1


@limit("a stride longer than the kernel")
def STRIDE_PAST_KERNEL(node: ir.Node) -> bool:
    spread = Spread.of(node)
    return any(stride > span for stride, span in zip(spread.strides, spread.spans, strict=True))


def emptied_axes(x: ir.Value) -> list[int]:
    """The axes that a selection by the data may leave empty, as when nothing is detected."""
    unsure = [
        axis
        for axis, size in enumerate(dims(x))
        if may_be_empty(size) and not assuming(expression(size), nonnegative=True).is_positive
    ]
    steps = _ancestors(x, lambda step: True)
    return unsure if unsure and any(kind(step) in _SELECTING for step in steps) else []


@limit("an axis that the data may leave empty")
def EMPTIED_AXIS(node: ir.Node) -> bool:
    return not set(emptied_axes(required(node))).isdisjoint(reduced_axes(node) or ())


@limit("parts of computed or free sizes")
def COMPUTED_PARTS(node: ir.Node) -> bool:
    return not all(isinstance(dims(part)[attribute(node, "axis", 0)], int) for part in node.outputs)


@limit("a count of channels that is not fixed")
def FREE_CHANNELS(node: ir.Node) -> bool:
    return not isinstance(channels_first_dims(node, required(node))[1], int)


COMPUTED_WEIGHTS = computed("weights", 1, 2, 3, 4)
MEAN_REDUCTION = attribute_outside("reduction", "none", "add", "mul", "max", "min")
FEATURE_MAP_RANK = rank_outside(3, 5)
IMAGE_RANK = rank_outside(4, 4)


@limit("a result that is then multiplied by a number")
def SCALED_AFTERWARDS(node: ir.Node) -> bool:
    """TensorFlow merges that number with a hard swish's 1/6.

    If the product is still near 1/6, its oneDNN fusion takes it for that, and so drops the number.
    """
    pending = list(node.successors())
    while pending:
        reader = pending.pop()
        if kind(reader) in ("Div", "Mul") and any(scalar(v) is not None for v in reader.inputs):
            return True
        if kind(reader) in ("Dropout", "Identity", "Transpose", *families.RESHAPES):
            pending += reader.successors()
    return False


@limit("a slope other than 1/6 or an offset other than 1/2")
def UNUSUAL_SLOPE(node: ir.Node) -> bool:
    """ONNX's HardSigmoid has the slope 0.2 by default, and the frameworks' has 1/6."""
    return abs(attribute(node, "alpha", 0.2) - 1 / 6) > 1e-6 or attribute(node, "beta", 0.5) != 0.5


@limit("a gain or a shift that broadcasts")
def BROADCAST_GAIN(node: ir.Node) -> bool:
    normalised = dims(required(node))[attribute(node, "axis", -1) :]
    return any(static_shape(value) != normalised for value in present(node)[1:])


@limit("bounds that are computed, absent or crossed")
def UNUSUAL_BOUNDS(node: ir.Node) -> bool:
    low, high = scalar(operand(node, 1)), scalar(operand(node, 2))
    return low is None or high is None or low > high


@limit("a gradient that is shared at a tie")
def SHARED_TIES(node: ir.Node) -> bool:
    return kind(node) in ("Max", "Min") and provenance.kink(node) is Kink.SHARED


@limit("a gradient that goes to the first of equal elements")
def FIRST_EXTREME(node: ir.Node) -> bool:
    return provenance.kink(node) is Kink.FIRST and bool(reduced_axes(node))


@limit("a gradient where the dividend is 0")
def SLOPE_AT_ZERO(node: ir.Node) -> bool:
    return bool(attribute(node, "fmod")) and provenance.kink(node) is Kink.FIRST


@limit("a gradient where base and exponent may both be 0")
def ZERO_TO_ZERO(node: ir.Node) -> bool:
    if kind(node) != "Pow" or provenance.kink(node) is not Kink.FIRST:
        return False
    return not any(known is not None and known.all() for known in map(constant, node.inputs))


@limit("a gradient at 0 where a root follows")
def ROOT_AFTERWARDS(node: ir.Node) -> bool:
    """The root's slope is infinite there. PyTorch's ReLU drops that, and TensorFlow's gives NaN."""
    level = {node} if kind(node) == "Relu" and provenance.kink(node) is Kink.FLAT else set()
    for _ in range(_STEPS_TO_A_ROOT):
        readers = {reader for step in level for reader in step.successors()}
        if any(map(_is_root, readers)):
            return True
        level = {reader for reader in readers if kind(reader) in _KEEPING_ZEROS}
    return False


def _is_root(node: ir.Node) -> bool:
    if kind(node) == "Pow":
        return (scalar(node.inputs[1]) or 0) < 1
    return kind(node) == "Sqrt"


def is_relu6(clip: ir.Node) -> bool:
    """Whether a Clip is ReLU6, which passes no gradient on at its bounds."""
    bounds = [scalar(bound) for bound in clip.inputs[1:]]
    return bounds == [0, 6] and provenance.kink(clip) in (None, Kink.FLAT)


@limit("a reflection that is computed or longer than the data")
def LONG_REFLECTION(node: ir.Node) -> bool:
    if attribute(node, "mode") != "reflect":
        return False
    if (pairs := pad_pairs(node)) is None or rank(required(node)) > 5:
        return True
    sized = zip(dims(required(node)), pairs, strict=True)
    return any(isinstance(size, int) and max(pair) >= size for size, pair in sized)


@limit("a single iteration")
def SINGLE_TRIP(node: ir.Node) -> bool:
    """Delegates take the body of such a Loop, but not the Loop."""
    return scalar(operand(node, 0)) == 1 and not loop_can_stop(node)


@limit("quantisers inside it")
def INNER_QUANTISERS(node: ir.Node) -> bool:
    """A layer of a quantised network, for a target whose integer kernels may round differently."""
    is_layer = kind(node) in ("QLinearConv", "QLinearMatMul")
    if not is_layer or not all(map(is_constant, present(node)[1:])):
        return False
    return all(scalar(node.inputs[i]) is not None for i in (1, 2, 6, 7)) and (
        required(node).producer() is not None or bool(node.successors())
    )


HEADS_FIRST = Limit("the heads before the length", lambda node: not attribute(node, "length_first"))
FULLY_MASKED_ROWS = Limit(
    "a mask that may hide every key", lambda node: attribute(node, "fully_masked_rows")
)
NAN_ROWS = Limit(
    "NaN where no key is seen", lambda node: attribute(node, "fully_masked_rows") == "nan"
)


@limit("gradients in a row that a finite mask may cover")
def ABSORBED_ROWS(node: ir.Node) -> bool:
    """PyTorch's fused kernel gives each key of such a row the gradient of all of them."""
    return provenance.kink(node) is Kink.SHARED


@limit("a mask of -inf that the data may put over a whole row")
def MASKED_ROWS(node: ir.Node) -> bool:
    """Such a row's Softmax is NaN, but oneDNN gives zeros. A model may replace the NaN itself."""
    shares = node.outputs[0]
    fills = (reader for reader in shares.consumers() if kind(reader) == "Where")
    if any(made_by(required(fill), "IsNaN") and scalar(fill.inputs[1]) == 0 for fill in fills):
        return False
    return any(
        kind(step) == "Where"
        and -math.inf in map(scalar, step.inputs[1:])
        and _depends_on_data(required(step))
        for step in _ancestors(required(node), lambda step: kind(step) in _PASSING_MASKS)
    )


def _ancestors(x: ir.Value, is_followed: Callable[[ir.Node], bool]) -> Iterator[ir.Node]:
    pending, seen = [x.producer()], set()
    while pending:
        if (node := pending.pop()) is not None and node not in seen and is_followed(node):
            seen.add(node)
            yield node
            pending += [value.producer() for value in present(node)]


def _depends_on_data(x: ir.Value) -> bool:
    steps = _ancestors(x, lambda step: kind(step) != "Shape")
    return x.is_graph_input() or any(v.is_graph_input() for step in steps for v in present(step))


# What TensorFlow's kernels lack on a CPU, with or without oneDNN. Keras runs on them too.
CHANNELS_LAST_CONV = (
    FEATURE_MAP_RANK,
    FREE_KERNEL,
    HALVES,
    GROUPS_IN_3D,
    STRIDE_WITH_DILATION,
    GROUPS_WITH_UNEQUAL_STRIDES,
    EXPLICIT_PADS,
)
CHANNELS_LAST_CONV_TRANSPOSE = (
    FEATURE_MAP_RANK,
    FREE_KERNEL,
    HALVES,
    DILATION,
    STRIDE_PAST_KERNEL,
    GROUPS,
    EXPLICIT_PADS,
)
CHANNELS_LAST_POOL = (FEATURE_MAP_RANK, DILATION, INTEGERS, HALVES, DOUBLES, EXPLICIT_PADS)


@limit("groups of several channels and computed weights")
def GROUPS_WITH_COMPUTED_WEIGHTS(node: ir.Node) -> bool:
    return (
        GROUPS.applies(node) and COMPUTED_WEIGHTS.applies(node) and dims(required(node, 1))[1] != 1
    )
