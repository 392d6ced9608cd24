"""Each operator that PyTorch has samples of, on hard values: imported right, or refused."""

import dataclasses
import re

import pytest
import torch
from aten_cases import outcomes
from opinfo_cases import OPERATORS, cases

# What ONNX has no form for, what needs a GPU, and what returns memory as it found it.
LEFT_OUT = re.compile(
    r"fft|sparse|jiterator|^_(?!_)|^ops\.|^torch\.|_mm$|empty|resize|^hash|ctc|fractional|histogram"
    r"|svd|lowrank|qr|^lu|pinv|matrix_(exp|rank)|linalg\.(eig|lu|ldl|lstsq|cond|householder)"
    r"|bessel|polynomial|airy|zeta|gamma|i[01]e?$"
)
# Which of equal elements these report is not specified.
WITH_TIES = ["kthvalue", "median", "mode", "nanmedian", "sort", "topk"]
# On hard values PyTorch's own kernel overflows, or the factor of a matrix is not defined.
USUAL_ONLY = ["nn.functional.soft_margin_loss", "linalg.cholesky_ex"]
# Some of their samples hold NaN, whose place in an order ONNX does not define.
WITHOUT_NAN = ["masked.argmax", "masked.argmin"]
# Its second operand is a weight. Where that is infinite, PyTorch makes NaN of 0, and ONNX keeps it.
FINITE_ONLY = ["nn.functional.prelu"]
SAMPLES = {torch.float32: 7, torch.int64: 2}


def without_indices(case):
    def function(*tensors):
        result = case.function(*tensors)
        return result[0] if isinstance(result, tuple) else result

    return dataclasses.replace(case, function=function)


@pytest.mark.parametrize("name", [name for name in OPERATORS if not LEFT_OUT.search(name)])
def test_operator(name):
    found = []
    for dtype, most in SAMPLES.items():
        chosen = cases(name, dtype, most)
        if name in USUAL_ONLY:
            chosen = [dataclasses.replace(case, feeds=case.feeds[:1]) for case in chosen]
        elif name in FINITE_ONLY:
            chosen = [dataclasses.replace(case, feeds=case.feeds[:2]) for case in chosen]
        elif name in WITHOUT_NAN:
            chosen = [case for case in chosen if not case.feeds[0][0].isnan().any()]
        elif name in WITH_TIES:
            chosen = [*map(without_indices, chosen)]
        found += outcomes(chosen) if chosen else []
    assert not [item for item in found if item[1] != "refused"]
    if found:
        pytest.skip(f"{len(found)} samples are refused: {found[0][2]}")
