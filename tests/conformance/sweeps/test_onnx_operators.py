"""Every target is right or refuses, on each of `onnx_cases`.

Integers must be those of ONNX's reference, as onnxruntime takes some through floats. A float may be
that of either, since they differ where ONNX does not say.
"""

import contextlib
import functools
import os
import re

import numpy as np
import pytest
from helpers import build, run
from onnx.reference import ReferenceEvaluator
from onnx_cases import FAMILIES, model_of

import irconv

TARGETS = ["torch", "keras", "tf", "onnx", "torchscript", "tflite", "gluon"]
TOLERANCES = {"float16": 1e-2, "float32": 2e-4, "float64": 1e-6}


@functools.cache
def family_and_answers(name):
    """For each line and feed, the results that count as right."""
    make, dtype = FAMILIES[name]
    family, answers = make(dtype), {}
    for number, line in enumerate(family.lines):
        model = model_of(family, [number])
        references = [functools.partial(run, model)]
        if exact := family.exact.get(line):
            references = [lambda feed, exact=exact: [exact(**feed)]]
        elif "Resize" not in line:  # where the reference is slow, and departs from onnxruntime
            references.insert(0, functools.partial(ReferenceEvaluator(model).run, None))
        found = [[] for _ in family.feeds]
        for feed, results in zip(family.feeds, found, strict=True):
            for reference in references:
                with contextlib.suppress(Exception), np.errstate(all="ignore"):
                    results.append(np.asarray(reference(feed)[0]))
        assert all(found), f"no reference runs {line}"
        answers[number] = found
    return family, answers


def mismatch(got, answers, dtype, saturates):
    """Each element is compared by its own size. Some kernels saturate short of infinity."""
    fitting = [want for want in answers if (got.shape, got.dtype) == (want.shape, want.dtype)]
    if not fitting:
        return f"{got.dtype}{got.shape}, expected {answers[0].dtype}{answers[0].shape}"
    if got.dtype.kind == "f":
        if saturates:
            got, *fitting = (np.nan_to_num(y, nan=np.nan) for y in (got, *fitting))
        limit = max(TOLERANCES[got.dtype.name], TOLERANCES.get(dtype, 0))
        same = [np.isclose(got, want, limit, limit, equal_nan=True) for want in fitting]
    else:
        same = [got == want for want in fitting[: None if dtype in TOLERANCES else 1]]
    if (wrong := ~np.any(same, axis=0)).any():
        places = np.argwhere(wrong)[:4].tolist()
        return f"{got[wrong][:4]}, expected {[want[wrong][:4] for want in fitting]} at {places}"
    return None


def faults(name, target, numbers, folder):
    """Build many lines at once, and fewer where that fails."""
    if not numbers:
        return
    family, answers = family_and_answers(name)
    try:
        call = build(model_of(family, numbers), target, folder, io_layout="keep").runner()
        results = [call(feed)[0] for feed in family.feeds]
    except Exception as error:
        is_refusal = isinstance(error, irconv.UnsupportedError)
        named = {int(n) for n in re.findall(r"'[a-y]_(\d+)'", str(error))} if is_refusal else ()
        if named or (is_refusal and len(numbers) == 1):
            assert target in ("gluon", "tflite", "torchscript"), error
            parts = [[n for n in numbers if named and n not in named]]
        elif len(numbers) > 1:
            parts = [numbers[: len(numbers) // 2], numbers[len(numbers) // 2 :]]
        else:
            parts = []
            yield f"{family.lines[numbers[0]]}: {error!r:.300}"
        for part in parts:
            yield from faults(name, target, part, folder)
        return
    for place, number in enumerate(numbers):
        pairs, line = zip(results, answers[number], strict=True), family.lines[number]
        saturates = target == "tflite" or "MaxPool" in line  # in onnxruntime too
        found = (mismatch(ys[place], wanted, family.dtype, saturates) for ys, wanted in pairs)
        if problem := next(filter(None, found), None):
            yield f"{line}: {problem}"


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("target", TARGETS)
def test_hard_values(name, target, tmp_path):
    if target == "gluon" and not os.environ.get("IRCONV_MXNET_PYTHON"):
        pytest.skip("IRCONV_MXNET_PYTHON is not set")
    if target == "gluon" and name.startswith("empty"):
        pytest.skip("its runtime raises an error for an empty result")
    if target == "onnx" and not name.endswith("float32"):
        pytest.skip("it keeps the operators, and onnxruntime lacks kernels for many dtypes")
    found = list(faults(name, target, list(family_and_answers(name)[1]), tmp_path))
    assert not found, "\n".join(found)
