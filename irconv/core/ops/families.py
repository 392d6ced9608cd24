"""Groups of operators that passes treat alike."""

from __future__ import annotations

from irconv.core.ops import operators


def _group(names: str) -> frozenset[str]:
    return frozenset(names.split())


def _own(family: operators.Family) -> frozenset[str]:
    return frozenset(name for name, item in operators.DEFINITIONS.items() if item.family == family)


# Elementwise, with one input.
UNARY = _own("unary") | _group("""
    Abs Acos Acosh Asin Asinh Atan Atanh BitwiseNot Cast Ceil Celu Cos Cosh Elu Erf Exp Floor Gelu
    HardSigmoid HardSwish Identity IsInf IsNaN LeakyRelu Log Mish Neg Not Reciprocal Relu Round Selu
    Shrink Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Swish Tan Tanh ThresholdedRelu
""")
COMPARISONS = _group("Equal Greater GreaterOrEqual Less LessOrEqual")
# Elementwise, with operands that broadcast against each other.
BROADCASTING = (
    COMPARISONS
    | _own("broadcasting")
    | _group("""
    Add And BitShift BitwiseAnd BitwiseOr BitwiseXor Div Max Mean Min Mod Mul Or Pow PRelu Sub Sum
    Where Xor
""")
)
ELEMENTWISE = UNARY | BROADCASTING | {"Clip"}

REDUCTIONS = _group("""
    ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd
    ReduceSum ReduceSumSquare
""")
# The same elements in the same order, in another shape.
RESHAPES = _group("Flatten Reshape Squeeze Unsqueeze")

CONVOLUTIONS = _group("Conv ConvInteger ConvTranspose DeformConv QLinearConv")
POOLS = _group("AveragePool GlobalAveragePool GlobalLpPool GlobalMaxPool LpPool MaxPool MaxUnpool")
# Operators that read axis 1 as channels and have a channels-last twin.
SPATIAL = _group("""
    AveragePool BatchNormalization Conv ConvTranspose DepthToSpace GlobalAveragePool GlobalMaxPool
    GroupNormalization InstanceNormalization LRN MaxPool Resize SpaceToDepth
""")

RANDOM = _group("""
    Bernoulli Multinomial RandomNormal RandomNormalLike RandomUniform RandomUniformLike
""")

# These pass their input on in inference, and change it or its gradient in training.
TRAINING = _own("training") | {"Dropout"}
