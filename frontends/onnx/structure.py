"""Checks how a model is wired: each tensor made once, no cycle, no nesting past the limit."""

from __future__ import annotations

import collections
import graphlib
from collections.abc import Hashable, Iterator

import onnx

from irconv.core.errors import SourceError

DEEPEST = 30  # subgraphs or calls within each other; protobuf reads no more than 32
MOST_NODES = 1_000_000  # once functions are inlined
SPARE_NODES = 20_000  # that inlining may add, beyond 20 times those in the file
SPARE_BYTES = 2**28  # that a model may take once unpacked, beyond a multiple of what is stored
TOO_DEEP = f"Its subgraphs or functions are nested deeper than the limit of {DEEPEST}."

Body = onnx.GraphProto | onnx.FunctionProto


def describe(node: onnx.NodeProto) -> str:
    """The node's operator and name, for a message."""
    return f"{node.op_type} {node.name or next(iter(node.output), '')!r}"


def subgraphs(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    """The branches or the body of a control-flow node."""
    return [item.g for item in node.attribute if item.HasField("g")]


def bodies(body: Body, depth: int = 0) -> Iterator[Body]:
    """The graph or function, and every graph within it."""
    if depth > DEEPEST:
        raise SourceError(TOO_DEEP)
    yield body
    for node in body.node:
        for inner in subgraphs(node):
            yield from bodies(inner, depth + 1)


def outer_bodies(model: onnx.ModelProto) -> list[Body]:
    """The main graph and the functions."""
    return [model.graph, *model.functions]


def all_bodies(model: onnx.ModelProto) -> list[Body]:
    """The main graph, the functions, and every graph within them."""
    return [body for top in outer_bodies(model) for body in bodies(top)]


def check(model: onnx.ModelProto) -> None:
    """Raise a `SourceError` if the model is wired wrongly or is nested too deeply."""
    _check_calls(model)
    for top in outer_bodies(model):
        for name, reader in _free_names(top).items():
            raise SourceError(f"{reader} needs the tensor {name!r}, which nothing provides.")


def _free_names(body: Body) -> dict[str, str]:
    """The tensors that the body takes from outside, each with one of its readers."""
    if isinstance(body, onnx.FunctionProto):
        inputs, stored, results = list(body.input), [], list(body.output)
    else:
        inputs, results = [v.name for v in body.input], [v.name for v in body.output]
        stored = [tensor.name for tensor in body.initializer]
        stored += [tensor.values.name for tensor in body.sparse_initializer]
    made = [name for node in body.node for name in node.output if name]
    counts = collections.Counter([*inputs, *made, *(set(stored) - set(inputs))])
    for name, count in (*counts.items(), *collections.Counter(stored).items()):
        if count > 1:
            raise SourceError(f"The tensor {name!r} is defined {count} times.")

    for name in results:
        if name not in counts:
            raise SourceError(f"The output {name!r} is not made in the graph that returns it.")
    free: dict[str, str] = {}
    needs = {}
    for node in body.node:
        read = {name: describe(node) for name in node.input if name}
        for inner in subgraphs(node):
            read |= _free_names(inner)
        free |= {name: reader for name, reader in read.items() if name not in counts}
        needs.update({name: list(read) for name in node.output if name})
    try:
        graphlib.TopologicalSorter(needs).prepare()
    except graphlib.CycleError as error:
        path = " -> ".join(map(repr, error.args[1][:8]))
        ending = " ..." if len(error.args[1]) > 8 else "."
        raise SourceError(f"The graph has a cycle: {path}{ending}") from error
    return free


def _check_calls(model: onnx.ModelProto) -> None:
    """Each call copies its function, so a short file can stand for a huge graph."""
    tops: dict[Hashable, Body] = {"main": model.graph}
    tops |= {(f.domain, f.name, f.overload): f for f in model.functions}
    calls = {
        key: [(n.domain, n.op_type, n.overload) for body in bodies(top) for n in body.node]
        for key, top in tops.items()
    }
    own_bytes = {key: top.ByteSize() for key, top in tops.items() if key != "main"}
    depths: dict[Hashable, int] = {}
    sizes: dict[Hashable, int] = {}
    lengths: dict[Hashable, int] = {}
    try:
        for key in graphlib.TopologicalSorter(calls).static_order():
            callees = calls.get(key, ())
            depths[key] = max((depths[callee] + 1 for callee in callees), default=0)
            sizes[key] = sum(sizes[callee] for callee in callees) or 1
            lengths[key] = own_bytes.get(key, 0) + sum(lengths[callee] for callee in callees)
    except graphlib.CycleError as error:
        name = error.args[1][0][1]
        raise SourceError(f"The function {name!r} calls itself, in a cycle.") from error
    if depths["main"] > DEEPEST + 1:
        raise SourceError(TOO_DEEP)
    most = min(MOST_NODES, SPARE_NODES + 20 * sum(map(len, calls.values())))
    if sizes["main"] > most:
        raise SourceError(
            f"With its functions inlined it has {sizes['main']:,} nodes, "
            f"past the limit of {most:,} for a file of its size."
        )
    if lengths["main"] > (most := SPARE_BYTES + 4 * sum(own_bytes.values())):
        raise SourceError(
            f"Inlined, its functions take {lengths['main']:,} bytes, past the limit of {most:,}."
        )
