"""Classes, state dicts and pickles as people save them, and what runs without trust."""

import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

import irconv
from irconv import frontends
from irconv.core.interfaces.source import Reading

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

NET = """
from torch import nn

class Net(nn.Sequential):
    def __init__(self, width=3):
        super().__init__(nn.Linear(4, width), nn.BatchNorm1d(width))

def tied():
    net = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    net[1].weight = net[0].weight
    return net
"""


class Payload:
    def __reduce__(self):
        return open, ("marker", "w")


@pytest.fixture(autouse=True)
def state(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("net.py").write_text(NET)
    state = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3)).state_dict()
    torch.save(state, "weights.pt")
    return state


def weights_of(source, weights=None, **options):
    reading = Reading(weights=weights and Path(weights), **options)
    return frontends.identify(source, reading).weights()


def build(source, **options):
    return irconv.build(source, "onnx", "built", inputs=["input:Nx4"], verify=False, **options)


def prefixed(prefix, state):
    return {prefix + key: item for key, item in state.items()}


SAVERS = {
    "bare": torch.save,
    "old": lambda s, path: torch.save(s, path, _use_new_zipfile_serialization=False),
    "state_dict": lambda s, path: torch.save({"epoch": 3, "state_dict": s}, path),
    "model": lambda s, path: torch.save({"model": s, "copy": s}, path),
    "only one": lambda s, path: torch.save({"generator": s, "loss": torch.ones(())}, path),
    "parallel": lambda s, path: torch.save({"model": prefixed("module.", s)}, path),
    "compiled": lambda s, path: torch.save(prefixed("_orig_mod.module.", s), path),
    "safetensors": safetensors.torch.save_file,
}


@pytest.mark.parametrize("form", SAVERS)
def test_a_state_dict_loads_as_it_was_saved(form, state):
    SAVERS[form](state, "saved.bin")
    got = weights_of("net.py:Net", "saved.bin")
    assert set(got) == set(state) - {"1.num_batches_tracked"}
    np.testing.assert_array_equal(got["0.weight"], state["0.weight"])
    with pytest.raises(irconv.SourceError, match=r"net\.py:Net --weights saved\.bin"):
        build("saved.bin")


def test_safetensors_holds_a_shared_weight_once():
    weight = torch.randn(4, 4)
    state = {"0.weight": weight, "0.bias": torch.ones(4), "1.bias": torch.ones(4)}
    safetensors.torch.save_file(state, "tied.safetensors")
    np.testing.assert_array_equal(weights_of("net.py:tied", "tied.safetensors")["1.weight"], weight)


def test_weights_that_do_not_fit_are_listed(state):
    state["extra"] = state.pop("0.bias")
    torch.save(state, "other.pt")
    with pytest.raises(irconv.SourceError, match=r"Missing.*'0\.bias'\.\nUnexpected: 'extra'"):
        build("net.py:Net", weights="other.pt")
    with pytest.raises(irconv.SourceError, match=r"size mismatch for 0\.weight"):
        build("net.py:Net", weights="weights.pt", arguments={"width": 5})
    torch.save({"student": state, "teacher": prefixed("x", state)}, "two.pt")
    with pytest.raises(irconv.SourceError, match="several state dicts: 'student', 'teacher'"):
        build("net.py:Net", weights="two.pt")


@pytest.mark.parametrize(
    ("source", "options", "words"),
    [
        ("net.py:Net", {}, "--weights FILE"),
        ("net.py:Nett", {}, "It defines: Net, tied"),
        ("net.py:Net", {"arguments": {"depth": 2}}, r"Net\(width\).*'depth'"),
        ("net.py:Net", {"weights": "absent.pt"}, "no file absent.pt"),
        ("model.onnx", {"weights": "weights.pt"}, "--weights is for a PyTorch class"),
    ],
)
def test_wrong_usage_names_the_next_step(source, options, words):
    Path("model.onnx").write_bytes(b"\x08\x0a")
    with pytest.raises(irconv.UsageError, match=words):
        build(source, **options)


def test_a_factory_in_a_package_takes_arguments():
    torch.save(nn.Linear(4, 2).state_dict(), "linear.pt")
    arguments = {"in_features": 4, "out_features": 2}
    report = build("torch.nn:Linear", weights="linear.pt", arguments=arguments)
    assert report.outputs[0].shape == ("N", 2)


def test_a_file_imports_its_neighbours_and_is_left_alone():
    Path("project").mkdir()
    Path("project/neighbour_of_net.py").write_text(NET)
    Path("project/net.py").write_text("from neighbour_of_net import Net")
    paths = list(sys.path)
    assert weights_of("project/net.py:Net", "weights.pt")
    assert sys.path == paths and not list(Path().rglob("__pycache__"))


@pytest.mark.parametrize("zipped", [True, False])
def test_a_pickle_runs_nothing_without_trust(zipped):
    torch.save({"weight": Payload()}, "model.pt", _use_new_zipfile_serialization=zipped)
    for source, weights in (("model.pt", None), ("net.py:Net", "model.pt")):
        with pytest.raises(irconv.SourceError, match="--trust"):
            build(source, weights=weights)
    assert not Path("marker").exists()


@pytest.mark.parametrize("form", ["pickle", "script", "program"])
def test_a_saved_model_needs_trust(form):
    net = nn.Sequential(nn.Linear(4, 2)).eval()
    if form == "pickle":
        torch.save({"model": net, "epoch": 1}, "model.pt2")
    elif form == "script":
        torch.jit.script(net).save("model.pt2")
    else:
        torch.export.save(torch.export.export(net, (torch.zeros(2, 4),)), "model.pt2")
    with pytest.raises(irconv.SourceError, match="--trust"):
        build("model.pt2")
    assert set(weights_of("model.pt2", trust=True)) == {"0.weight", "0.bias"}
    if form == "pickle":
        assert build("model.pt2", trust=True).outputs[0].shape == ("N", 2)


def test_a_script_of_a_class_from_a_nameless_module_loads():
    net = runpy.run_path("net.py")["Net"]().eval()
    torch.jit.trace(net, torch.zeros(2, 4)).save("traced.pt")
    got = weights_of("traced.pt", trust=True)
    np.testing.assert_array_equal(got["0.weight"], net[0].weight.detach())


def test_a_truncated_file_is_refused():
    Path("cut.pt").write_bytes(Path("weights.pt").read_bytes()[:500])
    for source, weights in (("cut.pt", None), ("net.py:Net", "cut.pt")):
        with pytest.raises(irconv.SourceError, match=r"no whole|not a complete"):
            build(source, weights=weights)
