"""Which operators LiteRT's GPU delegate would leave to the CPU, by its published rules."""

from __future__ import annotations

from irconv.backends.tflite.four_axes import MOST_AXES, OF_MAPS, REDUCTIONS
from irconv.backends.tflite.program import Operator, Subgraph, codes
from irconv.backends.tflite.quantising import kinds

_BINARY = codes("""
    ADD DIV EQUAL FLOOR_MOD GREATER GREATER_EQUAL LESS LESS_EQUAL LOGICAL_AND MAXIMUM MINIMUM
    MUL NOT_EQUAL POW SUB
""")
# Their first operand is the data, and the rest must be constants.
_UNARY = REDUCTIONS | codes("""
    ABS AVERAGE_POOL_2D CAST COS CUMSUM DEPTH_TO_SPACE ELU EXP FLOOR GELU HARD_SWISH LEAKY_RELU
    LOG LOGISTIC MAX_POOL_2D MIRROR_PAD NEG PAD PADV2 QUANTIZE RELU RELU6 RELU_N1_TO_1 RESHAPE
    RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR SIGN SIN SLICE SOFTMAX SPACE_TO_DEPTH SQRT
    STRIDED_SLICE TANH TILE TRANSPOSE
""")
_TAKEN = _BINARY | _UNARY | set(kinds.PRODUCTS)
_TAKEN |= {"BATCH_MATMUL", "CONCATENATION", "DEQUANTIZE", "GATHER", "SELECT_V2"}
_CASTS = {("bool", "float32"), ("float32", "bool"), ("float32", "int32"), ("int32", "float32")}


def unsupported(main: Subgraph) -> list[dict[str, str]]:
    """Each such operator, with the source's node and the cause. A loop counts as one."""
    causes = ((operator, _cause(operator)) for operator in main.operators)
    return [{"operator": x.code, "node": x.node, "cause": cause} for x, cause in causes if cause]


def _cause(item: Operator) -> str | None:
    code, x, computed = item.code, item.inputs[0], [*item.operands, *item.outputs]
    if code not in _TAKEN:
        return "the delegate lacks this operator"
    if any(tensor.rank > MOST_AXES for tensor in (*item.inputs, *item.outputs)):
        return "a tensor has more than four axes"
    if code in OF_MAPS | {"MIRROR_PAD"} and x.rank < 3:
        return "the input has fewer than three axes"
    if code == "CAST":
        pair = x.dtype.name, item.outputs[0].dtype.name
        return None if pair in _CASTS else "it casts {} to {}".format(*pair)
    if code == "GATHER":
        if item.inputs[1].rank != 1 or item.inputs[1].dtype.name != "int32":
            return "the indices are not an int32 vector"
        computed = item.outputs
    for tensor in computed:
        if tensor.grid is None and tensor.dtype.name not in ("bool", "float32"):
            return f"it computes in {tensor.dtype.name}"
    if code == "DEQUANTIZE":
        return None
    if not item.operands:
        return "all its operands are constants"
    if code in _UNARY and item.operands != [x]:
        return "its sizes or axes are computed"
    if code == "TRANSPOSE_CONV" and x.contents is None:
        return "the size of its result is computed"
    if code == "DEPTHWISE_CONV_2D" and item.options["depthMultiplier"] != 1 and x.shape[3] != 1:
        return "it makes several channels from each"
    if code == "MUL" and x.rank == item.inputs[1].rank:
        pairs = [(a == 1, b == 1) for a, b in zip(x.shape, item.inputs[1].shape, strict=True)]
        if (True, False) in pairs and (False, True) in pairs:
            return "both operands broadcast"
    return None
