import ml_dtypes
import numpy as np
import onnx_ir as ir
import pytest

from irconv.core import dtypes
from irconv.verification import metrics


@pytest.mark.parametrize("element", [item for item in ir.DataType if item])
def test_the_policy_agrees_with_onnx_ir_on_every_dtype(element):
    for spelling in (element, element.numpy(), element.numpy().name):
        assert dtypes.is_float(spelling) == element.is_floating_point()
        assert dtypes.is_integer(spelling) == element.is_integer()
        assert dtypes.is_text(spelling) == (element == ir.DataType.STRING)


def test_bfloat16_is_a_float_of_half_precision():
    bfloat16 = np.dtype(ml_dtypes.bfloat16)
    assert dtypes.is_float(bfloat16) and dtypes.is_half(bfloat16)
    assert dtypes.tolerance(bfloat16) == dtypes.tolerance(np.float16) > dtypes.tolerance(np.float32)
    assert dtypes.widened(bfloat16) == np.float32
    assert dtypes.finfo(bfloat16).eps == 2**-7


def test_a_mask_in_bfloat16_does_not_hide_an_error():
    got, want = (np.array([-1e9, last], ml_dtypes.bfloat16) for last in (2, 1))
    assert [x.tolist() for x in metrics.unmasked(got, want)] == [[0, 2], [0, 1]]
