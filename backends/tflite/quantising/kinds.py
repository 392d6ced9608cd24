"""How LiteRT's integer kernels treat the grids of their operands."""

from __future__ import annotations

from irconv.backends.tflite.program import FLOAT, Grid, Operator, Tensor, codes
from irconv.backends.tflite.quantising.grids import INT8

MOST_GAIN = 256  # of a kernel, from the steps of its input to those of its result

# Layers with weights, each with the axis of its kernel's output channels.
PRODUCTS = {"CONV_2D": 0, "DEPTHWISE_CONV_2D": 3, "FULLY_CONNECTED": 0, "TRANSPOSE_CONV": 0}
# Their results may be on any grid.
RESCALING = codes("""
    ADD BATCH_MATMUL HARD_SWISH LEAKY_RELU MEAN MUL RELU RELU6 RELU_N1_TO_1 SUB
""")
# Their results have a grid of their own.
FIXED = {
    "LOGISTIC": Grid(INT8, (1 / 256,), -128),
    "SOFTMAX": Grid(INT8, (1 / 256,), -128),
    "TANH": Grid(INT8, (1 / 128,), 0),
}
# They round to the grid of their input.
AVERAGING = frozenset(["AVERAGE_POOL_2D", "RESIZE_BILINEAR"])
# They keep the grid of their input, and lose nothing.
MOVING = codes("""
    CONCATENATION DEPTH_TO_SPACE EXPAND_DIMS GATHER MAX_POOL_2D MIRROR_PAD PAD PADV2 RESHAPE
    RESIZE_NEAREST_NEIGHBOR SLICE SPACE_TO_DEPTH SQUEEZE STRIDED_SLICE TILE TRANSPOSE
""")


def floats(operator: Operator) -> list[Tensor]:
    """The float inputs that are computed."""
    return [x for x in operator.operands if x.dtype == FLOAT]


def has_integer_kernel(operator: Operator) -> bool:
    """Whether the operator computes on floats, and could do so on integers."""
    if operator.outputs[0].dtype != FLOAT or not floats(operator):
        return False
    if operator.code in PRODUCTS:
        return operator.inputs[1].contents is not None and operator.inputs[-1].contents is not None
    return operator.code in RESCALING | AVERAGING or operator.code in FIXED
