"""Settles what the signature of `forward` leaves open, by running the module."""

from __future__ import annotations

import contextlib
import dataclasses
import difflib
import itertools
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from irconv.core.constraints import Constraints
from irconv.core.errors import UsageError
from irconv.core.interfaces.source import Reading
from irconv.frontends.pytorch import calls, eager
from irconv.frontends.pytorch.calls import Call, Sizes, Tensors
from irconv.frontends.pytorch.ports import nesting, outputs, samples
from irconv.frontends.pytorch.sizes import input_sizes

_MOST_MIXES = 32  # of Python values and tensors
_MISTYPED = 0.85  # how alike two names are, from 0 to 1
_TOLERANCE = 1e-5


class Settled(NamedTuple):
    """A call that runs."""

    call: Call
    at: Sizes
    constraints: Constraints  # from --assume
    inputs: Sequence[str]  # the `--input`s, completed from `--data`


def settle(module: nn.Module, reading: Reading) -> Settled:
    """Find the first form of the call that runs, and choose its outputs."""
    arrays, errors = samples.read(reading), []
    for inputs in samples.input_flags(module, reading, arrays):
        completed = dataclasses.replace(reading, inputs=inputs)
        planned = calls.plan(module, completed)
        constraints = input_sizes.assumptions(completed, planned.shapes)
        if not reading.inputs:  # in the order of `forward`, not of the data
            order = list(planned.shapes)
            inputs = tuple(sorted(inputs, key=lambda text: order.index(text.partition(":")[0])))
        for call in _forms(planned, samples.tensors(planned, arrays)):
            try:
                at, result = next(call.example_results(module, constraints))
            except UsageError as error:
                errors.append((bool(call.samples), error))
                continue
            chosen = outputs.choose(module, result, reading, call.shapes)
            call = dataclasses.replace(call, outputs=chosen)
            for name in call.undecided:
                _check_python_value(module, call, at, name)
            return Settled(call, at, constraints, inputs)
    raise max(errors, key=lambda item: item[0])[1]  # the first on real values, if there are any


def check_keywords(module: nn.Module, call: Call, at: Sizes, tensors: Collection[str]) -> None:
    """Refuse a `--fix` that `**kwargs` ignores, if a parameter or one of `tensors` may be meant."""
    parameters = call.signature.parameters
    for name, value in call.settings.items():
        if name.partition(".")[0] in parameters:
            continue
        nearest = difflib.get_close_matches(name, parameters, n=1, cutoff=_MISTYPED)
        is_tensor = name in tensors and name in call.undecided and not isinstance(value, bool)
        if not (nearest or is_tensor):
            continue
        rest = {key: other for key, other in call.settings.items() if key != name}
        without = dataclasses.replace(call, settings=rest)
        if _agree(_results(module, without, at), _results(module, call, at)):
            advice = "It also names an inner tensor. To fix that, build an ONNX file first."
            raise UsageError(
                f"--fix {name}: forward takes this only through **kwargs, and it changes nothing."
                f"\n{f'Did you mean {nearest[0]!r}?' if nearest else advice}",
                option="fix",
            )


def _forms(call: Call, real: Tensors) -> Iterator[Call]:
    """Python values come before tensors, and dicts and lists before other containers.

    Made-up values come before real ones, as they need no `--data` to be made again.
    """
    names = list(call.undecided)
    partial = (mix for n in range(len(names)) for mix in itertools.combinations(names, n))
    mixes = [*itertools.islice(partial, _MOST_MIXES), names]
    styles = [nesting.PLAIN, *nesting.OTHER_STYLES] if call.is_nested else [nesting.PLAIN]
    for count, style, mix in itertools.product(_counts(call), styles, mixes):
        yield dataclasses.replace(call.with_tensors(mix), style=style, count=count)
    for style, mix in itertools.product(styles if real else (), mixes):
        yield dataclasses.replace(call.with_tensors(mix), style=style, samples=real)


def _counts(call: Call) -> list[int | str]:
    """0 is the safest index. But a length is at least 1, and may have to fill its axis."""
    axes = [size for shape in call.shapes.values() if len(shape) > 1 for size in shape[:2] if size]
    return list(dict.fromkeys([0, 1, *axes[:2]])) if call.vectors() else [0]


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
