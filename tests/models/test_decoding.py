"""Pretrained decoders give the greedy tokens of transformers from the built folder."""

import pytest
import torch
import transformers
from decoders import generated, loaded
from helpers import build

PROMPTS = ["The capital of France is", "Once upon a time, in a small village by the sea, there"]


@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_greedy_tokens(name, download, tmp_path):
    folder = download(name)
    built = build(folder, "torch", tmp_path, kv_cache=True, precision="float32", verify=True)
    assert built.report.verification.status == "passed"

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    given = tokenizer(PROMPTS, padding=True, return_tensors="pt")
    ids, mask = given["input_ids"], given["attention_mask"]
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokens = loaded(built).generate(ids, max_new_tokens=32, attention_mask=mask)
    assert tokens.tolist() == generated(model, 32, ids=ids, mask=mask)
