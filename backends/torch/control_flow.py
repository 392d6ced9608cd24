"""If and Loop as Python's `if` and `for`, with each subgraph as a method.

The branches of `if self.training` are printed in place instead.
"""

from __future__ import annotations

import onnx_ir as ir

from irconv.backends.printer.calls import call, tuple_of
from irconv.backends.torch.constants import torch_dtype
from irconv.backends.torch.modes import is_mode
from irconv.backends.torch.printer import Printer, lowering
from irconv.core.graph import captures, dims, is_used, loop_can_stop, rank


def _method(p: Printer, wanted: str, graph: ir.Graph, arguments: dict[ir.Value, str]) -> str:
    """Print the graph as a method, and return the code that calls it."""
    arguments = arguments | {value: p[value] for value in captures(graph) if not is_mode(value)}
    name = p.method(wanted, graph, list(arguments))
    return call(f"self.{name}", *arguments.values())


def _by_mode(p: Printer, node: ir.Node, training: ir.Graph, inference: ir.Graph) -> None:
    results = [p.body.variable() for _ in node.outputs]
    p.body.choose("self.training", *(p.branch(node, own, results) for own in (training, inference)))
    for value, variable in zip(node.outputs, results, strict=True):
        p.bind([value], variable)


@lowering("If", outputs=None)
def branch(
    p: Printer, node: ir.Node, condition: ir.Value, *, then_branch: ir.Graph, else_branch: ir.Graph
) -> None:
    if is_mode(condition):
        _by_mode(p, node, then_branch, else_branch)
        return
    first, second = _method(p, "if_true", then_branch, {}), _method(p, "if_false", else_branch, {})
    p.bind(node.outputs, f"{first} if {p[condition]} else {second}", may_inline=False)


@lowering("Loop", outputs=None)
def loop(
    p: Printer,
    node: ir.Node,
    trips: ir.Value | None,
    condition: ir.Value | None = None,
    *initial: ir.Value,
    body: ir.Graph,
) -> None:
    counter, stops = p.body.variable(), loop_can_stop(node)
    going = "_"
    if stops or is_used(body.inputs[1]):
        start = p[condition] if condition else call("torch.tensor", True, device=p.device)
        going = p.let(start, may_inline=False)
    carried = [p.let(p[value], may_inline=False) for value in initial]
    stacked = node.outputs[len(initial) :]
    lists = [p.let("[]", may_inline=False) for _ in stacked]
    items = [p.body.variable() for _ in stacked]
    index = f"[{counter}]" if rank(body.inputs[0]) else counter
    count = call("torch.tensor", index, device=p.device)
    on = f"{going}.reshape({(1,) * rank(body.inputs[1])})"  # the body may give it another rank
    given = zip(body.inputs, [count, on, *carried], strict=True)
    step = _method(p, "step", body, {value: code for value, code in given if is_used(value)})
    lines = [f"for {counter} in {f'range({p.sizes(trips)[0]})' if trips else 'itertools.count()'}:"]
    if stops:
        lines.append(f"if not {going}: break")
    lines += [f"{', '.join([going, *carried, *items])} = {step}"]
    lines += [f"{steps}.append({item})" for steps, item in zip(lists, items, strict=True)]
    p.body.add(p.resolved("\n    ".join(lines)))

    for value, variable in zip(node.outputs, carried, strict=False):
        p.bind([value], variable)
    for value, steps in zip(stacked, lists, strict=True):
        if is_used(value):
            shape = tuple_of(size if isinstance(size, int) else 0 for size in dims(value))
            empty = call("torch.empty", shape, dtype=torch_dtype(value), device=p.device)
            p.bind([value], f"torch.stack({steps}) if {steps} else {empty}", may_inline=False)
