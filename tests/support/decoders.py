"""Tiny decoders, and greedy decoding with `transformers` and through a built model's ports."""

import numpy as np
import torch
from hub_models import make

from irconv.backends.runners import model_file

PROMPTS = np.array([[5, 17, 3, 9, 12], [0, 0, 8, 4, 13]])  # the second is padded on the left
MASK = (PROMPTS > 0).astype(np.int64)
SMALL = {"vocab_size": 20, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4}
GROUPED = {**SMALL, "num_key_value_heads": 2, "intermediate_size": 12, "pad_token_id": 0}


def windowed(**settings):
    return make("MistralForCausalLM", **GROUPED | {"sliding_window": 6} | settings)


def generated(model, count, eos=None, ids=PROMPTS, mask=MASK):
    """What transformers generates."""
    model.generation_config.eos_token_id = model.generation_config.pad_token_id = eos
    ids, mask = torch.as_tensor(ids), torch.as_tensor(mask)
    return model.generate(ids, attention_mask=mask, max_new_tokens=count, do_sample=False).tolist()


def loaded(built):
    return model_file.run(built.folder).load()


def decoded(built, count, tokens=PROMPTS, mask=MASK):
    """The loop of docs/decoding.md."""
    step, ports, new = built.runner(), built.report.inputs, tokens
    cache = [np.zeros((len(tokens), x.shape[1], 0, x.shape[3]), x.dtype) for x in ports[3:]]
    for _ in range(count):
        positions = np.maximum(mask.cumsum(1) - 1, 0)[:, -new.shape[1] :]
        arrays = [new, mask, positions, *cache]
        logits, *cache = step({x.source_name: y for x, y in zip(ports, arrays, strict=True)})[0]
        new = logits[:, -1:].argmax(-1)
        tokens, mask = np.hstack([tokens, new]), np.hstack([mask, np.ones_like(new)])
    return tokens.tolist()
