"""How `forward` is called: which parameters are inputs, of what shape, and which are fixed."""

from __future__ import annotations

import ast
import inspect
import traceback
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from inspect import Parameter
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils import _pytree as pytree

from irconv.core import work_limits
from irconv.core.constraints import Condition, Constraints
from irconv.core.errors import SourceError, UsageError
from irconv.core.interfaces.source import Reading
from irconv.core.specs import named_sizes, parse_input
from irconv.frontends.pytorch import eager
from irconv.frontends.pytorch.failures import PACKED_SEQUENCES, cause

Shape = list[int | str | None]
Sizes = Mapping[str, int]
Tensors = Mapping[str, torch.Tensor]

# Free sizes to try until the model runs. The exporter would hold 0 and 1 fixed.
_BATCH = 2
_SIZES = (32, 64, 224, 8, 28, 128, 256, 512, 3)
_PLAIN_TYPES = (bool, int, float, str)


@dataclass(frozen=True)
class Call:
    """The arguments that `forward` is called with, as `--input` and `--fix` describe them."""

    signature: inspect.Signature
    shapes: dict[str, Shape]  # of the tensor arguments, in order
    dtypes: dict[str, torch.dtype]
    fixed: dict[str, torch.Tensor]  # the tensors that --fix names
    settings: dict[str, Any]  # Python values that --fix names

    def arguments(self, tensors: Tensors) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Return `args` and `kwargs`. Few go by keyword, as TorchScript's exporter takes none."""
        rest, placed = {name: tensors[name] for name in self.shapes} | self.settings, []
        parameters = self.signature.parameters
        for name, parameter in parameters.items():
            if parameter.kind is Parameter.VAR_POSITIONAL:
                placed += [rest.pop(other) for other in list(rest) if other not in parameters]
            elif parameter.kind <= Parameter.POSITIONAL_OR_KEYWORD and rest:
                placed.append(rest.pop(name, parameter.default))
        return tuple(placed), rest

    def apply(self, module: nn.Module, tensors: Tensors) -> Any:
        """Run the module, and undo what `forward` stores in it."""
        snapshot = eager.Snapshot(module)
        try:
            # A result may be a tensor that the module holds, which is about to be put back.
            result = self.apply_and_keep(module, tensors)
            return pytree.tree_map_only(torch.Tensor, torch.Tensor.detach, result)
        finally:
            snapshot.restore()

    def apply_and_keep(self, module: nn.Module, tensors: Tensors) -> Any:
        """Run the module, and keep whatever `forward` stores in it."""
        placed, named = self.arguments({name: item.clone() for name, item in tensors.items()})
        with eager.without_fast_path():
            return module(*placed, **named)

    def examples(self, sizes: Sizes) -> dict[str, torch.Tensor]:
        """Make inputs of these sizes. Floats lie between 0 and 1, as zeros can be singular."""
        made = {
            name: torch.zeros(shape_at(shape, sizes), dtype=self.dtypes[name])
            for name, shape in self.shapes.items()
        }
        for tensor in filter(torch.is_floating_point, made.values()):
            tensor.uniform_(0.1, 0.9, generator=torch.Generator().manual_seed(0))
        return made | self.fixed

    def example_sizes(self, module: nn.Module, constraints: Constraints) -> Iterator[Sizes]:
        """Yield allowed sizes at which the module runs. Raise a `UsageError` if there are none."""
        candidates, errors = list(self._candidates(constraints)), []
        for sizes in candidates:
            try:
                self.apply(module, self.examples(sizes))
            except Exception as error:
                errors.append((sizes, error))
            else:
                yield sizes
        if len(errors) < len(candidates):
            return
        sizes, first = errors[0]
        if "_pack_padded_sequence(" in "".join(traceback.format_exception(first)):
            raise SourceError(PACKED_SEQUENCES) from first  # it rejects the examples' lengths of 0
        tried = ", ".join(f"{name} {shape_at(shape, sizes)}" for name, shape in self.shapes.items())
        raise UsageError(
            f"The model does not run on {tried}: {cause(first)}\n"
            "Check the shapes in --input. Give a number where the model needs one size, and a "
            "dtype, as in tokens:NxL:int64, where it takes no floats."
        ) from first

    def _candidates(self, constraints: Constraints) -> Iterator[Sizes]:
        leading = {shape[0] for shape in self.shapes.values() if shape}
        names = free_names(self.shapes)
        above_one = [Condition.parse(f"{name} > 1") for name in names]
        seen = []
        for batch, size in (*((_BATCH, size) for size in _SIZES), (32, 32)):
            wanted = {name: batch if name in leading else size for name in names}
            sizes = constraints.nearest(wanted, above_one) or constraints.nearest(wanted) or wanted
            if sizes not in seen:
                seen.append(sizes)
                yield sizes


def free_names(shapes: Mapping[str, Shape]) -> list[str]:
    """The names of the free sizes in these shapes, without repeats."""
    words = (size for shape in shapes.values() for size in shape if isinstance(size, str))
    return list(dict.fromkeys(words))


def shape_at(shape: Shape, sizes: Sizes) -> tuple[int, ...]:
    """The shape with each free size replaced by its value."""
    return tuple(size if isinstance(size, int) else sizes[str(size)] for size in shape)


def plan(module: nn.Module, reading: Reading) -> Call:
    """Match `--input` and `--fix` to the parameters of `forward`."""
    signature = signature_of(module)
    parameters = {
        name: item
        for name, item in signature.parameters.items()
        if item.kind not in (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
    }
    is_open = len(parameters) < len(signature.parameters)
    usual = next((p.dtype for p in module.parameters() if p.is_floating_point()), torch.float32)
    shapes: dict[str, Shape] = {}
    dtypes, fixed, settings, unknown = {}, {}, {}, []
    for text in reading.inputs:
        spec = parse_input(text, [text.partition(":")[0]])
        if spec.name not in parameters and not is_open:
            unknown.append(spec.name)  # it may name an inner tensor
        elif spec.shape is not None:
            shapes[spec.name] = spec.shape
            dtypes[spec.name] = _dtype(spec.dtype.numpy().name, text) if spec.dtype else usual
    shapes = dict(zip(shapes, map(list, named_sizes(list(shapes.values()))), strict=True))
    for name, given in reading.fix.items():
        if name in parameters and _is_plain(parameters[name]):
            settings[name] = _literal(name, given)
        elif name in parameters:
            fixed[name] = tensor = _tensor(name, given, usual)
            shapes[name], dtypes[name] = list(tensor.shape), tensor.dtype

    named = {text.partition(":")[0] for text in reading.inputs}
    needed = [n for n, item in parameters.items() if item.default is Parameter.empty or n in named]
    missing = [name for name in needed if name not in shapes and name not in settings]
    if missing or not shapes:
        raise _ask_for_shapes(module, signature, missing or list(parameters)[:1], unknown)
    ordered = {name: shapes[name] for name in (*parameters, *shapes) if name in shapes}
    work_limits.check_examples(ordered)
    return Call(signature, ordered, dtypes, fixed, settings)


def signature_of(module: nn.Module) -> inspect.Signature:
    """The signature of `forward`. For TorchScript it is rebuilt from the schema."""
    if not isinstance(module, torch.jit.ScriptModule):
        return inspect.signature(module.forward)
    types = {kind.__name__: kind for kind in _PLAIN_TYPES}
    return inspect.Signature(
        [
            Parameter(
                item.name.removesuffix(".1").replace(".", "_"),
                Parameter.POSITIONAL_OR_KEYWORD,
                default=item.default_value if item.has_default_value() else Parameter.empty,
                annotation=types.get(str(item.type), Parameter.empty),
            )
            for item in module.forward.schema.arguments[1:]  # type: ignore[attr-defined]
        ]
    )


def class_name(module: nn.Module) -> str:
    """The name of the module's class. For TorchScript, the class that it was made from."""
    return getattr(module, "original_name", type(module).__name__)


def _is_plain(parameter: Parameter) -> bool:
    """Whether the parameter takes a Python value, on which `forward` may branch."""
    names = [kind.__name__ for kind in _PLAIN_TYPES]
    is_annotated = parameter.annotation in (*_PLAIN_TYPES, *names)
    return is_annotated or isinstance(parameter.default, _PLAIN_TYPES)


def _literal(name: str, given: Any) -> Any:
    if not isinstance(given, str):
        return given
    try:
        return ast.literal_eval(given.replace("true", "True").replace("false", "False"))
    except (ValueError, SyntaxError, TypeError) as error:
        raise UsageError(f"--fix {name}: {given!r} is not a number, a flag or a list.") from error


def _tensor(name: str, given: Any, usual: torch.dtype) -> torch.Tensor:
    try:
        tensor = torch.from_numpy(np.array(_literal(name, given)))
    except (TypeError, ValueError) as error:
        raise UsageError(f"--fix {name}: {given!r} is not a number or a list of them.") from error
    return tensor.to(usual) if tensor.is_floating_point() else tensor


def _dtype(name: str, text: str) -> torch.dtype:
    if not isinstance(found := getattr(torch, name, None), torch.dtype):
        raise UsageError(f"--input {text}: PyTorch has no dtype {name}.")
    return found


def _ask_for_shapes(
    module: nn.Module, signature: inspect.Signature, missing: list[str], unknown: list[str]
) -> UsageError:
    takes = ", ".join(signature.parameters)
    lines = [f"--input: forward({takes}) has no parameter {name!r}." for name in unknown]
    flags = [
        ("--fix", f"{name}=VALUE")
        if name in signature.parameters and _is_plain(signature.parameters[name])
        else ("--input", f"{name}:{_likely_shape(module)}")
        for name in missing or ["x"]
    ]
    lines.append("A PyTorch model does not tell the shapes of its inputs. Give them in this form:")
    lines += ["  " + " ".join(map(" ".join, flags)), "A word in a shape stays free."]
    return UsageError("\n".join(lines), option="inputs", suggestions=flags)


def _likely_shape(module: nn.Module) -> str:
    """Guess an input shape from the first layer that has a weight matrix or a kernel."""
    for part in module.modules():
        kind = class_name(part)
        weights = [p for p in part.parameters(recurse=False) if not nn.parameter.is_lazy(p)]
        if not weights or (weight := weights[0]).dim() < 2:
            continue
        if kind == "Embedding":
            return "NxL:int64"
        if kind in ("Conv1d", "Conv2d", "Conv3d"):
            sizes = {"Conv1d": "L", "Conv2d": "224x224", "Conv3d": "32x32x32"}[kind]
            return f"Nx{weight.shape[1] * getattr(part, 'groups', 1)}x{sizes}"
        if kind in ("Linear", "LSTM", "GRU", "RNN"):
            return f"Nx{weight.shape[1]}" if kind == "Linear" else f"NxLx{weight.shape[1]}"
    return "Nx3x224x224"
