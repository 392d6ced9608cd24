"""Fixes PyTorch's random numbers below autograd, where every kind of dropout looks the same."""

from __future__ import annotations

from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from irconv.core.interfaces.trainee import LOW, Recorder
from irconv.frontends.pytorch import graphs

_UNIFORM = ("rand", "rand_like", "uniform")
_NORMAL = ("normal", "randn", "randn_like")
_BATCH_NORMS = ("native_batch_norm", "_native_batch_norm_legit")


class FixedDraws(TorchDispatchMode):
    """Replaces random numbers with those that the recorder chooses.

    With `biased_variance`, BatchNorm's running variance also divides by n, as in Keras.
    """

    def __init__(self, recorder: Recorder, biased_variance: bool) -> None:
        super().__init__()
        self._recorder, self._is_biased = recorder, biased_variance

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # which would import the compiler, and take seconds

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.overloadpacket.__name__.removesuffix("_")
        if name in _BATCH_NORMS and self._is_biased:
            return _with_biased_variance(func, args, kwargs)
        result = func(*args, **kwargs)
        if torch.Tag.nondeterministic_seeded in func.tags:
            self._fix(name, graphs.bind(func, args, kwargs), result)
        return result

    def _fix(self, name: str, given: dict[str, Any], result: Any) -> None:
        recorder = self._recorder
        if name == "bernoulli":
            result.copy_(self._mask(given.get("p", given["self"]), result.numel()))
        elif name == "native_dropout":
            if given["train"] is not False and 0 < given["p"] < 1:
                result[1].copy_(self._mask(1 - given["p"], result[1].numel()))
                result[0].copy_(given["input"] * result[1] / (1 - given["p"]))
        elif name in _UNIFORM:
            low, high = given.get("from", 0), given.get("to", 1)
            result.fill_(low + (high - low) * recorder.level("uniform", result.numel()))
        elif name == "rrelu_with_noise" and given["training"]:
            low, high, slopes = given["lower"], given["upper"], given["noise"]
            x = result / slopes  # the input may have been overwritten
            slope = low + (high - low) * recorder.level("uniform", result.numel())
            slopes.data.copy_(torch.where(x > 0, 1, slope))
            result.copy_(x * slopes)
        elif name in _NORMAL:
            value = given.get("mean", 0) + given.get("std", 1) * recorder.normal(result.numel())
            result.copy_(torch.as_tensor(value, dtype=result.dtype))
        elif given.get("training", True) and given.get("dropout_p", 1):
            recorder.level("other", 0, name=name)

    def _mask(self, keep: Any, count: int) -> torch.Tensor:
        chances = torch.as_tensor(keep, dtype=torch.float64)
        is_open = (chances > 0) & (chances < 1)
        if not is_open.any():
            return chances > 0
        rate = 1 - float(chances.max()) if chances.min() == chances.max() else None
        is_low = self._recorder.level("mask", count, rate=rate) == LOW
        return chances >= 1 if is_low else chances > 0


def _with_biased_variance(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    given = graphs.bind(func, args, kwargs)
    if (variance := given.get("running_var")) is None or not given["training"]:
        return func(*args, **kwargs)
    kept = variance * (1 - given["momentum"])
    result = func(*args, **kwargs)
    variance.data.sub_((variance - kept) * variance.numel() / given["input"].numel())
    return result
