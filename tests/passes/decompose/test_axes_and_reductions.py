import numpy as np
import pytest
from primitives import check

REDUCTIONS = ["L1", "L2", "LogSumExp", "Max", "Mean", "Min", "Prod", "Sum", "SumSquare"]


@pytest.mark.parametrize("name", REDUCTIONS)
@pytest.mark.parametrize(("keep", "constant"), [(0, ""), (1, ""), (0, "axes")])
def test_reduction(name, keep, constant):
    node = f"y = Reduce{name} <keepdims={keep}> (x, axes)"
    check(f"(float[N,3,M] x, int64[2] axes) => (y) {{ {node} }}", constant, axes=[-1, 0])


def test_log_sum_exp_does_not_overflow():
    check("(float[N,3] x) => (y) { y = ReduceLogSumExp(x) }", x=[1000, 999, -np.inf])


@pytest.mark.parametrize("name", ["Max", "Min", "Sum", "LogSumExp"])
def test_reduction_of_nothing(name):
    check(f"(float[N,0] x, int64[1] axes) => (y) {{ y = Reduce{name}(x, axes) }}", axes=[1])


def test_squeeze_and_unsqueeze_by_computed_axes():
    check(
        "(float[N,1,M,1] x, int64[2] a) => (y, z) { y = Squeeze(x, a) z = Unsqueeze(x, a) }",
        a=[-1, 1],
    )


@pytest.mark.parametrize(
    ("starts", "ends", "steps"),
    [
        ([1, 0], [4, 2**63 - 1], [2, 1]),
        ([-1, 9], [-(2**63), 0], [-2, -1]),
        ([3, -9], [1, -9], [1, -1]),
        ([0, -1], [9, -9], [2**62, -(2**63)]),
    ],
)
def test_slice_by_computed_axes_and_steps(starts, ends, steps):
    check(
        """(float[N,3,M] x, int64[2] s, int64[2] e, int64[2] a, int64[2] t) => (y, z) {
            y = Slice(x, s, e, a, t)
            z = Slice(x, s, e, a)
        }""",
        s=starts,
        e=ends,
        a=[-1, 0],
        t=steps,
    )


def test_pad_by_computed_axes():
    text = "(float[N,3,M] x, int64[4] p, float v, int64[2] a) => (y) { y = Pad(x, p, v, a) }"
    check(text, p=[1, 2, 0, 3], a=[-1, 0])


@pytest.mark.parametrize("name", ["CumSum", "CumProd"])
@pytest.mark.parametrize("form", ["exclusive=1", "reverse=1", "exclusive=1, reverse=1"])
@pytest.mark.parametrize("constant", ["", "a"])
def test_running_totals(name, form, constant):
    text = f"(float[N,M,3] x, int64 a) => (y) {{ y = {name} <{form}> (x, a) }}"
    check(text, constant, opset=26, a=-2)


def test_extremes_with_ties():
    check(
        """(float[N,M] x) => (a, b, c) {
            a = ArgMax <axis=1, select_last_index=1> (x)
            b = ArgMin <keepdims=0, select_last_index=1> (x)
            c = Hardmax(x)
        }""",
        x=range(2),
    )
