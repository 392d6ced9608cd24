"""Pairs the ports of a second model with the source's: by name, else by position and shape."""

from __future__ import annotations

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass, replace

import onnx_ir as ir

from irconv.core import axes, dtypes
from irconv.core.axes import Perm
from irconv.core.errors import UsageError
from irconv.core.ports import Labels, Port, ports
from irconv.passes.enter.declared import DeclaredOutputs
from irconv.passes.enter.lift import lift
from irconv.passes.layout import move_ports

_ADVICE = {
    "input": "Choose them with --input, --fix, --other-input and --other-fix.",
    "output": "Choose them with --output-tensor and --other-output-tensor.",
}


@dataclass(frozen=True)
class _End:
    port: Port
    is_last: bool | None  # its channels; None unless it is a feature map


def paired(source: ir.Model, other: ir.Model) -> tuple[list[Port], list[Port]]:
    """The other's inputs and outputs, in the source's order and with its names and axes."""
    (own_inputs, own_outputs), (inputs, outputs) = _ends(source), _ends(other)
    return _paired("input", own_inputs, inputs), _paired("output", own_outputs, outputs)


def pin_sizes(source: ir.Model, inputs: Sequence[Port]) -> dict[str, int]:
    """Fix those of the source's free sizes that the other model fixes."""
    pinned: dict[str, int] = {}
    for value, port in zip(source.graph.inputs, inputs, strict=True):
        sizes = axes.permute(port.shape or (), axes.inverse(port.perm)) if port.perm else port.shape
        for dim, size in zip(value.shape or (), sizes or (), strict=False):
            if not isinstance(dim, int) and isinstance(size, int):
                pinned[str(dim)] = size
    for value in source.graph.inputs:
        if value.shape is not None:
            value.shape = ir.Shape([pinned.get(str(dim), dim) for dim in value.shape])
    return pinned


def _ends(model: ir.Model) -> tuple[list[_End], list[_End]]:
    """The ports with their layouts, found by moving them to each layout in a copy."""
    copy, labels = model.clone(), deepcopy(Labels.of(model))
    copy.meta.update(labels=labels, declared=DeclaredOutputs.of(model))
    inputs, outputs = ports(lift(copy, strict=False))
    moved = []
    for channels_last in (False, True):
        move_ports.move(copy, channels_last)
        moved.append([label.perm is not None for label in (*labels.inputs, *labels.outputs)])
    ends = [
        _End(port, was_last if is_map else None)
        for port, was_last, is_map in zip([*inputs, *outputs], *moved, strict=True)
    ]
    return ends[: len(inputs)], ends[len(inputs) :]


def _paired(side: str, own: list[_End], others: list[_End]) -> list[Port]:
    left, found = list(others), {}
    names = {end.port.name.removesuffix(":0"): end for end in others}
    for index, end in enumerate(own):
        if (namesake := names.get(end.port.name.removesuffix(":0"))) in left:
            found[index] = left.pop(left.index(namesake))
    for index, end in enumerate(own):
        fitting = [other for other in left if _perms(end, other)]
        is_one_to_one = len(left) == len(own) - len(found)
        if index not in found and left and (is_one_to_one or len(fitting) == 1):
            found[index] = left.pop(left.index((fitting or left)[0]))
    misfits = side == "input" and (left or not all(_perms(own[i], x) for i, x in found.items()))
    if len(found) < len(own) or misfits:
        raise UsageError(
            f"The {side}s of the two models cannot be paired.\n"
            f"The source has {_listed(own)}.\nThe other has {_listed(others)}.\n{_ADVICE[side]}"
        )
    return [
        replace(
            found[index].port,
            source_name=end.port.source_name,
            perm=next(iter(_perms(end, found[index])), None),
        )
        for index, end in enumerate(own)
    ]


def _perms(own: _End, other: _End) -> list[Perm | None]:
    """The layouts that the shapes allow, the likeliest first. Values never decide."""
    kinds = {_kind(end.port.dtype) for end in (own, other)} - {None}
    if len(kinds) > 1:
        return []
    if own.port.shape is None or other.port.shape is None:
        return [None]
    shape, other_shape, rank = own.port.shape, other.port.shape, len(own.port.shape)
    if rank != len(other_shape):
        return []
    moves = {(False, True): axes.to_last(rank), (True, False): axes.to_first(rank)}
    candidates = [None, *moves.values()] if rank >= 3 else [None]
    if own.is_last is not None and other.is_last is not None:
        candidates = [moves.get((own.is_last, other.is_last))]

    def fixed(perm: Perm | None) -> list[bool]:
        pairs = zip(axes.permute(shape, perm) if perm else shape, other_shape, strict=True)
        return [a == b for a, b in pairs if isinstance(a, int) and isinstance(b, int)]

    return sorted((p for p in candidates if all(fixed(p))), key=lambda p: -len(fixed(p)))


def _kind(dtype: str) -> str | None:
    """The family of a dtype, since two models may differ in its width."""
    if dtype == "unknown":
        return None
    return "float" if dtypes.is_float(dtype) else "text" if dtypes.is_text(dtype) else "whole"


def _listed(ends: Sequence[_End]) -> str:
    ports = (end.port for end in ends)
    return ", ".join(f"{port.name!r} {port.dtype} {port.shape}" for port in ports) or "none"
