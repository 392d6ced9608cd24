"""`reduce` on refusals, and on crashes and mismatches that a faulty pass of a plugin causes."""

import itertools
import json
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from helpers import parse

import irconv
from irconv import reduce

FAULTY = """
import onnx_ir as ir

def register(plugin):
    @plugin.graph_pass("faulty")
    def faulty(model):
        for node in ir.traversal.RecursiveGraphIterator(model.graph):
            before = node.inputs[0].producer()
            if node.op_type == "Cos" and before and before.op_type == "Sin":
                raise KeyError("a pair")
            if node.op_type == "Sinh":
                raise KeyError("another fault")
            if node.op_type == "ThresholdedRelu":  # wrong only for inputs from 500 to 900
                node.attributes["alpha"] = ir.AttrFloat32("alpha", 900)
            if node.op_type == "Conv" and "pads" in node.attributes:
                node.attributes["pads"] = ir.AttrInt64s("pads", [0, 0, 2, 2])
"""


@pytest.fixture(autouse=True)
def _beside_a_plugin(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("faulty.py").write_text(FAULTY)


def around(middle, weights="", count=5):
    """`middle` makes `secret_b` of `secret_a`, amid residual blocks."""

    def blocks(side, first, last):
        names = [first, *(f"secret_{side}{i}" for i in range(count - 1)), last]
        return "".join(
            f"{y}_c = Conv({x}, secret_w)  {y}_t = Tanh({y}_c)  {y} = Add({x}, {y}_t) "
            for x, y in itertools.pairwise(names)
        )

    body = f"{blocks('p', 'secret_x', 'secret_a')} {middle} {blocks('q', 'secret_b', 'secret_y')}"
    ports = "(float[secret_n,2,5,5] secret_x) => (secret_y)"
    model = parse(f"{ports} <float[2,2,1,1] secret_w {weights}> {{ {body} }}")
    for part in (model, model.graph, *model.graph.node, *model.graph.initializer):
        part.doc_string = "secret"
        part.metadata_props.add(key="note", value="secret")
    return model


def operators(path):
    return [node.op_type for node in onnx.load(path).graph.node]


def test_a_refusal_comes_down_to_its_node_and_the_command_repeats_it():
    onnx.save(around("secret_b = acme.Frobnicate(secret_a)"), "big.onnx")
    irconv_path = Path(sys.executable).with_name("irconv")
    command = [irconv_path, "reduce", "big.onnx", "-t", "torch", "-o", "to report/small.onnx"]
    found = json.loads(subprocess.check_output([*command, "--json"]))
    assert (found["failure"], found["nodes_before"], found["data"]) == ("refusal", 31, None)
    assert operators("to report/small.onnx") == ["Frobnicate"]
    again = [irconv_path, *shlex.split(found["command"])[1:], "--no-verify"]
    assert subprocess.run(again, capture_output=True, check=False).returncode == 4


def test_a_crash_stays_the_same_crash():
    middle = "s = Sin(secret_a)  c = Cos(s)  secret_b = Sinh(c)"
    found = reduce(around(middle), "onnx", "small.onnx", plugins=["faulty.py"])
    assert (found.failure, operators("small.onnx")) == ("crash", ["Sin", "Cos"])
    assert "a pair" in found.message


def test_a_node_is_taken_out_of_its_loop():
    middle = """secret_b = Loop(n, , secret_a) <body = g (int64 i, bool c, float[N,2,5,5] s)
        => (bool d, t) { d = Identity(c)  e = Exp(s)  f = Sinh(e)  t = Add(f, secret_a) }>"""
    reduce(around(middle, ", int64 n = {2}"), "onnx", "small.onnx", plugins=["faulty.py"])
    assert operators("small.onnx") == ["Sinh"]


@pytest.mark.parametrize("random_weights", [False, True])
def test_a_mismatch_gets_the_real_values_that_it_needs(random_weights):
    middle = """lifted = Add(secret_a, far)  cut = ThresholdedRelu <alpha = 500.0> (lifted)
        secret_b = Div(cut, far)"""
    model = around(middle, ", float far = {600}", count=2)
    options = {"plugins": ["faulty.py"], "random_weights": random_weights}
    found = reduce(model, "onnx", "small.onnx", **options)
    assert (found.failure, operators("small.onnx")) == ("mismatch", ["ThresholdedRelu"])
    (x,) = np.load(found.data).values()
    assert (np.abs(x - 600).max() < 20) != random_weights
    with pytest.raises(irconv.VerificationError, match="differs"):
        irconv.build("small.onnx", "onnx", data=found.data, plugins=["faulty.py"])
    if not random_weights:
        with np.load(found.data) as arrays:
            again = reduce("small.onnx", "onnx", "again.onnx", data=arrays, **options)
        assert again.failure == "mismatch"


def test_random_weights_leave_nothing_of_the_model():
    middle = "secret_b = Conv <pads = [1,1,1,1]> (secret_a, secret_k, secret_s)"
    model = around(middle, ", float[2,2,3,3] secret_k, float[2] secret_s", count=2)
    found = reduce(model, "onnx", "small.onnx", random_weights=True, plugins=["faulty.py"])
    assert (found.failure, found.operators, found.data) == ("mismatch", ["Conv"], None)
    contents = Path("small.onnx").read_bytes()
    assert b"secret" not in contents and not found.notes
    for tensor in model.graph.initializer:
        assert not any(x.tobytes() in contents for x in onnx.numpy_helper.to_array(tensor).flat)
    onnx.checker.check_model("small.onnx", full_check=True)


def test_a_custom_operator_loses_its_attributes_and_keeps_its_settings():
    middle = """secret_b = acme.Frobnicate <key = "secret", table = [1234.5, 2.0]>
        (secret_a, secret_slope, axes)"""
    model = around(middle, ", float secret_slope = {1234.5}, int64[2] axes = {2,3}")
    found = reduce(model, "torch", "small.onnx", random_weights=True)
    contents = Path("small.onnx").read_bytes()
    assert b"secret" not in contents and np.float32(1234.5).tobytes() not in contents
    assert found.notes == ["A constant stays: [2, 3] for Frobnicate."]


def test_the_inputs_of_an_earlier_run_are_kept_and_disowned():
    Path("small.inputs.npz").write_text("private")
    model = around("secret_b = acme.Frobnicate(secret_a)", count=1)
    (note,) = reduce(model, "onnx", "small.onnx", random_weights=True).notes
    assert "small.inputs.npz is not from this run" in note
    assert Path("small.inputs.npz").read_text() == "private"


def test_a_sound_model_and_a_bad_destination_are_refused():
    onnx.save(around("secret_b = Relu(secret_a)", count=1), "big.onnx")
    before = Path("big.onnx").read_bytes()
    for output, words in [
        ("small.onnx", "does not fail"),
        ("big.onnx", "being read"),
        (".", "folder"),
    ]:
        with pytest.raises(irconv.UsageError, match=words):
            reduce("big.onnx", "onnx", output)
    assert Path("big.onnx").read_bytes() == before and not Path("small.onnx").exists()


def test_data_that_does_not_fit_is_not_taken_for_a_sound_build():
    np.savez("data.npz", other=np.zeros(3))
    with pytest.raises(irconv.UsageError, match="lacks 'secret_x'"):
        reduce(around("secret_b = Relu(secret_a)", count=1), "onnx", "small.onnx", data="data.npz")
