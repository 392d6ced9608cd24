"""Weights reach the module as they were saved, and none is dropped in silence."""

import runpy
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

import irconv
from irconv import frontends
from irconv.core.interfaces.source import Reading
from irconv.frontends.pytorch.loading import saved_files

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")

NET = """
import torch
from torch import nn

class Scale(nn.Module):
    _version = 2  # the first stored the scale, and this one stores its logarithm

    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.rand(4) + 1)

    def _load_from_state_dict(self, state, prefix, facts, *rest):
        if facts.get("version", 1) < 2:
            state[prefix + "scale"] = state[prefix + "scale"].log()
        super()._load_from_state_dict(state, prefix, facts, *rest)

    def forward(self, x):
        return x * self.scale.exp()

def nested():
    return nn.Sequential(Scale(), nn.Sequential(Scale()))
"""


@pytest.fixture(autouse=True)
def code(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    Path("net.py").write_text(NET)
    return runpy.run_path("net.py")


def filled(module, saved):
    torch.save(saved, "saved.pt")
    saved_files.fill(module, Path("saved.pt"), trust=False)
    return module


def weights_of(source, **options):
    return frontends.identify(source, Reading(**options)).weights()


def wrapped(module, name):
    wrapper = nn.Module()
    wrapper.add_module(name, module)
    return wrapper


SAVERS = {
    "bare": lambda m: m.state_dict(),
    "checkpoint": lambda m: {"epoch": 1, "model": {"state_dict": m.state_dict()}},
    "parallel": lambda m: wrapped(m, "module").state_dict(),
    "compiled": lambda m: {"net": wrapped(wrapped(m, "module"), "_orig_mod").state_dict()},
}


@pytest.mark.parametrize("make", ["Scale", "nested"])
@pytest.mark.parametrize("form", SAVERS)
def test_a_state_dict_keeps_its_versions(form, make, code):
    source, x = code[make](), torch.ones(4)
    assert torch.equal(filled(code[make](), SAVERS[form](source))(x), source(x))


def test_an_old_version_is_translated(code):
    state = code["Scale"]().state_dict()
    state._metadata[""]["version"] = 1
    torch.testing.assert_close(filled(code["Scale"](), state)(torch.ones(4)), state["scale"])


def test_a_file_without_versions_is_refused_only_where_they_matter(code):
    safetensors.torch.save_file(code["Scale"]().state_dict(), "saved.safetensors")
    with pytest.raises(irconv.SourceError, match=r"which version.*'scale'"):
        saved_files.fill(code["Scale"](), Path("saved.safetensors"), trust=False)
    plain = type("Plain", (nn.Linear,), {"_version": 3})
    source = plain(2, 2)
    assert torch.equal(filled(plain(2, 2), dict(source.state_dict())).weight, source.weight)


def test_other_sets_of_weights_are_named():
    source, ema = nn.Linear(2, 2), nn.Linear(2, 2)
    optimiser = torch.optim.Adam(source.parameters())
    source(torch.ones(2)).sum().backward()
    optimiser.step()
    saved = {
        "state_dict": source.state_dict(),
        "copy": source.state_dict(),
        "optimizer": optimiser.state_dict(),
        "rng": torch.get_rng_state(),
    }
    assert saved_files.notes_of(filled(nn.Linear(2, 2), saved)) == []

    saved["callbacks"] = {"ema": {"decay": 0.9, "shadow": [x.data for x in ema.parameters()]}}
    saved["state_dict_ema"] = ema.state_dict()
    module = filled(nn.Linear(2, 2), saved)
    assert torch.equal(module.weight, source.weight)
    (note,) = saved_files.notes_of(module)
    assert "'callbacks.ema.shadow', 'state_dict_ema'" in note

    for got in (weights_of("saved.pt"), weights_of(nn.Linear(2, 2), weights=Path("saved.pt"))):
        assert len(got) == 6
        np.testing.assert_array_equal(got["weight"], source.weight.data)
        np.testing.assert_array_equal(got["state_dict_ema.weight"], ema.weight.data)


def test_a_second_pickled_module_is_named():
    source = nn.Linear(2, 2)
    module = saved_files.find_module({"ema": nn.Linear(2, 2), "model": nn.DataParallel(source)})
    assert module is source and "'ema'" in saved_files.notes_of(module)[0]


def test_two_equal_claims_are_refused_but_npy_keeps_both():
    first, second = nn.Linear(2, 2).state_dict(), nn.Linear(2, 2).state_dict()
    for saved in ({**first, "ema": second}, {"model": first, "net": second}):
        with pytest.raises(irconv.SourceError, match="several state dicts"):
            filled(nn.Linear(2, 2), saved)
    assert set(weights_of("saved.pt")) == {"model.weight", "model.bias", "net.weight", "net.bias"}


def test_tied_weights_that_differ_in_the_file_are_refused():
    untied, tied = (nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)) for _ in range(2))
    tied[1].weight = tied[0].weight
    with pytest.raises(irconv.SourceError, match=r"'0\.weight' and '1\.weight' are one tensor"):
        filled(tied, untied.state_dict())


def test_a_cast_that_changes_values_is_noted_or_refused():
    state = nn.Linear(2, 2).state_dict()
    assert saved_files.notes_of(filled(nn.Linear(2, 2).double(), state)) == []
    assert "rounded" in saved_files.notes_of(filled(nn.Linear(2, 2).half(), state))[0]
    with pytest.raises(irconv.SourceError, match=r"do not fit the model's .*float16"):
        filled(nn.Linear(2, 2).half(), {key: item * 1e9 for key, item in state.items()})
    counter = nn.Module()
    counter.count = nn.Buffer(torch.zeros(1, dtype=torch.int64))
    with pytest.raises(irconv.SourceError, match=r"do not fit the model's .*int64"):
        filled(counter, {"count": torch.tensor([0.5])})


class Scattered(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru = nn.GRU(2, 2)
        self.mean = nn.Buffer(torch.rand(2), persistent=False)
        self.table = torch.rand(2)
        self.gains = [torch.rand(2)]

    def forward(self, x):
        return self.gru(x)[0] - self.mean + self.table * self.gains[0]


@pytest.mark.parametrize("form", ["module", "script", "trace", "frozen", "program"])
def test_npy_has_the_tensors_outside_the_state_dict(form):
    source, x = Scattered().eval(), torch.zeros(1, 2)
    given = {
        "module": lambda: source,
        "script": lambda: torch.jit.script(source),
        "trace": lambda: torch.jit.trace(source, x),
        "frozen": lambda: torch.jit.freeze(torch.jit.trace(source, x)),
        "program": lambda: torch.export.export(source, (x,)),
    }[form]()
    got = list(saved_files.arrays(saved_files.all_tensors(given, Path("model"))).values())
    wanted = [*source.parameters(), source.mean]
    if form != "frozen":  # which holds their product
        wanted += [source.table, source.gains[0]]
    assert all(any(np.array_equal(w.data, x) for x in got) for w in wanted)
    assert form != "module" or len(got) == len(wanted)


@pytest.mark.parametrize("per_channel", [False, True])
def test_npy_has_quantised_weights_with_their_scales(per_channel):
    tools = torch.ao.quantization
    config = tools.per_channel_dynamic_qconfig if per_channel else tools.default_dynamic_qconfig
    source = tools.quantize_dynamic(nn.Sequential(nn.Linear(4, 3)), {nn.Linear: config})
    torch.save(source.state_dict(), "quantised.pt")
    for got in (weights_of(source), weights_of("quantised.pt")):
        name = "0._packed_params._packed_params"
        values = (got[f"{name}.0"] - got[f"{name}.0.zero_point"]) * got[f"{name}.0.scale"]
        np.testing.assert_allclose(values, source[0].weight().dequantize(), rtol=1e-6)
        np.testing.assert_array_equal(got[f"{name}.1"], source[0].bias().data)
        assert len(got) == 6  # with the layer's own scale and zero point
