"""Runs the stages of PyTorch's ONNX exporter, with the registry's entries ahead of its own.

`torch.onnx.export` takes no decompositions, and rebuilds its tables at each call. So this module
calls the stages itself, and is the only one that uses the exporter's private names.
"""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import onnx_ir as ir
import torch
from onnxscript import version_converter
from torch.export import ExportedProgram
from torch.onnx._internal.exporter import _core, _decomp, _dispatching, _fx_passes, _registration
from torch.onnx._internal.exporter._torchlib.ops import hop
from torch.utils import _pytree as pytree

from irconv.core.errors import SourceError
from irconv.core.graph import OPSET, subgraphs, walk
from irconv.frontends.pytorch import graphs
from irconv.frontends.pytorch.aten import complex_numbers, kinks
from irconv.frontends.pytorch.aten.registry import (
    DECOMPOSITIONS,
    EXPANSIONS,
    TAKE_COMPLEX,
    TRANSLATIONS,
    Entry,
    Refusal,
)
from irconv.frontends.pytorch.failures import root_cause

_ADVICE = "Compute that step outside the model, or write it with other operators."
SCOPE_KEYS = "pkg.torch.onnx.name_scopes", "pkg.torch.onnx.class_hierarchy"
_FX_INDEX = "irconv.fx_index"
_OWN_NAMESPACES = "aten", "prims", "higher_order", "irconv"


class ExpansionMode(torch.overrides.TorchFunctionMode):
    """Inside, a function that has an `@expansion` is replaced by it."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if entry := EXPANSIONS.get(func) or EXPANSIONS.get(getattr(func, "_qualified_op_name", "")):
            func = _chained(func, _for_real_tensors(entry), func)
        return func(*args, **(kwargs or {}))


def decompose(program: ExportedProgram) -> ExportedProgram:
    """Rewrite a program from `graphs.editable` into functional operators on real tensors."""
    _, table = _tables(_foreign_operators(program))
    _call_early_entries(program.graph_module)
    kinks.annotate(program)
    with _unwrapping_refusals(), torch.fx.experimental._config.patch(backed_size_oblivious=True):  # type: ignore[attr-defined]
        decomposed = program.run_decompositions(table)
        if any(map(complex_numbers.has_complex, decomposed.graph.nodes)):
            _fx_passes.remove_assertion_nodes(decomposed.graph_module)
            complex_numbers.split(decomposed)
            decomposed = decomposed.run_decompositions(table)
        _fx_passes.insert_type_promotion_nodes(decomposed.graph_module)
    _fx_passes.remove_assertion_nodes(decomposed.graph_module)
    return decomposed


def check_translatable(decomposed: ExportedProgram) -> None:
    """Raise a `SourceError` that names every operator without a translation."""
    registry, _ = _tables(_foreign_operators(decomposed))
    if missing := dict(sorted(_untranslated(decomposed.graph_module, registry), reverse=True)):
        names = sorted(f"{name} (in {path})" if path else name for name, path in missing.items())
        raise SourceError(f"There is no ONNX translation of {', '.join(names)}.\n{_ADVICE}")


def translate(decomposed: ExportedProgram) -> ir.Model:
    """The ONNX model of a program that `decompose` gave."""
    registry, _ = _tables(_foreign_operators(decomposed))
    with _unwrapping_refusals():
        model = _core._exported_program_to_onnx_program(decomposed, registry=registry).model
    kinks.mark_onnx(model)  # it needs the names of onnxscript's functions, which are inlined next
    with _keeping_fx_nodes(model):
        version_converter.convert_version(model, OPSET, fallback=True)
    _inherit_scopes(model)
    resolve_cast_likes(model)
    return model


@contextlib.contextmanager
def _keeping_fx_nodes(model: ir.Model) -> Iterator[None]:
    """Inlined and converted nodes inherit only `metadata_props`, so an index travels there."""
    fx_nodes = []
    for index, node in enumerate(graphs.translated_nodes(model)):
        node.metadata_props[_FX_INDEX] = str(index)
        fx_nodes.append(node.meta["node"])
    yield
    for node in walk(model.graph):
        if stored := node.metadata_props.pop(_FX_INDEX, None):
            node.meta["node"] = fx_nodes[int(stored)]


def _inherit_scopes(model: ir.Model) -> None:
    """The exporter gives no module to the nodes in a branch or a loop. They get their owner's."""
    for owner in walk(model.graph):
        scopes = {key: owner.metadata_props.get(key, "") for key in SCOPE_KEYS}
        for node in (node for body in subgraphs(owner) for node in body):
            if "node" not in node.meta or not graphs.module_path(node.meta["node"]):
                node.metadata_props.update(scopes)


def resolve_cast_likes(model: ir.Model) -> None:
    """Turn CastLike into Cast. A weight that is read only for its dtype would prevent folding."""
    for node in walk(model.graph):
        if node.op_type == "CastLike" and (like := node.inputs[1]) and like.dtype is not None:
            node.op_type = "Cast"
            node.attributes["to"] = ir.AttrInt64("to", int(like.dtype))
            node.resize_inputs(1)


def stock_translation(target: Any) -> Entry:
    """onnxscript's own translation, for an entry that only prepares its arguments."""
    found = _tables(frozenset())[0].get_decomps(target)
    return next(item.onnx_function for item in found if not (item.is_custom or item.is_complex))


def emit(op_type: str, count: int, *inputs: Any, **attributes: Any) -> Sequence[ir.Value]:
    """In a translation, add a node with `count` outputs, which `op` has no way to ask for."""
    return hop.call_op(op_type, *inputs, _num_outputs=count, **attributes)


def _foreign_operators(program: ExportedProgram) -> frozenset[Any]:
    """The operators of libraries such as torchvision, which may have been imported just now."""
    return frozenset(
        node.target
        for node in graphs.calls(program.graph_module)
        if getattr(node.target, "namespace", "aten") not in _OWN_NAMESPACES
    )


@functools.lru_cache(maxsize=4)
def _tables(foreign: frozenset[Any]) -> tuple[_registration.ONNXRegistry, dict[Any, Entry]]:
    """The translations and the decompositions. The argument is only the key of the cache."""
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
            raise _WrappedRefusal(message) from None
        return fallback(*args, **kwargs) if result is NotImplemented and fallback else result

    return call


def _for_real_tensors(entry: Entry) -> Entry:
    def call(*args: Any, **kwargs: Any) -> Any:
        tensors = filter(torch.is_tensor, pytree.tree_leaves((args, kwargs)))
        if entry not in TAKE_COMPLEX and any(x.is_complex() for x in tensors):
            return NotImplemented
        return entry(*args, **kwargs)

    return call


class _WrappedRefusal(Exception):
    """Carries a refusal through PyTorch, which wraps errors and adds source lines to `args`."""

    def __init__(self, message: str) -> None:
        super().__init__(message)
        self.message = message


@contextlib.contextmanager
def _unwrapping_refusals() -> Iterator[None]:
    """If an entry refuses inside, raise that as a `SourceError` instead of PyTorch's error."""
    try:
        yield
    except Exception as error:
        if isinstance(first := root_cause(error), _WrappedRefusal):
            raise SourceError(first.message) from None
        raise


def _call_early_entries(module: torch.fx.GraphModule) -> None:
    """Make the graph call the entries of operators such as dropout directly.

    PyTorch reads no table for an operator that may return or change its input, or for one whose
    autograd kernel is written in Python, as those of resizing are.
    """
    for node in graphs.calls(module):
        if node.target in DECOMPOSITIONS and _skips_tables(node.target):
            node.target = _early_entry(node.target)
    graphs.recompile(module)


def _skips_tables(target: Any) -> bool:
    may_alias = torch.Tag.maybe_aliasing_or_mutating in target.tags or target._schema.is_mutable
    return may_alias or torch._C.DispatchKey.Autograd in target.py_kernels


@functools.cache
def _early_entry(target: Any) -> Callable[..., Any]:
    return _chained(target, _for_real_tensors(DECOMPOSITIONS[target]), target)


def _untranslated(
    root: torch.fx.GraphModule, registry: _registration.ONNXRegistry
) -> Iterator[tuple[str, str]]:
    for node in graphs.calls(root):
        target: Any = node.target
        if target is operator.getitem or _core._is_onnx_op(target):
            continue
        if not _dispatching.dispatch(node, registry)[0]:
            name = str(node.meta.get("original_aten") or target)
            if registry.is_registered(target):
                name += " on these dtypes"
            yield name, graphs.module_path(node)
