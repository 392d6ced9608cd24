"""Helpers for the FX graphs of a trace."""

from __future__ import annotations

import copy
import operator
from collections.abc import Callable, Iterator
from typing import Any

import onnx_ir as ir
import torch
from torch.export import ExportedProgram
from torch.fx import Graph, GraphModule, Node

WITHOUT_GRADIENT = "irconv.without_gradient"  # an annotation: whether gradients were off

_higher = torch.ops.higher_order


def editable(program: ExportedProgram) -> ExportedProgram:
    """Copy the program, with its `no_grad` regions inlined and annotated on their nodes."""
    result = copy.copy(program)
    result._graph_signature = copy.deepcopy(program.graph_signature)
    module = result._graph_module = copied(program.graph_module)
    while region := next(filter(_is_region, module.graph.nodes), None):
        _inline(module, region)
    module.delete_all_unused_submodules()
    rename_outputs(result)
    return result


def rename_outputs(program: ExportedProgram) -> None:
    """After an edit, update the signature with the names of the nodes that the graph returns."""
    returned: Any = program.graph.output_node().args[0]
    for spec, node in zip(program.graph_signature.output_specs, returned, strict=True):
        if isinstance(node, Node):
            spec.arg = type(spec.arg)(node.name)
    program.graph_module.recompile()


def copied(module: GraphModule) -> GraphModule:
    """Copy the graph and its subgraphs. The weights are shared."""
    result = GraphModule(module, copy.deepcopy(module.graph))
    result.meta.update(module.meta)
    for key, part in list(result.named_children()):
        if isinstance(part, GraphModule):
            setattr(result, key, copied(part))
    return result


def calls(module: GraphModule) -> Iterator[Node]:
    """The operator calls of the graph and of its subgraphs."""
    for part in (module, *subgraphs(module)):
        yield from (node for node in part.graph.nodes if node.op == "call_function")


def recompile(module: GraphModule) -> None:
    """Regenerate the code of the graph and of its subgraphs, after an edit."""
    for part in (module, *subgraphs(module)):
        part.recompile()


def _is_region(node: Node) -> bool:
    if node.target is _higher.wrap_with_autocast:
        return not node.args[2]  # it is switched off
    return node.target is _higher.wrap_with_set_grad_enabled


def _inline(module: GraphModule, region: Node) -> None:
    is_about_gradients = region.target is _higher.wrap_with_set_grad_enabled
    holder: Any
    holder, *operands = region.args[1 if is_about_gradients else 4 :]
    inner = getattr(module, holder.target)
    is_off = not region.args[0] if is_about_gradients else annotation(region, WITHOUT_GRADIENT)
    copies: dict[Node, Any] = dict(
        zip(inner.graph.find_nodes(op="placeholder"), operands, strict=True)
    )
    with module.graph.inserting_before(region):
        for node in inner.graph.nodes:
            if node.op == "output":
                results: Any = torch.fx.map_arg(node.args[0], copies.__getitem__)
            elif node.op != "placeholder":
                copies[node] = made = adopt(module, node, copies.__getitem__)
                if is_off is not None and annotation(made, WITHOUT_GRADIENT) is None:
                    annotate(made, WITHOUT_GRADIENT, is_off)
    for user in list(region.users):
        if user.target is operator.getitem and isinstance(results, tuple | list):
            replace(user, results[user.args[1]])  # type: ignore[index]
        else:
            user.replace_input_with(region, results)
    module.graph.erase_node(region)
    module.graph.erase_node(holder)


def adopt(module: GraphModule, node: Node, operand: Callable[[Node], Any]) -> Node:
    """Copy a node of another graph, with the subgraph that it names."""
    made = module.graph.node_copy(node, operand)
    if node.op == "get_attr":
        made.target = f"adopted_{made.name}"
        setattr(module, made.target, getattr(node.graph.owning_module, str(node.target)))
    return made


def annotation(node: Node, key: str) -> Any:
    """The value that the node is annotated with under this key, or None."""
    return node.meta.get("custom", {}).get(key)


def annotate(node: Node, key: str, value: Any) -> None:
    """Annotate the node. The nodes that it decomposes into inherit the annotation."""
    node.meta["custom"] = {**node.meta.get("custom", {}), key: value}


def name(node: Node) -> str:
    """The name of the node's operator, without the overload."""
    return getattr(node.target, "__name__", "").partition(".")[0]


def arguments(node: Node) -> dict[str, Any]:
    """The node's arguments by their names in the operator's schema, with defaults filled in."""
    return bind(node.target, node.args, node.kwargs)


def bind(target: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    """Like `arguments`, for a call of an ATen operator that is in no graph."""
    parameters = target._schema.arguments
    given = {item.name: x for item, x in zip(parameters, args, strict=False)} | kwargs
    return {item.name: given.get(item.name, item.default_value) for item in parameters}


def set_argument(node: Node, key: str, value: Any) -> None:
    """Set an argument by name, whether the node passes it by position or by keyword."""
    index = list(arguments(node)).index(key)
    if index < len(node.args):
        node.update_arg(index, value)
    else:
        node.update_kwarg(key, value)


def insert(place: Node, function: Any, *operands: Any, like: Node | None = None) -> Node:
    """Insert a call before `place`, in the same module. Its result has the type of `like`."""
    with place.graph.inserting_before(place):
        made = place.graph.call_function(function, operands)
    made.meta = {**place.meta, "val": (like or place).meta.get("val")}
    made.meta.pop("unbacked_bindings", None)  # the sizes that only `place` brings about
    return made


def replace(old: Node, new: Any) -> None:
    """Redirect the users of `old` to `new`, and erase `old`."""
    old.replace_all_uses_with(new)
    old.graph.erase_node(old)


def remove_unread(graph: Graph) -> None:
    """Remove dead nodes from a functional graph. PyTorch's own pass keeps random operators."""
    for node in reversed(graph.nodes):
        if node.op in ("call_function", "get_attr") and not node.users:
            graph.erase_node(node)


def scopes(node: Node) -> list[str]:
    """The paths of the modules that were running, outermost first. The root's is empty."""
    return [path for path, _ in node.meta.get("nn_module_stack", {}).values()] or [""]


def module_path(node: Node) -> str:
    """The path of the innermost module that was running, such as `encoder.layers.3`."""
    return scopes(node)[-1]


def site(node: Node) -> tuple[str, str]:
    """The module and the lines of code that made the node."""
    return module_path(node), node.meta.get("stack_trace") or ""


def is_float(node: Any) -> bool:
    """Whether this is a node whose result is a floating-point tensor."""
    value = node.meta.get("val") if isinstance(node, Node) else None
    return isinstance(value, torch.Tensor) and value.is_floating_point()


def dimensions(node: Node) -> tuple[str, ...]:
    """The shape of the node's result as text, since comparing free sizes would add a guard."""
    return tuple(map(str, node.meta["val"].shape))


def has_control_flow(program: ExportedProgram) -> bool:
    """Whether the program has a branch or a loop. A `no_grad` region does not count."""
    return any(subgraphs(editable(program).graph_module))


def subgraphs(module: GraphModule) -> Iterator[GraphModule]:
    """The bodies of branches and loops, at any depth."""
    return (x for x in module.modules() if x is not module and isinstance(x, GraphModule))


def translated_nodes(model: ir.Model) -> list[ir.Node]:
    """The ONNX nodes that hold their FX node in `meta["node"]`, also those in functions."""
    bodies = model.graph, *(function.graph for function in model.functions.values())
    return [node for body in bodies for node in body.all_nodes() if "node" in node.meta]
