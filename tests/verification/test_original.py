"""The third party: a source that runs in its own framework, which here is NumPy."""

import numpy as np
import pytest

from irconv.core.source import Source

SINE = "(float[N, 400] x) => (y) { y = Sin(x) }"
CHOICE = "(float[N, 400] x) => (y) { s = Sin(x)  y = Floor(s) }"
RANDOM = "(float[N, 400] x) => (y) { r = RandomNormalLike(x)  y = Add(x, r) }"


class NumPyFunction(Source):
    framework = "numpy"

    def __init__(self, function):
        self._function = function

    def lower(self):
        raise NotImplementedError

    def run(self, feed, outputs):
        result = self._function(feed["x"])
        return None if result is None else [result]


def pairs(report):
    return [(pair.subject, pair.against, pair.agrees) for pair in report.compared]


def test_all_three_are_compared(verify):
    report = verify(SINE, source=NumPyFunction(np.sin))
    assert (report.status, report.framework, report.at_fault) == ("passed", "numpy", None)
    assert pairs(report) == [
        ("imported graph", "numpy", True),
        ("built files", "imported graph", True),
        ("built files", "numpy", True),
    ]


def test_a_mismatch_says_which_step_is_at_fault(verify):
    report = verify(SINE, source=NumPyFunction(np.cos))
    assert (report.status, report.at_fault) == ("failed", "import")
    report = verify(SINE, ("Sin", "Cos"), source=NumPyFunction(np.sin))
    assert (report.status, report.at_fault) == ("failed", "build")
    assert "The import matches numpy" in report.message


def test_errors_that_add_up_are_caught(verify):
    text = "(float[N, 400] x) => (y) { k = Constant<value_float = 1.0007>()  y = Mul(x, k) }"
    report = verify(text, ("1.0007", "1.0014"), source=NumPyFunction(lambda x: x))
    assert (report.status, report.at_fault) == ("failed", "both")


@pytest.mark.parametrize(
    ("text", "function", "words"),
    [
        (SINE, lambda x: None, "The import is unchecked"),
        (SINE, lambda x: x.reshape(7), "where it raises ValueError"),
        (RANDOM, lambda x: x, "being random: 'y'"),
    ],
)
def test_what_was_not_compared_is_said(text, function, words, verify):
    report = verify(text, source=NumPyFunction(function))
    assert (report.status, report.framework) == ("passed", None)
    assert pairs(report) == [("built files", "imported graph", True)]
    assert words in " ".join(report.notes)


@pytest.mark.parametrize(("tipped", "status"), [(1, "passed"), (40, "failed")])
def test_only_a_few_choices_may_tip(tipped, status, verify):
    def floor(x):
        y = np.floor(np.sin(x))
        y[0, :tipped] += 1
        return y

    assert verify(CHOICE, source=NumPyFunction(floor)).status == status


def test_a_source_that_differs_from_itself_proves_nothing(verify):
    rng = np.random.default_rng(0)
    noisy = NumPyFunction(lambda x: np.sin(x) + rng.standard_normal(x.shape, np.float32))
    assert verify(SINE, source=noisy).status == "inconclusive"
