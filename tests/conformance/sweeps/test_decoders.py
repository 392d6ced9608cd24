"""Decoders with a cache: from `transformers` with `--kv-cache`, and from onnxruntime-genai."""

import numpy as np
import pytest
import torch
from decoders import GROUPED, MASK, PROMPTS, SMALL, decoded, generated, loaded, windowed
from helpers import build
from hub_models import make, saved
from onnx_decoders import decoder

import irconv

LATENT = {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 2}
LATENT |= {"v_head_dim": 3, "num_key_value_heads": 4, "first_k_dense_replace": 2}


@pytest.mark.parametrize(
    ("name", "settings", "target"),
    [
        ("GPT2LMHeadModel", SMALL | {"n_positions": 40}, "keras"),
        ("BloomForCausalLM", SMALL, "onnx"),  # it takes no positions
        ("Gemma2ForCausalLM", GROUPED | {"head_dim": 4, "sliding_window": 6}, "keras"),
        ("MixtralForCausalLM", GROUPED | {"num_local_experts": 4}, "torch"),
        ("DeepseekV3ForCausalLM", GROUPED | LATENT, "torch"),  # its values have another width
    ],
    ids=lambda item: item if isinstance(item, str) else "",
)
def test_greedy_tokens(name, settings, target, tmp_path):
    model = make(name, **settings)
    built = build(model, target, tmp_path, kv_cache=True, verify=True)
    assert decoded(built, 9) == generated(model, 9)


def test_verify_finds_an_edit_to_a_step_or_to_generate(tmp_path):
    folder = saved(windowed(num_hidden_layers=1), tmp_path / "model")
    built = build(folder, "torch", tmp_path, kv_cache=True)
    code = built.source
    for old, new, words in [(" - 6)", " - 7)", "differs"), ("value=1", "value=0", "in generate")]:
        assert old in code
        (built.folder / "model.py").write_text(code.replace(old, new))
        with pytest.raises(irconv.VerificationError, match=words):
            irconv.verify(folder, built.folder)


def test_narrowed_sizes(tmp_path):
    model = make("LlamaForCausalLM", **GROUPED, sliding_window=12)
    built = build(
        model, "torch", tmp_path, kv_cache=True, verify=True, assume=["T <= 12", "N == 1"]
    )
    assert decoded(built, 7, PROMPTS[1:], MASK[1:]) == generated(model, 7)[1:]
    with pytest.raises(ValueError, match="T <= 12"):
        loaded(built).generate(torch.from_numpy(PROMPTS[:1]), max_new_tokens=9)


def test_given_data_is_run_beside_the_steps(tmp_path):
    empty = np.zeros((2, 2, 0, 4), np.float32)
    data = {"input_ids": PROMPTS, "attention_mask": MASK, "position_ids": MASK.cumsum(1)}
    data |= {"past_key_values.0.key": empty, "past_key_values.0.value": empty}
    np.savez(file := tmp_path / "data.npz", **data)
    model = windowed(num_hidden_layers=1)
    built = build(model, "onnx", tmp_path, kv_cache=True, verify=True, data=file)
    lengths = [shapes["attention_mask"][1] for shapes in built.report.verification.input_shapes]
    assert lengths[:4] == [5, 7, 8, 9]


@pytest.mark.parametrize(
    ("element", "target"),
    [("float", x) for x in ("torch", "keras", "tf", "tflite", "torchscript", "savedmodel")]
    + [("float16", "torch")],
)
def test_grouped_query_attention(element, target, tmp_path):
    found = build(decoder(element), target, tmp_path, verify=True).report.verification
    assert found.status == "passed"
    assert "step 3 after two prompts" in found.aims


def test_bfloat16(tmp_path):
    model = windowed(num_hidden_layers=1).bfloat16()
    built = build(model, "torch", tmp_path, kv_cache=True, verify=True)
    assert {port.dtype for port in built.report.inputs[3:]} == {"bfloat16"}
    tokens = loaded(built).generate(torch.from_numpy(PROMPTS), 3, torch.from_numpy(MASK))
    assert tokens.tolist() == generated(model, 3)
