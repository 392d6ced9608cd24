"""Marks which constants are the source's weights, and finds their hooks and overlaps."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor, nn

from irconv.core import provenance, training
from irconv.core.training import Behaviour, Kind
from irconv.frontends.pytorch.loading.modules import Runnable
from irconv.frontends.pytorch.training.markers import Findings


def declare(model: ir.Model, runnable: Runnable, frozen: set[str], findings: Findings) -> None:
    """Mark the parameters and buffers. `frozen` names the parameters that get no gradient."""
    parameters, buffers = _named(runnable, "parameters"), _named(runnable, "buffers")
    for name, value in model.graph.initializers.items():
        if name in parameters or name in buffers:
            provenance.mark_weight(value, is_buffer=name not in parameters)
        if name in frozen:
            training.mark(value, Behaviour(Kind.FROZEN, findings.owner(name.rpartition(".")[0])))
    training.Training.of(model).is_declared = True


def frozen(runnable: Runnable) -> set[str]:
    """The names of the parameters that do not require a gradient."""
    return {name for name, x in _named(runnable, "parameters").items() if not x.requires_grad}


def _named(runnable: Runnable, kind: str) -> dict[str, Tensor]:
    """A tied weight is listed under each of its names."""
    options = {"remove_duplicate": False} if isinstance(runnable, nn.Module) else {}
    return dict(getattr(runnable, f"named_{kind}")(**options))


def remove_hooks(root: nn.Module, findings: Findings) -> None:
    """Record and remove backward hooks. A build must drop them, so the reference lacks them too."""
    for path, part in root.named_modules():
        tables: list[Any] = [part._backward_hooks, part._backward_pre_hooks]
        for weight in part.parameters(recurse=False):
            tables += [weight._backward_hooks, weight._post_accumulate_grad_hooks]
        for table in filter(None, tables):
            findings.unsupported(path, "a backward hook")
            table.clear()


def separate_overlaps(root: nn.Module, findings: Findings) -> None:
    """Merge parameters that view the same elements. Record other overlaps, and copy them apart."""
    memories: dict[int, list[tuple[str, dict[str, Any], str]]] = {}
    for path, table, name in _tensors(root):
        address = table[name].untyped_storage().data_ptr()
        memories.setdefault(address, []).append((path, table, name))
    for holders in memories.values():
        pairs = itertools.combinations(holders, 2)
        for (first_path, first, first_name), (path, table, name) in pairs:
            a, b = first[first_name], table[name]
            if a is b or not (a.requires_grad or b.requires_grad) or not _overlap(a, b):
                continue
            are_parameters = isinstance(a, nn.Parameter) and isinstance(b, nn.Parameter)
            if are_parameters and a.requires_grad == b.requires_grad and a.is_set_to(b):
                table[name] = a
                continue
            owner, view = (path, b) if isinstance(a, nn.Parameter) else (first_path, a)
            findings.unsupported(owner, "a tensor that is a view of another weight")
            view.data = view.data.clone()


def _tensors(root: nn.Module) -> Iterator[tuple[str, dict[str, Any], str]]:
    for path, part in root.named_modules():
        tables: Any = part._parameters, part._buffers, vars(part)
        for table in () if isinstance(part, torch.jit.ScriptModule) else tables:
            for name, x in table.items():
                if type(x) in (Tensor, nn.Parameter) and x.layout == torch.strided and x.numel():
                    yield path, table, name


def _overlap(a: Tensor, b: Tensor) -> bool:
    memory = a.untyped_storage()
    if memory.data_ptr() != b.untyped_storage().data_ptr():
        return False
    if a.element_size() != b.element_size():
        return True
    (a_start, a_end), (b_start, b_end) = _extent(a), _extent(b)
    if a_end < b_start or b_end < a_start or a.is_set_to(b):
        return a.is_set_to(b)
    taken = torch.zeros(memory.nbytes() // a.element_size(), dtype=torch.bool)
    taken.as_strided(a.shape, a.stride(), a_start).fill_(True)
    return bool(taken.as_strided(b.shape, b.stride(), b_start).any())


def _extent(x: Tensor) -> tuple[int, int]:
    """The first and the last element of its memory that the tensor reaches."""
    start = int(x.storage_offset())
    return start, start + sum((n - 1) * step for n, step in zip(x.shape, x.stride(), strict=True))
