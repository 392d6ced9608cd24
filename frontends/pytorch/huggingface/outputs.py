"""Sets a private model up to give its results by key, and to keep no cache."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
import transformers
from torch import nn


def drop_caches(model: nn.Module, asked: Sequence[str] = ()) -> None:
    """Leave the caches out of the model's results, unless the paths in `asked` lead into one."""
    wanted = {path.partition(".")[0] for path in asked}
    takes = inspect.signature(model.forward).parameters.keys() - wanted
    for config in configs(model):
        config.return_dict = True
        if hasattr(config, "use_cache"):
            config.use_cache = False
        if "hidden_states" in wanted:
            config.output_hidden_states = True

    def without_caches(model: nn.Module, inputs: Any, result: Any) -> Any:
        if not isinstance(result, Mapping):
            return result
        # A cache is a collection that `forward` takes back in its next call.
        return {key: x for key, x in result.items() if torch.is_tensor(x) or key not in takes}

    model.register_forward_hook(without_caches)


def configs(model: nn.Module) -> Iterator[Any]:
    """The config of the model, and those of its parts."""
    found = (getattr(part, "config", None) for part in model.modules())
    return (x for x in found if isinstance(x, transformers.PreTrainedConfig))
