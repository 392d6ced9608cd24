"""TFLite's operators on hard values, against LiteRT."""

import fnmatch

import pytest
from tensorflow.lite.python.convert_phase import ConverterError
from tensorflow_cases import assert_lite_import, lite_file
from tensorflow_operators import CASES

from irconv import SourceError, UnsupportedError

REFUSED = {
    "fake_quant-*": "uint4",
    "quantize_dequantize-*": "uint4",
    "nms_soft-*": "soft_nms_sigma",
}
# LiteRT adds up the step, and so drifts by 1e-4 in 10,000 steps. ONNX multiplies it.
# It also picks a box of no area again and again.
NAMES = [name for name in CASES if not name.startswith(("range[0, 3000,", "nms_of_points"))]


@pytest.mark.parametrize("sizes", ["fixed", "free"])
@pytest.mark.parametrize("name", NAMES)
def test_an_operator_is_exact_or_refused(name, sizes, tmp_path):
    case = CASES[name]
    free = sizes == "free" and case.free
    try:
        path = lite_file(tmp_path, case.function, *case.arrays, free=free)
    except ConverterError:
        pytest.skip("TFLite lacks the operator or the dtype")
    settings = {"floor": case.floor, "by_specification": case.by_specification}
    if causes := [cause for pattern, cause in REFUSED.items() if fnmatch.fnmatch(name, pattern)]:
        with pytest.raises(UnsupportedError, match=causes[0]):
            assert_lite_import(path, *case.arrays, **settings)
        return
    try:
        assert_lite_import(path, *case.arrays, **settings)
    except SourceError as error:
        if not str(error).startswith("LiteRT cannot run"):
            raise
        pytest.skip(str(error))
