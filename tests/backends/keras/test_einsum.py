"""Keras infers an einsum's shape only for small letters."""

import pytest
from helpers import check


@pytest.mark.parametrize("equation", ["BGF,BXF->BXG", "BaF,BAF->BAa"])
def test_an_equation_may_have_capital_letters(equation, tmp_path):
    node = f'y = Einsum <equation = "{equation}"> (a, b)'
    check(f"(float[N,3,4] a, float[N,5,4] b) => (y) {{ {node} }}", "keras", tmp_path)
