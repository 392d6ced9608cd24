"""Weights as trainers save them, and factories that load their own."""

import json
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn
from torch.nn.utils import prune

import irconv
from irconv import frontends
from irconv.core.interfaces.source import Reading
from irconv.frontends.pytorch.loading import saved_files

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")

NET = """
import copy
import numpy as np, safetensors.torch, torch
from torch import nn

def bare():
    return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 1))

def make():
    net, state = bare(), torch.load("state.pt")
    {body}
    return net
"""


@pytest.fixture(autouse=True)
def _in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def bare():
    return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 1))


def trained():
    net = bare()
    for tensor in filter(torch.is_floating_point, net.state_dict().values()):
        tensor.uniform_(0.5, 1.5)
    return net


def prefixed(prefix, module):
    return {prefix + key: item for key, item in module.state_dict().items()}


def load(saved, module=None):
    if not isinstance(saved, Path):
        torch.save(saved, saved := Path("saved.pt"))
    saved_files.fill(module := module or bare(), saved, trust=False)
    return module


def assert_same(got, source):
    torch.testing.assert_close(dict(got.state_dict()), dict(source.state_dict()), rtol=0, atol=0)


@pytest.mark.parametrize(
    "save",
    [
        lambda m: {"epoch": 3, "state_dict": prefixed("model.", m)},
        lambda m: prefixed("_orig_mod.student.backbone.module.", m),
        lambda m: torch.optim.swa_utils.AveragedModel(m).state_dict(),
        lambda m: nn.Sequential(nn.DataParallel(m[0]), *m[1:]).state_dict(),
        lambda m: prefixed("backbone.", m) | {"criterion.weight": torch.ones(4)},
        lambda m: prefixed("model.", m) | prefixed("ema.", m),
        lambda m: {"critic": nn.Linear(1, 1).state_dict(), "generator": m.state_dict()},
    ],
)
def test_the_module_is_found_under_its_prefix(save):
    assert_same(load(save(source := trained())), source)


def test_a_trainers_other_keys_are_named_and_kept_for_npy():
    module = load(prefixed("model.", trained()) | {"scale": torch.ones(1)})
    assert "'scale'" in saved_files.notes_of(module)[0]
    assert "scale" in saved_files.all_tensors(module, Path("saved.pt"))


@pytest.mark.parametrize(("raw", "averaged"), [("model.", "ema.module."), ("", "module.")])
def test_raw_and_averaged_weights_are_not_guessed(raw, averaged):
    ema = trained()
    with pytest.raises(irconv.SourceError, match="several sets") as caught:
        load({"state_dict": prefixed(raw, trained()) | prefixed(averaged, ema)})
    advice = str(caught.value).rpartition("of its own: ")[2]
    exec(advice, {"torch": torch, "FILE": "saved.pt", "NEW_FILE": "ema.pt"})
    assert_same(load(Path("ema.pt")), ema)


def pruned(module):
    prune.l1_unstructured(module[0], "weight", 0.5)
    return prefixed("model.", module)


@pytest.mark.parametrize(
    ("save", "cause"),
    [
        (pruned, "saved with pruning"),
        (lambda m: prefixed("encoder.", m) | prefixed("head.", nn.Linear(1, 7)), "larger model"),
        (lambda m: {f"layer{key}": x for key, x in m.state_dict().items()}, "the names do not"),
        (lambda m: m[1].state_dict(), "only the submodule '1'"),
        (lambda m: prefixed("net.", m[:2]), "more weights than the file"),
        (lambda m: prefixed("net.", m.append(nn.Linear(1, 1))), "fewer weights than the file"),
        (lambda m: m.state_dict() | {"2.bias": torch.ones(2)}, "other sizes"),
        (lambda m: nn.GRU(2, 2).state_dict(), "another model"),
    ],
)
def test_keys_that_do_not_fit_are_explained(save, cause):
    with pytest.raises(irconv.SourceError, match=cause):
        load(save(trained()))


def save_shards(module, suffix, has_index=True):
    (folder := Path("shards")).mkdir()
    state, save = module.state_dict(), safetensors.torch.save_file
    names = {key: f"model-0000{1 + (key > '1.r')}-of-00002{suffix}" for key in state}
    for name in set(names.values()):
        part = {key: item for key, item in state.items() if names[key] == name}
        (torch.save if suffix == ".bin" else save)(part, folder / name)
    if has_index:
        (folder / f"model{suffix}.index.json").write_text(json.dumps({"weight_map": names}))
    torch.save({"lr": 0.1}, folder / "optimizer.pt")
    return folder


@pytest.mark.parametrize("suffix", [".safetensors", ".bin"])
@pytest.mark.parametrize("has_index", [True, False])
def test_shards_are_joined(suffix, has_index):
    folder = save_shards(source := trained(), suffix, has_index)
    for given in (folder, *folder.glob("*.json")):
        assert_same(load(given), source)
    first, second = sorted(folder.glob("model-*"))
    with pytest.raises(irconv.SourceError, match="one of several shards"):
        load(first)
    torch.save(trained().state_dict(), folder / "ema.pt")
    with pytest.raises(irconv.SourceError, match="several sets"):
        load(folder)
    (folder / "ema.pt").unlink()
    second.unlink()
    with pytest.raises(irconv.SourceError, match=r"missing|only 1 of its 2"):
        load(folder)


def test_an_index_stays_in_its_folder():
    Path("model.index.json").write_text('{"weight_map": {"w": "../other.bin"}}')
    with pytest.raises(irconv.SourceError, match="not in its folder"):
        load(Path("model.index.json"))


def test_shards_are_hashed_and_spared():
    folder = save_shards(trained(), ".bin")
    report = irconv.build(bare(), target="npy", output="built", weights=folder)
    assert {item["name"] for item in report.sources} == {x.name for x in folder.glob("model*")}
    with pytest.raises(irconv.UsageError, match="holds the --weights"):
        irconv.build(bare(), target="npy", output=folder, weights=folder, force=True)


def made_by(body):
    torch.save((source := trained()).state_dict(), "state.pt")
    torch.save(source, "whole.pt")
    safetensors.torch.save_file(source.state_dict(), "state.safetensors")
    np.savez("state.npz", **source.state_dict())
    Path("net.py").write_text(NET.format(body=body))
    return frontends.identify(Path("net.py:make"), Reading()).weights(), source


@pytest.mark.parametrize(
    "body",
    [
        "net.load_state_dict(state)",
        "net.load_state_dict(state, assign=True); net = copy.deepcopy(net).double()",
        "safetensors.torch.load_model(net, 'state.safetensors')",
        "net = torch.load('whole.pt', weights_only=False)",
        "[x.copy_(torch.tensor(np.load('state.npz')[k])) for k, x in net.state_dict().items()]",
        "[x[s].copy_(state[k][s]) for k, x in net.state_dict().items() if x.ndim"
        " for s in (slice(2), slice(2, None))]",
        "[net.load_state_dict({k: x}, strict=False) for k, x in state.items()]",
    ],
)
def test_a_factory_may_load_its_own_weights(body):
    weights, source = made_by(body)
    assert len(weights) == 8
    for name, array in weights.items():
        np.testing.assert_array_equal(array, source.state_dict()[name])


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("pass", "left as it initialises them"),
        ("torch.manual_seed(0); net = copy.deepcopy(bare())", "left as it initialises them"),
        ("net.load_state_dict(bare().state_dict())", "left as it initialises them"),
        ("net = torch.ao.quantization.quantize_dynamic(net[:1])", "left as it initialises them"),
        ("net = nn.LayerNorm(3)", "left as it initialises them"),
        (
            "[x.copy_(torch.from_numpy(np.random.default_rng().random(x.shape)))"
            " for x in net.state_dict().values() if x.ndim]",
            "left as it initialises them",
        ),
        ("net.load_state_dict(state); net[2] = nn.Linear(4, 2)", r"only some.*'2\.weight'"),
        ("del state['1.bias']; net.load_state_dict(state, strict=False)", r"only some.*'1\.bias'"),
        ("net.mean = nn.Buffer(torch.zeros(3)); net.load_state_dict(state, False)", "'mean'"),
        ("[x.data.copy_(state[k]) for k, x in net.named_parameters()]", "running_mean"),
        ("[x[:2].copy_(state[k][:2]) for k, x in net.state_dict().items() if x.ndim]", "only some"),
    ],
)
def test_weights_that_were_not_loaded_are_refused(body, cause):
    with pytest.raises(irconv.UsageError, match=cause):
        made_by(body)
