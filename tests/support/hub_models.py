"""Tiny `transformers` models, with weights large enough that a mistake shows."""

import json

import numpy as np
import torch
import transformers

TEXT = {
    "input_ids": np.array([[5, 17, 3, 9, 12], [8, 4, 13, 0, 0]]),
    "attention_mask": np.array([[1, 1, 1, 1, 1], [1, 1, 1, 0, 0]]),
}
SIZES = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
BERT = {**SIZES, "intermediate_size": 12, "vocab_size": 20, "max_position_embeddings": 40}
T5 = {"vocab_size": 20, "d_model": 8, "d_kv": 4, "d_ff": 12, "num_layers": 1, "num_heads": 2}


def make(name, seed=0, **settings):
    kind = getattr(transformers, name)
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(seed)
        model = kind(kind.config_class(**settings)).eval()
        for weight in model.parameters():
            weight.add_(0.3 * torch.randn_like(weight))
    return model


def saved(model, folder, **settings):
    model.save_pretrained(folder, **settings)
    return folder


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def results(model, feed):
    with torch.no_grad():
        found = model(**{name: torch.from_numpy(x) for name, x in feed.items()})
    return {key: x.numpy() for key, x in found.items() if torch.is_tensor(x)}
