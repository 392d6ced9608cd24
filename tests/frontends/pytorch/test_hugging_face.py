"""Hugging Face folders: what is read, and what is refused. `make sweeps` builds more of them."""

import hashlib
import json
import sys

import helpers
import hub_models
import numpy as np
import pytest
import safetensors.torch
import torch
from hub_models import BERT, SIZES, TEXT, edit_config, make, saved

import irconv
from irconv.core.interfaces.source import Reading
from irconv.frontends.pytorch.huggingface import folders, loading, ports

OWN_CODE = """
import pathlib, torch, transformers
pathlib.Path({marker!r}).touch()

class OwnConfig(transformers.PreTrainedConfig):
    model_type = "own"

class Own(transformers.PreTrainedModel):
    config_class = OwnConfig

    def __init__(self, config):
        super().__init__(config)
        self.embed = torch.nn.Embedding(20, 3)
        self.post_init()

    def forward(self, input_ids):
        return {{"doubled": 2 * self.embed(input_ids)}}
"""


@pytest.fixture(scope="module")
def bert():
    return make("BertModel", **BERT)


@pytest.fixture
def folder(bert, tmp_path):
    return saved(bert, tmp_path / "bert")


def loaded(path, **options):
    return loading.load(folders.find(path), Reading(**options))


def refusal(path, **options):
    with pytest.raises(irconv.SourceError) as caught:
        helpers.build(path, "onnx", path.parent, **options)
    return str(caught.value)


def test_a_sharded_snapshot_gives_the_class_and_the_ports(tmp_path):
    model = make("GPT2LMHeadModel", vocab_size=20, n_embd=8, n_layer=1, n_head=2)
    blobs = saved(model, tmp_path / "models--org--tiny" / "blobs", max_shard_size=2000)
    (snapshot := blobs.parent / "snapshots" / "0a1b").mkdir(parents=True)
    for path in blobs.iterdir():
        (snapshot / path.name).symlink_to(path)
    state = torch.get_rng_state()
    built = helpers.build(snapshot / "config.json", "torch", tmp_path)
    assert torch.equal(state, torch.get_rng_state())
    ports = [(port.name, port.shape) for port in (*built.report.inputs, *built.report.outputs)]
    assert ports == [(name, ("N", "L")) for name in TEXT] + [("logits", ("N", "L", 20))]
    helpers.assert_close(built.runner()(TEXT)[0][0], hub_models.results(model, TEXT)["logits"])
    assert "tiny" in built.source.splitlines()[0]
    hashes = {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in blobs.iterdir()}
    assert len(hashes) > 4
    assert {item["name"]: item["sha256"] for item in built.report.sources} == hashes
    for output in (snapshot, blobs):
        with pytest.raises(irconv.UsageError, match="holds the source"):
            irconv.build(snapshot, "torch", output, force=True)


def test_a_pickle_is_read_for_its_weights_only(bert, folder, tmp_path):
    class Touch:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    (folder / "model.safetensors").unlink()
    torch.save(bert.state_dict(), folder / "pytorch_model.bin")
    assert torch.equal(loaded(folder).model.pooler.dense.weight, bert.pooler.dense.weight)
    torch.save(bert.state_dict() | {"extra": Touch()}, folder / "pytorch_model.bin")
    assert "can run code" in refusal(folder, trust=True)
    assert not (tmp_path / "ran").exists()


def test_the_stored_dtype_is_kept(tmp_path):
    path = saved(make("BertModel", **BERT).bfloat16(), tmp_path)
    assert loaded(path).model.dtype == torch.bfloat16


def test_code_in_the_folder_needs_trust(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "c"))
    (path := tmp_path / "own").mkdir()
    (path / "own.py").write_text(OWN_CODE.format(marker=str(tmp_path / "ran")))
    classes = {"AutoConfig": "own.OwnConfig", "AutoModel": "org/other--own.Own"}
    config = {"model_type": "own", "architectures": ["Own"], "auto_map": classes}
    (path / "config.json").write_text(json.dumps(config))
    table = torch.arange(60.0).reshape(20, 3)
    safetensors.torch.save_file({"embed.weight": table}, path / "model.safetensors")
    assert "--trust" in refusal(path)
    assert not (tmp_path / "ran").exists()
    built = helpers.build(path, "onnx", tmp_path, trust=True)
    assert [port.name for port in built.report.outputs] == ["doubled"]
    assert "own.py" in [item["name"] for item in built.report.sources]
    np.testing.assert_array_equal(built.runner()(TEXT)[0][0], 2 * table[TEXT["input_ids"]])


def test_the_stock_class_can_stand_for_the_code_and_needs_no_kernel(folder):
    classes = {"AutoModel": "absent.BertModel"}
    edit_config(folder, auto_map=classes, attn_implementation="kernels-community/flash-attn")
    assert "--argument auto_map=None" in refusal(folder)
    model = loaded(folder, arguments={"auto_map": None}).model
    assert (type(model).__name__, model.config._attn_implementation) == ("BertModel", "sdpa")


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"intermediate_size": 13}, "is (12,) in the file and (13,) in the model"),
        ({"num_hidden_layers": 0}, "has no place for 'encoder.layer.0"),
        ({"model_type": "newer"}, "'newer', which transformers"),
        ({"architectures": ["pipeline"]}, "--argument architectures=CLASS"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantization_config"),
        ({"transformers_weights": "../x.safetensors"}, "not in its folder"),
        ({"hidden_size": "wide"}, "hidden_size"),
    ],
)
def test_a_config_that_does_not_fit_is_refused(folder, changes, cause):
    edit_config(folder, **changes)
    assert cause in refusal(folder)


@pytest.mark.parametrize(
    ("name", "contents", "cause"),
    [
        ("model.safetensors", None, "has no weights"),
        ("model.safetensors", "version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
        ("config.json", "{", "not valid JSON"),
        ("config.json", "{}", "names no class"),
        ("adapter_config.json", "{}", "PEFT adapter"),
    ],
)
def test_a_broken_folder_is_refused(folder, name, contents, cause):
    if contents is None:
        (folder / name).unlink()
    else:
        (folder / name).write_text(contents)
    assert cause in refusal(folder)


def test_a_missing_shard_is_named(bert, tmp_path):
    path = saved(bert, tmp_path / "bert", max_shard_size=2000)
    (shard := min(path.glob("model-*"))).unlink()
    assert f"lacks {shard.name!r}" in refusal(path)


def test_a_weight_that_the_class_does_not_report_still_counts_as_missing(bert, folder, monkeypatch):
    state = {key: x for key, x in bert.state_dict().items() if key != "pooler.dense.weight"}
    safetensors.torch.save_file(state, folder / "model.safetensors")
    monkeypatch.setattr(type(bert), "_keys_to_ignore_on_load_missing", ["pooler"])
    assert loaded(folder).missing == ["pooler.dense.weight"]


def test_arguments_change_the_config(folder):
    found = loaded(folder, arguments={"architectures": "BertForMaskedLM", "layer_norm_eps": 0.5})
    assert (type(found.model).__name__, found.model.config.layer_norm_eps) == (
        "BertForMaskedLM",
        0.5,
    )
    with pytest.raises(irconv.UsageError, match="no setting 'epsilon'"):
        loaded(folder, arguments={"epsilon": 0.5})


def test_transformers_is_an_extra(folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    monkeypatch.delitem(sys.modules, loading.__name__)
    monkeypatch.delattr(sys.modules[loading.__package__], "loading")
    with pytest.raises(irconv.SetupError, match=r"\.\[transformers\]"):
        helpers.build(folder, "onnx", folder.parent)


SMALL = {**SIZES, "intermediate_size": 8}
SPEECH = {"d_model": 12, "encoder_layers": 0, "decoder_layers": 0, "max_source_positions": 20}
TOKENS = "input_ids:NxL:int64 attention_mask:NxL:int64"


@pytest.mark.parametrize(
    ("name", "settings", "expected"),
    [
        ("BertForQuestionAnswering", BERT, f"{TOKENS} token_type_ids:NxL:int64"),
        ("T5ForConditionalGeneration", hub_models.T5, f"{TOKENS} decoder_input_ids:NxM:int64"),
        (
            "ViTModel",
            {**SMALL, "image_size": [32, 48], "num_channels": 1},
            "pixel_values:Nx1x32x48",
        ),
        ("WhisperModel", SPEECH, "input_features:Nx80x40 decoder_input_ids:NxM:int64"),
        (
            "CLIPModel",
            {"text_config": SMALL, "vision_config": {**SMALL, "image_size": 32}},
            "input_ids:NxL:int64 pixel_values:Kx3x32x32 attention_mask:NxL:int64",
        ),
    ],
)
def test_the_usual_inputs(name, settings, expected):
    assert ports.inputs(make(name, **settings), Reading(), folders.Processors()) == expected.split()


def test_the_image_processor_gives_the_size():
    processors = folders.Processors({"size": {"shortest_edge": 80}, "crop_size": 64})
    found = ports.inputs(make("Dinov2Model", **SIZES), Reading(), processors)
    assert found == ["pixel_values:Nx3x64x64"]


def test_given_inputs_are_completed(bert):
    reading = Reading(inputs=["input_ids:1x7", "token_type_ids"])
    found = ports.inputs(bert, reading, folders.Processors())
    assert found == ["input_ids:1x7:int64", "token_type_ids:1x7:int64"]
