"""Settles what the signature of `forward` leaves open, by running the module."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from irconv.core.constraints import Constraints
from irconv.core.errors import UsageError
from irconv.core.interfaces.source import Reading
from irconv.frontends.pytorch import eager
from irconv.frontends.pytorch.calls import Call, Sizes
from irconv.frontends.pytorch.ports import nesting, outputs

_MOST_MIXES = 32  # of Python values and tensors
_TOLERANCE = 1e-5


def settle(
    module: nn.Module, call: Call, constraints: Constraints, reading: Reading
) -> tuple[Call, Sizes]:
    """The first form of the call that runs, with its outputs chosen, and the sizes it runs at."""
    errors = []
    for form in _forms(call):
        try:
            at, result = next(form.example_results(module, constraints))
            break
        except UsageError as error:
            errors.append(error)
    else:
        raise errors[0]
    form = dataclasses.replace(form, outputs=outputs.choose(module, result, reading, form.shapes))
    for name in form.undecided:
        _check_python_value(module, form, at, name)
    return form, at


def check_keywords(module: nn.Module, call: Call, at: Sizes, tensors: Collection[str]) -> None:
    """Refuse a `--fix` that `**kwargs` ignores, if it may be meant for one of these tensors."""
    for name in call.undecided:
        is_extra = name not in call.signature.parameters and name in tensors
        if is_extra and not isinstance(call.settings[name], bool):
            rest = {key: value for key, value in call.settings.items() if key != name}
            without = dataclasses.replace(call, settings=rest)
            if _agree(_results(module, without, at), _results(module, call, at)):
                raise UsageError(
                    f"--fix {name}: this names an inner tensor, and forward takes it as a keyword "
                    "too, where it changes nothing.\nLeave it out. To fix the tensor, build an "
                    "ONNX file first and fix it there.",
                    option="fix",
                )


def _forms(call: Call) -> Iterator[Call]:
    """Python values come before tensors, and dicts and lists before other containers."""
    names = list(call.undecided)
    partial = (mix for n in range(len(names)) for mix in itertools.combinations(names, n))
    mixes = [*itertools.islice(partial, _MOST_MIXES), names]
    styles = [nesting.PLAIN, *nesting.OTHER_STYLES] if call.is_nested else [nesting.PLAIN]
    for style in styles:
        for mix in mixes:
            yield dataclasses.replace(call.with_tensors(mix), style=style)


def _check_python_value(module: nn.Module, call: Call, at: Sizes, name: str) -> None:
    """Refuse a value with which `forward` computes something else when it is a tensor."""
    as_tensor = call.with_tensors([name])
    with _Uses(as_tensor.fixed[name]) as uses:
        other = _results(module, as_tensor, at)
    # A tensor that is only tested, as in `flag is True`, is not what the parameter is for.
    if other is not None and uses.is_used and not _agree(other, _results(module, call, at)):
        raise UsageError(
            f"--fix {name}: forward takes this value both as a tensor and as a "
            f"{type(call.settings[name]).__name__}, with different results.\n"
            "Annotate the parameter with the type that you mean, such as torch.Tensor or float.",
            option="fix",
        )


class _Uses(TorchFunctionMode):
    """Notes whether a tensor enters a computation. `forward` gets a clone, which is followed."""

    def __init__(self, tensor: torch.Tensor) -> None:
        super().__init__()
        self._followed, self.is_used = [tensor], False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        given = pytree.tree_leaves((args, kwargs))
        if any(item is own for item in given for own in self._followed):
            if func is torch.Tensor.clone:
                self._followed.append(result)
            else:
                self.is_used |= torch.is_tensor(result)
        return result


def _results(module: nn.Module, call: Call, at: Sizes) -> list[np.ndarray] | None:
    with contextlib.suppress(Exception), eager.restoring_all_rngs():
        return eager.arrays(call.apply(module, call.examples(at)))
    return None


def _agree(first: list[np.ndarray] | None, second: list[np.ndarray] | None) -> bool:
    if first is None or second is None:
        return False
    return eager.same_results(first, second, _TOLERANCE)
