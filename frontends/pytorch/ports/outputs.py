"""Chooses tensors from what `forward` returns, by dotted paths such as `0.scores`."""

from __future__ import annotations

import dataclasses
import re
import sys
import types
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument, OutputKind
from torch.utils import _pytree as pytree

from irconv.core.errors import UsageError
from irconv.core.interfaces.source import Reading
from irconv.core.wording import listed

_NUMBERS = int | float | torch.SymInt | torch.SymFloat | torch.SymBool
_DEFAULT_NAME = re.compile(r"output(_\d+)?")
_DEEPEST = 16  # an object can hold itself
_MISSING: Any = object()


@dataclasses.dataclass(frozen=True)
class Outputs:
    """Which results of `forward` are the graph's outputs."""

    paths: Sequence[str] = ()  # each is also its output's name
    keeps_all: bool = True  # whether all results come before those, under their default names
    available: Sequence[str] = ()  # the paths of all tensors, for messages

    def select(self, result: Any) -> tuple[Any, ...]:
        """The outputs, flat and in order. Numbers are among them, as a size can be an output."""
        found = leaves(result) if self.keeps_all else ()
        kept = [item for _, item in found if isinstance(item, torch.Tensor | _NUMBERS)]
        chosen = [find(result, path) for path in self.paths]
        for path, item in zip(self.paths, chosen, strict=True):
            if not torch.is_tensor(item):
                raise LookupError(f"forward returns no tensor at {path!r}")
        return (*kept, *chosen)


def choose(model: object, result: Any, reading: Reading, inputs: Collection[str]) -> Outputs:
    """Match `--output-tensor` to a result of the model. Any other name may be an inner tensor."""
    wanted = list(dict.fromkeys(reading.output_tensors))
    tensors = {path: item for path, item in leaves(result) if torch.is_tensor(item)}
    hidden = {path: _tensors_in(item, path) for path, item in leaves(result) if _is_object(item)}
    available = [*filter(None, tensors), *(path for paths in hidden.values() for path in paths)]
    if wanted:
        paths = [path for path in wanted if find(result, path) is not _MISSING]
        for path in paths:
            _check_path(result, path, tensors, inputs)
        return Outputs(paths, len(paths) < len(wanted), available)

    if _is_from_transformers(model, "modeling_utils", "PreTrainedModel"):
        has_names = isinstance(result, Mapping) and tensors.keys().isdisjoint(inputs)
        if has_names and not any(map(_DEFAULT_NAME.fullmatch, reading.rename)):
            return Outputs(list(tensors), False, available)
        return Outputs(available=available)
    for path, item in leaves(result):
        if hidden.get(path) and not _is_from_transformers(item, "cache_utils", "Cache"):
            where = f" at {path!r}" if path else ""
            raise UsageError(
                f"forward returns a {type(item).__name__}{where}, and a converted model returns "
                f"only tensors.\nChoose them with --output-tensor, from {listed(available, 20)}.",
                option="output_tensors",
            )
    return Outputs(available=available)


def choose_in_program(
    program: ExportedProgram, reading: Reading, inputs: Collection[str]
) -> tuple[Outputs, list[int]]:
    """Like `choose`, with the place of each output among those that the exporter keeps."""
    specs = (
        x.arg for x in program.graph_signature.output_specs if x.kind is OutputKind.USER_OUTPUT
    )
    stand_ins = [None if isinstance(x, ConstantArgument) else torch.empty(0) for x in specs]
    places = {id(x): place for place, x in enumerate(x for x in stand_ins if x is not None)}
    if not reading.output_tensors:
        return Outputs(), list(places.values())
    result = pytree.tree_unflatten(stand_ins, program.call_spec.out_spec)
    chosen = choose(program, result, reading, inputs)
    return chosen, [places[id(item)] for item in chosen.select(result)]


def default_names(count: int) -> list[str]:
    """The names of outputs that were not chosen by a path."""
    return ["output"] if count == 1 else [f"output_{index}" for index in range(count)]


def leaves(item: Any, path: str = "", depth: int = 0) -> Iterator[tuple[str, Any]]:
    """Everything in the containers, in order and with its path."""
    if depth > _DEEPEST or (children := _children(item)) is None:
        yield path, item
        return
    for key, child in children:
        yield from leaves(child, _joined(path, key), depth + 1)


def find(item: Any, path: str) -> Any:
    """Follow a path of keys, positions and attributes. A key may itself hold dots."""
    children = _children(item) or []
    head = path.partition(".")[0]
    if not any(key.isdigit() for key, _ in children):
        children += [(str(index), child) for index, (_, child) in enumerate(children)]
    has_attributes = _is_object(item) or dataclasses.is_dataclass(item)
    if has_attributes and not head.startswith("_") and head not in dict(children):
        children.append((head, getattr(item, head, _MISSING)))
    for key, child in children:
        if child is not _MISSING and f"{path}.".startswith(f"{key}."):
            found = child if path == key else find(child, path[len(key) + 1 :])
            if found is not _MISSING:
                return found
    return _MISSING


def _children(item: Any) -> list[tuple[str, Any]] | None:
    """The named parts of a container. Anything else gives None."""
    if isinstance(item, Mapping):
        return [(str(key), child) for key, child in item.items()]
    if isinstance(item, list | tuple):
        fields = getattr(item, "__match_args__", ())  # of a named tuple
        names = fields if len(fields) == len(item) else map(str, range(len(item)))
        return list(zip(names, item, strict=True))
    if dataclasses.is_dataclass(item) and not isinstance(item, type):
        return [(x.name, getattr(item, x.name, None)) for x in dataclasses.fields(item)]
    if isinstance(item, types.SimpleNamespace):
        return list(vars(item).items())
    if not pytree.tree_is_leaf(item):  # a class that was registered with PyTorch
        return [(str(index), child) for index, child in enumerate(pytree.tree_leaves(item))]
    return None


def _is_object(item: Any) -> bool:
    """Whether it is no tensor and no container, but may have tensors as attributes."""
    is_other = not isinstance(item, torch.Tensor | nn.Module | type | _NUMBERS)
    return is_other and hasattr(item, "__dict__") and _children(item) is None


def _tensors_in(item: Any, path: str, depth: int = 0) -> list[str]:
    """The paths of the tensors that an object holds in its attributes."""
    found = []
    public = {key: child for key, child in vars(item).items() if not key.startswith("_")}
    for inner, leaf in leaves(public, path):
        if torch.is_tensor(leaf):
            found.append(inner)
        elif _is_object(leaf) and depth < 2:
            found += _tensors_in(leaf, inner, depth + 1)
    return found


def _check_path(
    result: Any, path: str, tensors: Mapping[str, torch.Tensor], inputs: Collection[str]
) -> None:
    if not torch.is_tensor(item := find(result, path)):
        inside = [inner for inner, leaf in leaves(item, path) if torch.is_tensor(leaf)]
        inside += _tensors_in(item, path) if _is_object(item) else []
        what = "None" if item is None else f"a {type(item).__name__}"
        advice = f"\nChoose from {listed(inside or tensors, 20)}." if inside or tensors else ""
        raise UsageError(
            f"--output-tensor {path}: forward returns {what} there, not a tensor.{advice}",
            option="output_tensors",
        )
    by_default = dict(zip(default_names(len(tensors)), tensors.values(), strict=False))
    if path in inputs or by_default.get(path, item) is not item:
        other = "an input" if path in inputs else "another output"
        raise UsageError(
            f"--output-tensor {path}: {other} has that name too.\n"
            "Choose the output by its position, as in --output-tensor 0, and use --rename.",
            option="output_tensors",
        )


def _is_from_transformers(item: object, module: str, name: str) -> bool:
    kind = getattr(sys.modules.get(f"transformers.{module}"), name, None)
    return kind is not None and isinstance(item, kind)


def _joined(path: str, key: str) -> str:
    return f"{path}.{key}" if path else key
