"""A small model of each task, built and verified, and weights brought back into the stock class."""

import copy
import runpy

import helpers
import numpy as np
import pytest
import safetensors.torch
import torch
from hub_models import BERT, SIZES, T5, TEXT, make, results, saved

import irconv

RNG = np.random.default_rng(0)
TRANSLATION = TEXT | {"decoder_input_ids": np.array([[0, 7, 2], [0, 11, 6]])}
VIT = {**SIZES, "intermediate_size": 12, "image_size": 32}
SPEECH = {**BERT, "conv_dim": [4] * 7, "num_conv_pos_embedding_groups": 2}
TASKS = {
    "BertForMaskedLM": (BERT, TEXT),
    "T5ForConditionalGeneration": (T5, TRANSLATION),
    "ViTForImageClassification": (VIT, {"pixel_values": RNG.random((3, 3, 32, 32), np.float32)}),
    "Wav2Vec2ForCTC": (SPEECH, {"input_values": RNG.random((2, 3000), np.float32)}),
}


def check(built, expected, feed):
    assert [port.name for port in built.report.inputs] == list(feed)
    assert [port.name for port in built.report.outputs] == list(expected)
    for got, want in zip(built.runner()(feed)[0], expected.values(), strict=True):
        helpers.assert_close(got, want)


@pytest.mark.parametrize("name", TASKS)
def test_a_folder_builds_alone(name, tmp_path):
    settings, feed = TASKS[name]
    model = make(name, **settings)
    built = helpers.build(saved(model, tmp_path / "model"), "torch", tmp_path, verify=True)
    check(built, results(model, feed), feed)


def test_a_live_model_is_left_as_it_was(tmp_path):
    model = make("LlamaForCausalLM", **BERT).train()
    config = copy.deepcopy(model.config)
    built = helpers.build(model, "onnx", tmp_path)
    assert model.training and model.config == config and not model._forward_hooks
    check(built, results(model.eval(), TEXT), TEXT)


def test_missing_weights_are_refused_where_an_output_needs_them(tmp_path):
    model = make("BertModel", **BERT)
    folder = saved(model, tmp_path / "model")
    state = {key: x for key, x in model.state_dict().items() if not key.startswith("pooler")}
    safetensors.torch.save_file(state, folder / "model.safetensors")
    with pytest.raises(
        irconv.SourceError, match=r"(?s)pooler.dense.bias.*tensor last_hidden_state"
    ):
        helpers.build(folder, "onnx", tmp_path)
    built = helpers.build(folder, "onnx", tmp_path, output_tensors=["last_hidden_state"])
    check(built, {"last_hidden_state": results(model, TEXT)["last_hidden_state"]}, TEXT)
    arrays = irconv.build(folder, "npy", tmp_path / "npy").folder / "weights"
    assert {path.stem for path in arrays.iterdir()} == set(state)


@pytest.mark.parametrize("name", ["BertForMaskedLM", "T5ForConditionalGeneration"])
def test_weights_tuned_in_keras_go_back_into_the_stock_class(name, tmp_path):
    settings, feed = TASKS[name]
    stock = make(name, **settings)
    folder = saved(stock, tmp_path / "model")
    (folder / "vocab.txt").write_text("[PAD]")
    built = helpers.build(folder, "keras", tmp_path, trainable=True, output_tensors=["logits"])
    tuned = runpy.run_path(str(built.folder / "model.py"))["load"]()
    for weight in tuned.trainable_weights:
        weight.assign(weight + 0.05 * RNG.standard_normal(weight.shape, np.float32))
    expected = np.asarray(tuned(list(feed.values())))

    if name == "BertForMaskedLM":
        irconv.transfer(tuned, into=stock)
    else:
        irconv.transfer(tuned, into=folder, output=tmp_path / "tuned")
        assert (tmp_path / "tuned" / "vocab.txt").read_text() == "[PAD]"
        stock = type(stock).from_pretrained(tmp_path / "tuned")
        with pytest.raises(irconv.UsageError, match="not an empty folder"):
            irconv.transfer(tuned, into=folder, output=folder, force=True)
    helpers.assert_close(results(stock, feed)["logits"], expected)
    assert stock.config.use_cache
    assert stock.get_output_embeddings().weight is stock.get_input_embeddings().weight


def test_untied_weights_do_not_go_into_a_class_that_ties_them():
    source = make("BertForMaskedLM", seed=1, tie_word_embeddings=False, **BERT)
    stock = make("BertForMaskedLM", **BERT)
    before = copy.deepcopy(stock.state_dict())
    with pytest.raises(irconv.VerificationError, match="word_embeddings"):
        irconv.transfer(source, into=stock)
    assert all(torch.equal(x, before[key]) for key, x in stock.state_dict().items())
