"""A module for one step of a `transformers` decoder, with plain tensors in place of its cache."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from transformers import cache_utils

from irconv.core import decoding
from irconv.core.errors import UsageError
from irconv.frontends.pytorch import eager
from irconv.frontends.pytorch.failures import refusing

PROMPT = 5  # tokens in the example
_PLAIN_LAYERS = cache_utils.DynamicLayer, cache_utils.DynamicSlidingWindowLayer


class _Layer(cache_utils.DynamicLayer):
    """Keeps every token, so a window is left to the mask. It never asks whether it is empty."""

    def __init__(self, keys: torch.Tensor, values: torch.Tensor) -> None:
        super().__init__()
        self.keys, self.values, self.is_initialized = keys, values, True
        self.dtype, self.device = keys.dtype, keys.device

    def get_seq_length(self) -> int:
        assert self.keys is not None
        return self.keys.shape[2]


class Step(nn.Module):
    """Shares the model's submodules and weights, so that they keep their names."""

    def __init__(self, model: Any, keyword: str, cache: Any) -> None:
        """`cache` is the one that the model made for itself, and takes under this `keyword`."""
        super().__init__()
        for table in ("_modules", "_parameters", "_buffers", "_non_persistent_buffers_set"):
            vars(self)[table] = vars(model)[table]
        self._own = model, cache  # in a tuple, the model does not become a submodule
        self._keyword = keyword
        self.slots = [i for i, layer in enumerate(cache.layers) if _is_filled(layer)]

    @property
    def decoder(self) -> Any:
        """The `transformers` model."""
        return self._own[0]

    @property
    def layers(self) -> list[Any]:
        """The filled layers of the model's own cache."""
        return [self._own[1].layers[index] for index in self.slots]

    @property
    def examples(self) -> list[torch.Tensor]:
        """The keys and the values of each layer, for one short prompt."""
        return [x for layer in self.layers for x in (layer.keys, layer.values)]

    def cache_of(self, layers: Sequence[Any]) -> Any:
        """A cache like the model's own, with these layers in place of its filled ones."""
        cache, given = copy.copy(self._own[1]), dict(zip(self.slots, layers, strict=True))
        cache.layers = [given.get(i, copy.copy(own)) for i, own in enumerate(cache.layers)]
        return cache

    def run(
        self, ids: torch.Tensor, mask: torch.Tensor, positions: torch.Tensor, cache: Any
    ) -> Any:
        """The logits. The model adds the new tokens to `cache`."""
        given = {"input_ids": ids, "attention_mask": mask, self._keyword: cache}
        if "position_ids" in inspect.signature(self.decoder.forward).parameters:
            given["position_ids"] = positions
        return self.decoder(**given, use_cache=True, return_dict=True).logits

    def forward(
        self,
        input_ids: torch.Tensor,
        attention_mask: torch.Tensor,
        position_ids: torch.Tensor,
        past_key_values: list[dict[str, torch.Tensor]],
    ) -> dict[str, torch.Tensor]:
        (batch, new), past = input_ids.shape, past_key_values[0]["key"].shape[2]
        lengths = [(attention_mask, 1, past + new), (position_ids, 1, new)]
        lengths += [(x, 2, past) for pair in past_key_values for x in pair.values()]
        for tensor, axis, length in lengths:  # the trace then has one symbol for each size
            torch._check(tensor.shape[0] == batch)
            torch._check(tensor.shape[axis] == length)
        layers = [_Layer(pair["key"], pair["value"]) for pair in past_key_values]
        logits = self.run(input_ids, attention_mask, position_ids, self.cache_of(layers))
        results: list[Any] = [logits, *(x for layer in layers for x in (layer.keys, layer.values))]
        return dict(zip(decoding.output_names(len(layers)), results, strict=True))


def of(model: Any) -> Step:
    """The step of a decoder. A `UsageError` says why a model is none."""
    if model.config.is_encoder_decoder:
        raise refusal(model, "it is an encoder-decoder, which also caches its encoder's states")
    if "input_ids" not in (takes := inspect.signature(model.forward).parameters):
        raise refusal(model, "it takes no input_ids")
    ids, snapshot = torch.arange(PROMPT)[None], eager.Snapshot(model)
    with refusing(f"{type(model).__name__} does not run on input_ids alone"), torch.no_grad():
        mask = torch.ones_like(ids)
        result = model(input_ids=ids, attention_mask=mask, use_cache=True, return_dict=True)
    snapshot.restore()
    state = [key for key, item in result.items() if key in takes and not torch.is_tensor(item)]
    if not state:
        raise refusal(model, "it returns no cache")
    if problem := _cache_problem(cache := result[state[0]]):
        raise refusal(model, problem)
    logits = result.get("logits")
    if not torch.is_tensor(logits) or logits.shape[:-1] != ids.shape or not model.can_generate():
        raise refusal(model, "it has no head that gives logits for the next token")
    return Step(model, state[0], cache)


def refusal(model: Any, cause: str) -> UsageError:
    """The error for a model that `--kv-cache` cannot take."""
    return UsageError(
        f"--kv-cache is for a decoder whose whole state is a cache of keys and values. "
        f"{type(model).__name__} is none: {cause}.\nBuild it without --kv-cache.",
        option="kv_cache",
    )


def _is_filled(layer: Any) -> bool:
    return torch.is_tensor(getattr(layer, "keys", None)) and layer.keys.numel() > 0


def _cache_problem(cache: Any) -> str | None:
    if type(cache) is not cache_utils.DynamicCache:
        return f"it keeps its state in a {type(cache).__name__}"
    layer: Any
    for index, layer in enumerate(cache.layers):
        if type(layer).__name__ == "DummyLayer":  # it keeps nothing; older versions lack the class
            continue
        if type(layer) not in _PLAIN_LAYERS:
            return f"layer {index} keeps its state in a {type(layer).__name__}"
        if _is_filled(layer) and not all(
            x.ndim == 4 and len(x) == 1 for x in (layer.keys, layer.values)
        ):
            return f"the cache of layer {index} has the shape {tuple(layer.keys.shape)}"
        if _is_filled(layer) and layer.get_seq_length() != PROMPT:
            return f"layer {index} does not cache one key for each token"
    return None if any(map(_is_filled, cache.layers)) else "it leaves its cache empty"
