"""Greedy decoding with a cache: the built `generate`, that of `transformers`, and onnxruntime."""

from __future__ import annotations

import runpy
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import irconv
from benchmarks import limit

DECODER = "gpt2_decoding"
LAYERS, HEADS, HEAD_SIZE = 6, 12, 64  # as in DistilGPT2
PROMPT, NEW_TOKENS = 16, 32

Call = Callable[[], Any]


def calls(name: str, folder: Path, output: Path) -> tuple[Call, Call, Call]:
    import torch
    import transformers

    torch.manual_seed(0)
    config = transformers.GPT2Config(n_layer=LAYERS, n_head=HEADS, n_embd=HEADS * HEAD_SIZE)
    original = transformers.GPT2LMHeadModel(config).eval()
    original.generation_config.eos_token_id = None
    irconv.build(original, "torch", output, kv_cache=True, verify=False)
    graph = irconv.build(original, "onnx", f"{output}_onnx", kv_cache=True, verify=False)
    built = runpy.run_path(str(output / "model.py"))["load"]()
    step, prompt = limit.runner(graph.folder / "model.onnx"), torch.arange(PROMPT)[None]
    options = {"attention_mask": torch.ones_like(prompt), "do_sample": False}
    return (
        lambda: built.generate(prompt, max_new_tokens=NEW_TOKENS),
        lambda: original.generate(prompt, max_new_tokens=NEW_TOKENS, **options),
        lambda: _greedy(step, prompt.numpy()),
    )


def _greedy(step: Callable[..., list[np.ndarray]], tokens: np.ndarray) -> np.ndarray:
    new, cache = tokens, [np.zeros((1, HEADS, 0, HEAD_SIZE), np.float32)] * (2 * LAYERS)
    for _ in range(NEW_TOKENS):
        positions = np.arange(tokens.shape[1])[None, -new.shape[1] :]
        logits, *cache = step(new, np.ones_like(tokens), positions, *cache)
        new = logits[:, -1:].argmax(-1)
        tokens = np.hstack([tokens, new])
    return tokens
