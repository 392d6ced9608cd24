"""A failed build finds its own stage at fault. The faults are put into irconv's real stages."""

import dataclasses
import json

import pytest
from debug_sources import cnn
from helpers import parse

import irconv
from irconv import backends
from irconv.core.graph import kind
from irconv.driver import load
from irconv.passes import manager

PADDED = """(float[N,2,6,6] x) => (y) <int64[8] pads = {0,0,1,1,0,0,1,1}, float[2,2,3,3] w> {
    p = Pad(x, pads)  c = Conv(p, w)  y = Neg(c) }"""


def swap_activations(model):
    for node in model.graph:
        if kind(node) == "Tanh":
            node.op_type = "Softsign"


def break_pass(monkeypatch, name, damage):
    real = manager.PASSES[name]

    def run(model, goal):
        real.run(model, goal)
        damage(model)

    monkeypatch.setitem(manager.PASSES, name, dataclasses.replace(real, run=run))


def failure(source, tmp_path, **options):
    with pytest.raises(irconv.VerificationError) as caught:
        irconv.build(source, "onnx", tmp_path / "out", **options)
    written = json.loads((tmp_path / "out.failed/report.json").read_text())
    assert written == caught.value.report.to_json()
    return str(caught.value), written["verification"]


def test_a_pass_is_named_with_the_flag_that_avoids_it(monkeypatch, tmp_path):
    break_pass(monkeypatch, "fuse-pad", swap_activations)
    message, report = failure(cnn(1), tmp_path)
    assert report["blame"] == {"stage": "pass", "name": "fuse-pad", "skip_pass": "fuse-pad"}
    assert report["first_divergence"] == "h1"
    assert "--skip-pass fuse-pad" in message
    irconv.build(cnn(1), "onnx", tmp_path / "out", skip_passes=["fuse-pad"])


def test_a_required_pass_has_no_such_flag(monkeypatch, tmp_path):
    break_pass(monkeypatch, "legalise", swap_activations)
    message, report = failure(cnn(1), tmp_path)
    assert report["blame"] == {"stage": "pass", "name": "legalise", "skip_pass": None}
    assert "--skip-pass" not in message


def test_a_back_end_is_blamed_with_the_pass_that_leads_it_astray(monkeypatch, tmp_path):
    target = backends.target("onnx")
    real = target.emit

    def emit(model, *rest):
        for node in model.graph:
            if kind(node) == "Conv" and any(node.attributes.get_ints("pads", ())):
                node.attributes["pads"] = type(node.attributes["pads"])(
                    "pads", node.attributes["pads"].type, (0, 0, 2, 2)
                )
        return real(model, *rest)

    monkeypatch.setattr(target, "emit", emit)
    _, report = failure(parse(PADDED), tmp_path)
    assert report["blame"] == {"stage": "back end", "name": "onnx", "skip_pass": "fuse-pad"}
    assert report["first_divergence"] == "c"


def test_a_wrong_lifting_is_the_front_ends(monkeypatch, tmp_path):
    real = load.lift
    monkeypatch.setattr(load, "lift", lambda model: swap_activations(model) or real(model))
    assert failure(cnn(1), tmp_path)[1]["blame"]["stage"] == "front end"


def test_a_crash_names_its_pass_and_the_way_round(monkeypatch, tmp_path):
    break_pass(monkeypatch, "fuse-pad", lambda model: 1 / 0)
    with pytest.raises(ZeroDivisionError, match=r"(?s)In the pass fuse-pad.*--skip-pass fuse-pad"):
        irconv.build(cnn(1), "onnx", tmp_path / "out", verify=False)
