"""The third party: a source that runs in its own framework, which here is NumPy."""

import numpy as np
import pytest

from irconv.core.interfaces.source import Source

SINE = "(float[N, 400] x) => (y) { y = Sin(x) }"
CHOICE = "(float[N, 400] x) => (y) { s = Sin(x)  y = Floor(s) }"
RANDOM = "(float[N, 400] x) => (y) { r = RandomNormalLike(x)  y = Add(x, r) }"


class NumPyFunction(Source):
    framework, selects_ports = "numpy", True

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


@pytest.mark.parametrize("function", [lambda x: None, lambda x: x.reshape(7)])
def test_an_import_that_the_framework_never_checked_does_not_pass(function, verify):
    report = verify(SINE, source=NumPyFunction(function))
    assert (report.status, report.framework) == ("inconclusive", None)
    assert "is not checked" in report.message


def test_sizes_are_sought_that_the_framework_takes(verify):
    def even(x):
        return np.sin(x.reshape(-1, 8)).reshape(x.shape)

    report = verify("(float[1, L] x) => (y) { y = Sin(x) }", source=NumPyFunction(even))
    assert (report.status, report.framework) == ("passed", "numpy")
    lengths = {run["x"][1] for run in report.input_shapes}
    assert len(lengths) > 2 and not any(length % 8 for length in lengths)


def test_a_size_that_only_the_framework_takes_is_a_fault(verify):
    text = """(float[N, L] x) => (y) <int64[3] pairs = {0, -1, 2}> {
        p = Reshape(x, pairs)  f = Flatten(p)  y = Sin(f) }"""
    report = verify(text, source=NumPyFunction(np.sin))
    assert (report.status, report.at_fault) == ("failed", "import")
    assert "--assume" in report.message


@pytest.mark.parametrize(
    ("text", "function", "purpose"),
    [
        ("e = Exp(x)  s = Add(e, one)  y = Log(s)", lambda x: np.logaddexp(x, 0), "about 30"),
        ("a = Abs(x)  y = Div(x, a)", np.sign, "zeros"),
        ("y = Relu(x)", lambda x: np.clip(x, 0, 6), "about 30"),
        ("y = Relu(x)", lambda x: np.clip(x, 0, 500), "about 1,000"),
    ],
)
def test_a_translation_that_holds_for_ordinary_values_alone_fails(text, function, purpose, verify):
    text = f"(float[N, 400] x) => (y) <float one = {{1}}> {{ {text} }}"
    report = verify(text, source=NumPyFunction(function))
    assert (report.status, report.at_fault) == ("failed", "import")
    assert purpose in report.message


def test_values_outside_the_frameworks_domain_are_left_out(verify):
    report = verify(SINE.replace("Sin", "Exp"), source=NumPyFunction(np.exp))
    assert report.status == "passed"
    assert "values of about 8" in report.aims and "values of about 30" not in report.aims


@pytest.mark.parametrize(
    ("mean", "scale", "status"), [(0, 1, "passed"), (0, 3, "failed"), (2, 1, "failed")]
)
def test_a_random_output_is_compared_with_many_draws(mean, scale, status, verify):
    rng = np.random.default_rng(0)
    noisy = NumPyFunction(lambda x: x + rng.normal(mean, scale, x.shape).astype(np.float32))
    report = verify(RANDOM, source=noisy)
    assert (report.status, report.framework) == (status, "numpy")


def test_one_value_that_no_tie_explains_is_a_mismatch(verify):
    def floor(x):
        y = np.floor(np.sin(x))
        y[0, 0] += 1
        return y

    assert verify(CHOICE, source=NumPyFunction(floor)).status == "failed"


def test_a_tie_is_shown_to_be_one(verify):
    """The sine of the float nearest to pi / 2 is 1 or just under it."""
    x = np.linspace(-1, 1, 400, dtype=np.float32)[None]
    x[0, 7] = np.pi / 2
    lower = NumPyFunction(lambda x: np.floor(np.sin(x) * np.float32(1 - 1e-7)))
    report = verify(CHOICE, source=lower, data={"x": x})
    assert report.status == "passed"
    assert "ties" in report.notes[0]


def test_a_source_that_differs_from_itself_proves_nothing(verify):
    rng = np.random.default_rng(0)
    noisy = NumPyFunction(lambda x: np.sin(x) + rng.standard_normal(x.shape, np.float32))
    assert verify(SINE, source=noisy).status == "inconclusive"


def test_equal_integers_may_be_sorted_in_any_order(verify):
    text = "(int64[N, 40] x) => (y) <int64[1] k = {3}> { v, y = TopK(x, k) }"
    last_first = NumPyFunction(lambda x: np.argsort(x, kind="stable")[:, :-4:-1])
    least = NumPyFunction(lambda x: np.argsort(x, kind="stable")[:, :3])
    assert verify(text, source=last_first).status == "passed"
    assert verify(text, source=least).status == "failed"
