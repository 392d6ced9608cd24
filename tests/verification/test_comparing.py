"""Which differences are seen, and which are rightly let through."""

import dataclasses
import json
import sys

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from irconv import cli
from irconv.core.graph import walk
from irconv.passes import manager
from irconv.verification.metrics import difference
from irconv.verification.rounding import _Range

CNN = """(float[N,3,H,W] x) => (float[N,4,A,B] y) <float[4,3,3,3] w> {
    c = Conv <pads = [1,0,0,1]> (x, w)  y = Relu(c) }"""
SCALED = "(float[2,50] x) => (float[2,50] y) <float k = {2.0}> { y = Mul(x, k) }"


def test_a_broken_pass_fails_the_command_and_keeps_the_files(parse, tmp_path, monkeypatch, capsys):
    def swap_pads(model, goal):
        for node in walk(model.graph):
            if node.op_type == "Conv":
                node.attributes["pads"] = ir.AttrInt64s("pads", [0, 1, 1, 0])

    broken = dataclasses.replace(manager.PASSES["fuse-pad"], run=swap_pads)
    monkeypatch.setitem(manager.PASSES, "fuse-pad", broken)
    onnx.save(parse(CNN), source := tmp_path / "cnn.onnx")
    command = ["irconv", "build", source, "--target", "onnx", "-o", tmp_path / "out"]
    monkeypatch.setattr(sys, "argv", list(map(str, command)))
    with pytest.raises(SystemExit) as ending:
        cli.main()
    assert ending.value.code == 1
    assert "'y'" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()
    report = json.loads((tmp_path / "out.failed/report.json").read_text())
    assert report["verification"]["status"] == "failed"


def test_the_report_says_what_was_compared(verify):
    report = json.loads(json.dumps(verify(CNN, device="cpu").to_json(), allow_nan=False))
    assert report["status"] == "passed"
    assert (report["reference"], report["provider"]) == ("onnxruntime", "CPUExecutionProvider")
    assert (report["method"], report["data"], report["tolerance"]) == ("direct", "generated", 1e-3)
    assert [(t["name"], t["role"]) for t in report["tensors"]] == [
        ("y", "output"),
        ("c", "input of Relu"),
    ]


def test_moved_ports_and_inner_tensors_are_compared_in_the_source_layout(verify):
    text = """(float[N,H,W,3] x) => (float[N,H,W,3] y) <float[3,3,1,1] w> {
        t = Transpose <perm = [0,3,1,2]> (x)  c = Conv(t, w)  u = Transpose <perm = [0,2,3,1]> (c)
        y = Sigmoid(u) }"""
    seen = []
    result = verify(text, target="torch", damage=lambda _, emitted: seen.append(emitted))
    assert seen[0].inputs[0].perm and seen[0].outputs[0].perm and seen[0].tensors["u"].perm
    assert (result.status, len(result.tensors)) == ("passed", 2)


@pytest.mark.parametrize("last", ["Softmax", "LogSoftmax", "ArgMax <axis = 1>"])
def test_an_error_that_the_last_operator_hides_shows_before_it(verify, last):
    kind = "int64" if "Arg" in last else "float"
    text = f"""(float[2,9] x) => ({kind}[2,K] y) <float k = {{1.0}}> {{
        logits = Add(x, k)  p = {last}(logits)  y = Flatten(p) }}"""
    assert verify(text).status == "passed"
    result = verify(text, ("{1.0}", "{2.0}"))
    assert result.status == "failed"
    assert {item.name for item in result.tensors if item.problem} == {"logits"}


def test_the_absolute_error_of_a_sigmoid_kernel_is_no_alarm(verify):
    text = """(float[4,50] x) => (float[4,50] y) <float k = {-16.0}, float one = {1}> {
        z = Add(x, k)  y = Sigmoid(z) }"""
    exact = "y = Sigmoid(z)", "n = Neg(z)  e = Exp(n)  d = Add(e, one)  y = Reciprocal(d)"
    assert verify(text, exact).status == "passed"
    assert verify(text, exact, ("-16.0", "-17.0")).status == "failed"


def test_outputs_that_are_merely_small_are_held_to_their_own_scale(verify):
    text = SCALED.replace("2.0", "1e-9")
    assert verify(text).status == "passed"
    assert verify(text, ("1e-9", "1.1e-9")).status == "failed"


def test_the_tolerance_is_the_users_to_set(verify):
    assert verify(SCALED, ("2.0", "2.001")).status == "passed"
    assert verify(SCALED, ("2.0", "2.001"), tolerance=1e-4).status == "failed"
    assert verify(SCALED, ("2.0", "2.01")).status == "failed"
    assert verify(SCALED, ("2.0", "2.01"), tolerance=1e-2).status == "passed"


def test_float16_widens_the_tolerance_only_for_what_passes_through_it(verify):
    text = """(float[2,50] x) => (float[2,50] y, float[2,50] z) <float a = {2.0}, float b = {3.0}> {
        h = Cast <to = 10> (x)  f = Cast <to = 1> (h)  y = Mul(f, a)  z = Mul(x, b) }"""
    result = verify(text, ("2.0", "2.01"))
    assert (result.status, result.tolerance) == ("passed", 1e-2)
    assert verify(text, ("3.0", "3.015")).status == "failed"


def test_an_output_that_is_only_rounding_noise_is_inconclusive(verify):
    text = """(float[64,50] x) => (float[64,1] y) <int64[1] last = {1}> {
        m = ReduceMean(x, last)  d = Sub(x, m)  y = ReduceMean(d, last) }"""
    result = verify(text, ("y = ReduceMean(d, last)", "y = Sub(m, m)"))
    assert result.status == "inconclusive"
    assert "last bit" in result.message


def test_noise_excuses_no_more_than_its_widest_range():
    span, want = _Range(), np.float32([0.1, -0.2, 0.1, 5])
    for run in ([0, 0, 0, 5], [1, -1, 0.01, 5]):
        span.add(np.float32(run))
    assert (span.excuse(want + 1.5, want) == want).tolist() == [True, True, False, False]
    span.add(np.float32([0, 0, 0.2, 5]))
    assert (span.excuse(want + 1.5, want) == want).tolist() == [True, True, True, False]
    assert not (span.excuse(want + 2.5, want) == want).any()


def test_a_missing_output_fails(verify):
    text = "(float[3] x) => (float[3] y, float[3] z) { y = Neg(x)  z = Abs(x) }"
    assert "1 outputs, expected 2" in verify(text, (", float[3] z)", ")")).message


def test_sequences_are_compared_item_by_item(verify):
    text = "(float[3] x) => (seq(float[3]) y) { a = Neg(x)  y = SequenceConstruct(x, a) }"
    assert verify(text).status == "passed"
    assert "item 1" in verify(text, ("Neg", "Exp")).message


def floats(*values):
    return np.array(values, np.float32)


@pytest.mark.parametrize(
    ("got", "want", "words"),
    [
        (floats(1, 2), floats(1, 2)[None], "shape"),
        (np.array([1, 2], np.int32), np.array([1, 2]), "dtype"),
        (np.array([2**60]), np.array([2**60 + 1]), "differ"),
        (floats(np.nan, 1), floats(1, np.nan), "NaN"),
        (floats(np.nan, 1), floats(1, 1), "NaN"),
        (floats(np.inf, 1), floats(-np.inf, 1), "infinity"),
        (floats(np.nan, 2), floats(np.nan, 1), "error"),
        (floats(1e-4), floats(0), "error"),
        (floats(-1e9, -1e9, 1, 2), floats(-1e9, -1e9, 1, 3), "hide"),
        (floats(900, *[0.5] * 50), floats(900, *[0.1] * 50), "hide"),
        (floats(1, *[0.0209] * 20000), floats(1, *[0.02] * 20000), "norm"),
    ],
)
def test_what_differs(got, want, words):
    assert words in difference(got, want, 1e-3)[1]


@pytest.mark.parametrize(
    ("got", "want"),
    [
        (floats(np.nan, -np.inf, 1.0005), floats(np.nan, -np.inf, 1)),
        (floats(), floats()),
        (floats(1, 0.0055), floats(1, 0.005)),
        (floats(100, *[-1e-5] * 50), floats(100, *[1e-5] * 50)),
        (np.array(["a"], object), np.array(["a"], object)),
    ],
)
def test_what_agrees(got, want):
    assert difference(got, want, 1e-3)[1] is None
