"""The sign of a formula that rounds is proved only where counting confirms it."""

import sympy
from hypothesis import given, settings
from hypothesis import strategies as st

from irconv.core.shapes import periodic

H = sympy.Symbol("H", integer=True, positive=True)
NUMBERS, DIVISORS = st.integers(-4, 4), st.integers(2, 4)
FORMULAS = st.recursive(
    st.just(H),
    lambda inner: (
        st.builds(lambda x, shift, by: sympy.floor((x + shift) / by), inner, NUMBERS, DIVISORS)
        | st.builds(lambda x, y, times: x + times * y, inner, inner, NUMBERS)
    ),
    max_leaves=4,
)


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(FORMULAS, NUMBERS, st.integers(0, 1))
def test_a_proof_holds_at_every_size(formula, offset, least):
    if periodic.is_nonnegative(formula + offset, least):
        sizes = (*range(least, 70), 10**6 + 1)
        assert min((formula + offset).subs(H, size) for size in sizes) >= 0


def test_a_remainder_lies_between_its_bounds():
    odd = sympy.floor(H / 8) - 2 * sympy.floor(H / 16)
    proved = [periodic.is_nonnegative(x, 1) for x in (odd, 1 - odd, odd - 1, -odd)]
    assert proved == [True, True, False, False]
