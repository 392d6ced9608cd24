"""Runs the stages of PyTorch's ONNX exporter, with the registry's entries ahead of its own.

`torch.onnx.export` takes no decompositions, and rebuilds its tables at each call. So this module
calls the stages itself, and is the only one that uses the exporter's private names.
"""

from __future__ import annotations

import copy
import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any

import onnx_ir as ir
import torch
from onnxscript import version_converter
from torch.export import ExportedProgram
from torch.onnx._internal.exporter import _core, _decomp, _dispatching, _fx_passes, _registration
from torch.utils import _pytree as pytree

from irconv.core.errors import SourceError
from irconv.core.graph import OPSET, walk
from irconv.frontends.pytorch.aten import kinks
from irconv.frontends.pytorch.aten.registry import (
    DECOMPOSITIONS,
    EXPANSIONS,
    TRANSLATIONS,
    Entry,
    Refusal,
)

_ADVICE = "Compute that step outside the model, or write it with other operators."
_OWN_NAMESPACES = "aten", "prims", "higher_order", "irconv"


class Expanding(torch.overrides.TorchFunctionMode):
    """Inside, calls of the functions that have an expansion go to that."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        entry = (
            _chained(func, _for_real_tensors(EXPANSIONS[func]), func)
            if func in EXPANSIONS
            else func
        )
        return entry(*args, **(kwargs or {}))


def decompose(program: ExportedProgram) -> ExportedProgram:
    """A functional copy of the program, in operators that have translations."""
    registry, table = _tables(_foreign_operators(program))
    prepared = copy.copy(program)
    prepared._graph_module = _with_early_entries(program.graph_module)
    kinks.note(prepared)
    try:
        with torch.fx.experimental._config.patch(backed_size_oblivious=True):  # type: ignore[attr-defined]
            decomposed = prepared.run_decompositions(table)
            _fx_passes.insert_type_promotion_nodes(decomposed.graph_module)
    except Exception as error:
        _raise_refusal(error)
        raise
    _fx_passes.remove_assertion_nodes(decomposed.graph_module)
    if missing := sorted(set(_untranslated(decomposed.graph_module, registry))):
        raise SourceError(f"There is no ONNX translation of {', '.join(missing)}.\n{_ADVICE}")
    return decomposed


def translate(decomposed: ExportedProgram) -> ir.Model:
    """The ONNX model of a program that `decompose` gave."""
    registry, _ = _tables(_foreign_operators(decomposed))
    try:
        model = _core._exported_program_to_onnx_program(decomposed, registry=registry).model
    except Exception as error:
        _raise_refusal(error)
        raise
    kinks.carry_over(model)  # before functions are inlined, which loses their FX nodes
    version_converter.convert_version(model, OPSET, fallback=True)
    resolve_cast_likes(model)
    return model


def resolve_cast_likes(model: ir.Model) -> None:
    """A weight that is read only for its dtype would keep the result from being folded."""
    for node in walk(model.graph):
        if node.op_type == "CastLike" and (like := node.inputs[1]) and like.dtype is not None:
            node.op_type = "Cast"
            node.attributes["to"] = ir.AttrInt64("to", int(like.dtype))
            node.resize_inputs(1)


def stock_translation(target: Any) -> Entry:
    """onnxscript's own translation, for an entry that only prepares its arguments."""
    found = _tables(frozenset())[0].get_decomps(target)
    return next(item.onnx_function for item in found if not (item.is_custom or item.is_complex))


def _foreign_operators(program: ExportedProgram) -> frozenset[Any]:
    """Those of a library such as torchvision, which may have been imported since the last build."""
    return frozenset(
        node.target
        for node in _calls(program.graph_module)
        if getattr(node.target, "namespace", "aten") not in _OWN_NAMESPACES
    )


def _calls(root: torch.fx.GraphModule) -> Iterator[torch.fx.Node]:
    for module in root.modules():
        if isinstance(module, torch.fx.GraphModule):
            yield from (node for node in module.graph.nodes if node.op == "call_function")


@functools.lru_cache(maxsize=4)
def _tables(foreign: frozenset[Any]) -> tuple[_registration.ONNXRegistry, dict[Any, Entry]]:
    """The translations and the decompositions. The argument only tells when to make them anew."""
    registry = _registration.ONNXRegistry.from_torchlib(OPSET)
    for target, entry in TRANSLATIONS.items():
        stock = [item.onnx_function for item in registry.get_decomps(target) if not item.is_complex]
        function = _chained(target, entry, stock[0] if stock else None)
        registry._register(
            target,
            _registration.OnnxDecompMeta(
                function, target, None, is_custom=True, skip_signature_inference=True
            ),
        )
    translated = set(_decomp.get_onnx_implemented_overloads(registry))
    table = _decomp.create_onnx_friendly_decomposition_table(translated)
    for target, entry in DECOMPOSITIONS.items():
        table[target] = _chained(target, _for_real_tensors(entry), table.get(target))
    return registry, table


def _chained(target: Any, entry: Entry, fallback: Entry | None) -> Entry:
    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            result = entry(*args, **kwargs)
        except Refusal as refusal:
            message = f"{target} cannot be converted exactly: it has {refusal}.\n{_ADVICE}"
            raise _NamedRefusal(SourceError(message)) from None
        return fallback(*args, **kwargs) if result is NotImplemented and fallback else result

    return call


def _for_real_tensors(entry: Entry) -> Entry:
    def call(*args: Any, **kwargs: Any) -> Any:
        tensors = filter(torch.is_tensor, pytree.tree_leaves((args, kwargs)))
        if any(x.is_complex() for x in tensors):
            return NotImplemented
        return entry(*args, **kwargs)

    return call


class _NamedRefusal(Exception):
    """Carries a refusal through PyTorch, which wraps errors and adds source lines to them."""

    def __init__(self, error: SourceError) -> None:
        super().__init__(str(error))
        self.error = error


def _raise_refusal(error: BaseException | None) -> None:
    while error is not None:
        if isinstance(error, _NamedRefusal):
            raise error.error from None
        error = error.__cause__


def _with_early_entries(module: torch.fx.GraphModule) -> torch.fx.GraphModule:
    """A copy that calls the entries of operators such as dropout directly.

    PyTorch reads no table for an operator that may return or change its input, or for one whose
    autograd kernel is written in Python, as those of resizing are.
    """
    copied = torch.fx.GraphModule(module, copy.deepcopy(module.graph))
    copied.meta.update(module.meta)
    for name, part in list(copied.named_children()):
        if isinstance(part, torch.fx.GraphModule):
            setattr(copied, name, _with_early_entries(part))
    for node in copied.graph.nodes:
        if node.target in DECOMPOSITIONS and _skips_tables(node.target):
            node.target = _early_entry(node.target)
    copied.recompile()
    return copied


def _skips_tables(target: Any) -> bool:
    may_alias = torch.Tag.maybe_aliasing_or_mutating in target.tags or target._schema.is_mutable
    return may_alias or torch._C.DispatchKey.Autograd in target.py_kernels


@functools.cache
def _early_entry(target: Any) -> Callable[..., Any]:
    return _chained(target, _for_real_tensors(DECOMPOSITIONS[target]), target)


def _untranslated(
    root: torch.fx.GraphModule, registry: _registration.ONNXRegistry
) -> Iterator[str]:
    for node in _calls(root):
        target: Any = node.target
        if target is operator.getitem or _core._is_onnx_op(target):
            continue
        if not _dispatching.dispatch(node, registry)[0]:
            name = str(node.meta.get("original_aten") or target)
            yield f"{name} on these dtypes" if registry.is_registered(target) else name
