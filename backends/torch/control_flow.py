"""If and Loop as Python's `if` and `for`.

Branches on `self.training` and plain loops are printed in place. Other subgraphs become methods.
"""

from __future__ import annotations

import onnx_ir as ir

from irconv.backends.printer.calls import call, tuple_of
from irconv.backends.torch.constants import torch_dtype
from irconv.backends.torch.modes import is_mode, is_plain_loop, tensors_read
from irconv.backends.torch.printer import Printer, lowering
from irconv.core.graph import captures, dims, is_used, kind, loop_can_stop, present, rank
from irconv.core.shapes.elements import as_dims, is_size_like
from irconv.core.shapes.symbols import expression, is_nonnegative

_WRAPPING = "Cast", "Mul"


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
    going = []  # the variable that says whether to go on, if the loop may stop early
    if stops:
        start = p[condition] if condition else call("torch.tensor", True, device=p.device)
        going = [p.let(start, may_inline=False)]
    plan = p.context.precision
    like, mixed = plan.dtype_reference(tensors_read(node)), plan.mixed_state(node)
    starts = [p.with_dtype_of(x, like) if like and x in mixed else p[x] for x in initial]
    carried = [p.let(code, may_inline=False) for code in starts]
    stacked = node.outputs[len(initial) :]
    lists = [p.let("[]", may_inline=False) for _ in stacked]
    for index, steps in enumerate(lists):
        p.body.hint(steps, f"steps_{index + 1}" if index else "steps")
    most = p.sizes(trips)[0] if trips else "1 << 62"  # TorchScript has no endless iterator
    header = p.resolved(f"for {counter} in range({most})")
    count = rank(body.inputs[1])  # the body may give the condition another rank
    always = call("torch.tensor", [True] if count else True, device=p.device)
    on = f"{going[0]}.reshape({(1,) * count})" if stops else always
    given = dict(zip(body.inputs[1:], [on, *carried], strict=True))

    with p.in_place() as statements:
        if stops:
            p.body.add(f"if not {going[0]}: break")
        step = _step_in_place if is_plain_loop(node) else _step_by_method
        results = step(p, body, counter, given, stops)
        state = [*going, *carried]
        for steps, item in zip(lists, results[len(state) :], strict=True):
            p.body.add(f"{steps}.append({item})")
        if changed := [(x, y) for x, y in zip(state, results, strict=False) if x != y]:
            targets, codes = zip(*changed, strict=True)
            p.body.assign(targets, ", ".join(codes), may_inline=False)
    p.body.repeat(header, statements)

    for value, variable in zip(node.outputs, carried, strict=False):
        p.bind([value], variable)
        p.body.describe(variable, value)
    known = as_dims(trips)
    runs = not stops and known and is_nonnegative(expression(known[0]) - 1)
    for value, steps in zip(stacked, lists, strict=True):
        if is_used(value):
            sizes = tuple_of(size if isinstance(size, int) else 0 for size in dims(value))
            empty = call("torch.empty", sizes, dtype=torch_dtype(value), device=p.device)
            whole = f"torch.stack({steps})"
            p.bind([value], whole if runs else f"{whole} if {steps} else {empty}", may_inline=False)


def _as_tensor(p: Printer, body: ir.Graph, counter: str) -> str:
    return call(
        "torch.tensor", f"[{counter}]" if rank(body.inputs[0]) else counter, device=p.device
    )


def _only_indexes(count: ir.Value) -> bool:
    """Whether a Python integer can stand for a counter: it never wraps, and is no size of 0."""
    pending = [count]
    for value in pending:
        for node, index in value.uses():
            is_integer = is_size_like(node.outputs[0])
            if (kind(node), index) == ("Reshape", 1) or (is_integer and kind(node) in _WRAPPING):
                return False
            if is_integer and node.outputs[0] not in pending:
                pending.append(node.outputs[0])
    return True


def _step_in_place(
    p: Printer, body: ir.Graph, counter: str, given: dict[ir.Value, str], stops: bool
) -> list[str]:
    """Print the body. Returns the code of its results, with the condition only if it `stops`."""
    results = body.outputs[0 if stops else 1 :]
    needed = set(results)
    for node in reversed(body):
        if not needed.isdisjoint(node.outputs):
            needed.update(present(node))
    if _only_indexes(body.inputs[0]):
        p.bind_counter(body.inputs[0], counter)
    else:
        given = {body.inputs[0]: _as_tensor(p, body, counter)} | given
    for value, code in given.items():
        if value in needed:
            p.bind([value], code)
    p.print_items([node for node in body if not needed.isdisjoint(node.outputs)])
    codes = [p[value] for value in results]
    p.forget_places(body)
    return codes


def _step_by_method(
    p: Printer, body: ir.Graph, counter: str, given: dict[ir.Value, str], stops: bool
) -> list[str]:
    """The same, for a body that becomes a method."""
    arguments = {body.inputs[0]: _as_tensor(p, body, counter)} | given
    step = _method(p, "step", body, {x: code for x, code in arguments.items() if is_used(x)})
    return p.let(step, len(body.outputs), may_inline=False).split(", ")[0 if stops else 1 :]
