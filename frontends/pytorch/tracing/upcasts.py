"""Finds what the source computes in float32 even after `half()`, such as after `x.float()`.

In a float32 model such a cast returns its input, so neither the trace nor the ONNX graph shows it.
"""

from __future__ import annotations

import contextlib
import inspect
import linecache
import re
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import onnx_ir as ir
import torch
from torch.export import ExportedProgram
from torch.fx import Node, traceback

from irconv.core.provenance import UPCAST_KEY, Upcast
from irconv.frontends.pytorch import graphs

_START = "irconv.upcast_start"
_CASTS = ("to", "_to_copy", "type", "type_as")
_ACCUMULATING = ("cumsum", "log_softmax", "mean", "softmax", "sum")  # they cast to `dtype` first
_LAYER = re.compile(r"attention|conv|einsum|gru|linear|lstm|matmul|mm$|_norm$|prelu|rnn")
_ENDS_IN_FLOAT32 = re.compile(r"\btorch\.float(32)?\b[^()]*\)$")


class UpcastMode(torch.overrides.TorchFunctionMode):
    """While tracing, gives each upcast an `alias` node, so that it shows in the graph."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if _is_upcast(getattr(func, "__name__", ""), args, kwargs):
            with annotating({_START: True}):
                args = (torch.ops.aten.alias(args[0]), *args[1:])
        return func(*args, **kwargs)


@contextlib.contextmanager
def annotating(notes: dict[str, Any]) -> Iterator[None]:
    """Annotate the nodes that are traced inside. With the two contexts swapped, the notes leak."""
    with traceback.annotate(notes), traceback.preserve_node_meta():
        yield


def annotate(program: ExportedProgram) -> None:
    """Annotate the nodes from each upcast to the cast back, before the program is decomposed."""
    nodes = list(filter(_is_float32, program.graph.nodes))
    firsts = set(filter(starts, nodes))
    wide, mistaken = _spread(nodes, firsts)
    if mistaken:
        wide, _ = _spread(nodes, firsts - mistaken)
    returned = set(program.graph.output_node().all_input_nodes)
    for node in reversed(nodes):
        if node in wide and (starts(node) or graphs.name(node) in _CASTS):
            returned.update(node.all_input_nodes[:1] if node in returned else ())
        elif node in wide:
            upcast = Upcast.OUTPUT if node in returned else Upcast.INNER
            graphs.annotate(node, UPCAST_KEY, upcast.value)


def mark_onnx(model: ir.Model) -> None:
    """Copy the annotations to the ONNX nodes that the program was translated to."""
    for node in graphs.translated_nodes(model):
        if upcast := graphs.annotation(node.meta["node"], UPCAST_KEY):
            node.metadata_props[UPCAST_KEY] = upcast


def _spread(nodes: Sequence[Node], firsts: set[Node]) -> tuple[set[Node], set[Node]]:
    """Return the nodes that stay float32 after these upcasts, and the upcasts to ignore.

    An upcast is ignored if it feeds a layer of the model's dtype, as `x.float()` on an image does.
    The source would fail in half precision, so that cast is not about precision.
    """
    wide: dict[Node, set[Node]] = {}  # each with the upcasts that it comes from
    following: set[Node] = set()  # nodes that have the model's dtype
    mistaken: set[Node] = set()
    for node in nodes:
        operands = list(filter(_is_float32, node.all_input_nodes))
        name = graphs.name(node)
        if name.endswith("_"):  # in place
            operands = operands[:1]
        behind = set().union(*(wide.get(operand, ()) for operand in operands))
        meets_model = not following.isdisjoint(operands)
        if node in firsts:
            wide[node] = {node}
        elif behind and meets_model and _LAYER.search(name):
            mistaken |= behind
            following.add(node)
        elif behind and not _narrows(node, wide):
            wide[node] = behind
        elif behind or meets_model or node.op == "placeholder":
            following.add(node)
    return set(wide), mistaken


def _is_upcast(name: str, args: Any, kwargs: Any) -> bool:
    if name != "float" and name not in _CASTS and name not in _ACCUMULATING:
        return False
    if not args or getattr(args[0], "dtype", None) != torch.float32:
        return False
    names_float32 = any(item is torch.float32 for item in (*args, *kwargs.values()))
    # `to(torch.float32)` and `to(x.dtype)` are the same call, so only its text tells them apart.
    return name == "float" or (names_float32 and bool(_ENDS_IN_FLOAT32.search(_call_text())))


def _call_text() -> str:
    """The source text of the call that the model's own code is making."""
    frame = inspect.currentframe()
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in ("irconv", "torch"):
        frame = frame.f_back
    if frame is None:
        return ""
    span = list(frame.f_code.co_positions())[frame.f_lasti // 2]
    if span[0] is None or span[1] is None:
        return ""
    lines = linecache.getlines(frame.f_code.co_filename, frame.f_globals)[span[0] - 1 : span[1]]
    last = lines.pop().encode()[: span[3]].decode(errors="ignore") if lines else ""
    return "".join([*lines, last])


def _is_float32(node: Node) -> bool:
    results = node.meta.get("val")
    results = results if isinstance(results, list | tuple) else [results]
    return any(getattr(result, "dtype", None) == torch.float32 for result in results)


def starts(node: Node) -> bool:
    """Whether the node stands for an upcast."""
    return bool(graphs.annotation(node, _START))


def _narrows(node: Node, wide: Collection[Node]) -> bool:
    """Whether the node casts to a dtype that follows the model's, as `to(x.dtype)` does."""
    if graphs.name(node) not in _CASTS or starts(node.all_input_nodes[0]):
        return False
    names_dtype = any(item is torch.float32 for item in (*node.args, *node.kwargs.values()))
    return names_dtype or node.all_input_nodes[-1] not in wide
