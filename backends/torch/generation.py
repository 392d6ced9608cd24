"""The `generate` method of a decoder that was imported with `--kv-cache`."""

from __future__ import annotations

import onnx_ir as ir

from irconv.core import decoding
from irconv.core.graph import dims

_GENERATE = '''@torch.no_grad()
def generate(self, input_ids, max_new_tokens=20, attention_mask=None, eos_token_id=None):
    """The prompts with their new tokens, chosen greedily. Pad prompts on the left."""
    mask = torch.ones_like(input_ids) if attention_mask is None else attention_mask
    weight = max(self.parameters(), key=torch.numel)
    {cache}
    new, ended = input_ids, torch.zeros_like(input_ids[:, :1], dtype=torch.bool)
    for _ in range(max_new_tokens):
        positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -new.shape[1] :]
        logits, *cache = self(new, mask, positions, *cache)
        new = logits[:, -1:].argmax(-1).masked_fill(ended, eos_token_id or 0)
        input_ids, mask = torch.cat([input_ids, new], 1), F.pad(mask, (0, 1), value=1)
        if eos_token_id is not None and (ended := new == eos_token_id).all():
            break
    return input_ids'''


def methods(model: ir.Model) -> list[str]:
    """The source of `generate`, if the model is a decoder with a cache."""
    if not decoding.has_cache(model):
        return []
    sizes = [dims(value)[1::2] for value in model.graph.inputs[len(decoding.TEXT_INPUTS) :]]
    if len(set(sizes)) == 1:
        heads, width = sizes[0]
        cache = f"[weight.new_zeros(len(mask), {heads}, 0, {width})] * {len(sizes)}"
    else:
        period = next(n for n in range(1, len(sizes) + 1) if sizes == sizes[:n] * (len(sizes) // n))
        listed = f"{sizes[:period]} * {len(sizes) // period}".removesuffix(" * 1")
        cache = f"[weight.new_zeros(len(mask), heads, 0, width) for heads, width in {listed}]"
    return [_GENERATE.format(cache=f"cache = {cache}")]
