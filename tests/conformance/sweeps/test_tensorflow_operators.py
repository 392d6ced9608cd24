"""TensorFlow's operators on hard values, against TensorFlow."""

import fnmatch

import pytest
from tensorflow_cases import assert_import
from tensorflow_operators import CASES

from irconv import UnsupportedError

REFUSED = {
    "flow_backwards-*": "at 0, 1, 2",
    "flow_scan-*": "empty before it",
    "flow_scan_back-*": "at 0, 1, 2",
    "flow_switch-float32-free": "Case at",
    "nms_combined_False*": "shared across classes",
    "nms_soft-*": "soft_nms_sigma",
}
RUNS = {
    name + ("-free" if free else ""): (case, free)
    for name, case in CASES.items()
    for free in ([False, case.free] if case.free else [False])
}


@pytest.mark.parametrize("name", RUNS)
def test_an_operator_is_exact_or_refused(name):
    case, free = RUNS[name]
    settings = {"free": free, "floor": case.floor, "by_specification": case.by_specification}
    causes = [cause for pattern, cause in REFUSED.items() if fnmatch.fnmatch(name, pattern)]
    if causes:
        with pytest.raises(UnsupportedError, match=causes[0]):
            assert_import(case.function, *case.arrays, **settings)
    else:
        assert_import(case.function, *case.arrays, **settings)
