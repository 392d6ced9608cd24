"""`--kv-cache`. The sweeps have more architectures and targets."""

import pytest
import torch
from decoders import GROUPED, MASK, PROMPTS, SMALL, decoded, generated, loaded, windowed
from helpers import build, parse
from hub_models import BERT, T5, make

import irconv


def test_steps_and_generate_give_the_tokens_of_transformers(tmp_path):
    model = windowed(num_hidden_layers=1)
    built = build(model, "torch", tmp_path, kv_cache=True, verify=True)
    assert [(port.source_name, port.shape) for port in built.report.inputs] == [
        ("input_ids", ("N", "L")),
        ("attention_mask", ("N", "T")),
        ("position_ids", ("N", "L")),
        ("past_key_values.0.key", ("N", 2, "P", 4)),
        ("past_key_values.0.value", ("N", 2, "P", 4)),
    ]
    names = [port.source_name for port in built.report.outputs]
    assert names == ["logits", "present.0.key", "present.0.value"]
    shapes = built.report.verification.input_shapes
    steps = {(x["input_ids"][1], x["past_key_values.0.key"][2]) for x in shapes}
    assert steps >= {(7, 0), (1, 0), (1, 7), (1, 8), (3, 10), (9, 0)}
    assert "enable_gqa=True" in built.source

    expected, net = generated(model, 9), loaded(built)
    assert decoded(built, 9) == expected
    ids, mask = torch.from_numpy(PROMPTS), torch.from_numpy(MASK)
    assert net.generate(ids, max_new_tokens=9, attention_mask=mask).tolist() == expected
    assert net.generate(ids[:1], max_new_tokens=9).tolist() == expected[:1]
    for eos in (expected[0][7], expected[1][5]):
        assert net.generate(ids, 9, mask, eos_token_id=eos).tolist() == generated(model, 9, eos)
    empty = torch.zeros(2, 2, 0, 4)
    with pytest.raises(ValueError, match=r"T == P \+ L"):
        net(ids, mask[:, 1:], ids, empty, empty)


@pytest.mark.parametrize(
    ("name", "settings", "cause"),
    [
        ("T5ForConditionalGeneration", T5, "encoder-decoder"),
        ("BertForMaskedLM", BERT, "returns no cache"),
        ("MistralModel", GROUPED, "no head"),
        ("MistralForSequenceClassification", GROUPED, "no head"),
        ("MambaForCausalLM", SMALL, "keeps its state in"),
    ],
)
def test_other_models_are_refused(name, settings, cause, tmp_path):
    with pytest.raises(irconv.UsageError, match=cause):
        build(make(name, **settings), "torch", tmp_path, kv_cache=True)


def test_other_sources_and_ports_are_refused(tmp_path):
    for source in (parse("(float[2] x) => (y) { y = Relu(x) }"), torch.nn.ReLU()):
        with pytest.raises(irconv.UsageError, match="--kv-cache is for a Hugging Face decoder"):
            build(source, "torch", tmp_path, kv_cache=True)
    with pytest.raises(irconv.UsageError, match="--input does not go with --kv-cache"):
        build(windowed(), "torch", tmp_path, kv_cache=True, inputs=["input_ids:1xL"])


def test_a_window_that_only_the_cache_has_is_refused(tmp_path):
    model = make("LlamaForCausalLM", **GROUPED, sliding_window=600)
    with pytest.raises(irconv.UsageError, match="--assume 'T <= 600'"):
        build(model, "torch", tmp_path, kv_cache=True)


def test_state_outside_the_cache_is_refused(tmp_path):
    def remember(layer, inputs, result):
        earlier, layer.last = getattr(layer, "last", 0), result[:, -1:]
        return result + earlier

    (model := windowed()).model.embed_tokens.register_forward_hook(remember)
    with pytest.raises(irconv.UsageError, match="other logits for new token 2"):
        build(model, "torch", tmp_path, kv_cache=True)
