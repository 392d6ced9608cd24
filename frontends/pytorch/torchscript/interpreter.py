"""Turns a TorchScript module into an ordinary one, which `torch.export` can trace.

The result has the script's tree of modules and its weights, and interprets the script's graphs.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils import _pytree as pytree

from irconv.frontends.pytorch.torchscript import operators

_CALL = "irconv::CallMethod"
_MOST_UNROLLED = 64  # steps of a loop

_Parameters = Mapping[int, tuple[torch.Tensor, nn.Parameter]]  # by the identity of the first


class Untraceable(Exception):
    """The script does something that one trace cannot hold."""


@dataclass
class _Block:
    inputs: list[int]
    nodes: list[_Node]
    outputs: list[int]

    @property
    def raises(self) -> bool:
        return any(node.kind == "prim::RaiseException" for node in self.nodes)


@dataclass
class _Node:
    kind: str
    inputs: list[int]
    outputs: list[int]
    setting: Any  # a constant, the name of an attribute or a method, or an operator
    blocks: list[_Block] = field(default_factory=list)


def to_module(script: torch.jit.ScriptModule) -> nn.Module:
    """Return an ordinary module with the script's weights, module names and class names."""
    # A loaded script's parameters are plain tensors.
    held = {id(x): (x, nn.Parameter(x.detach(), x.requires_grad)) for x in script.parameters()}
    return _to_module(script, held)


def _to_module(script: Any, parameters: _Parameters) -> nn.Module:
    return type(script.original_name, (_Module,), {})(script, parameters)


class _Module(nn.Module):
    def __init__(self, script: Any, parameters: _Parameters) -> None:
        super().__init__()
        self.training = False
        for name, child in script._modules.items():
            self._modules[name] = _to_module(child, parameters)
        for name, tensor in script._parameters.items():
            self._parameters[name] = None if tensor is None else parameters[id(tensor)][1]
        self._buffers.update(script._buffers.items())
        self._script = script._c
        graphs = method_graphs(script)
        # Reading a constant tensor is not possible once the trace has begun.
        self._methods = {name: _parsed(inline_functions(graph)) for name, graph in graphs.items()}
        self._held = [*script._parameters.items(), *script._buffers.items()]

    def forward(self, *args: Any, method: str | None = None) -> Any:
        parameters = self._script._get_method(method or "forward").schema.arguments
        defaults = [item.default_value for item in parameters[1 + len(args) :]]
        (result,) = _run(self._methods[method or "forward"], [self, *args, *defaults], {})
        return result if method else operators.as_tensors(result)

    def script_attribute(self, name: str) -> Any:
        if name in ("training", *self._modules, *self._parameters, *self._buffers):
            return getattr(self, name)
        # A recurrent layer also holds its weights in a list.
        own = {id(tensor): getattr(self, key) for key, tensor in self._held}
        return pytree.tree_map(lambda x: own.get(id(x), x), self._script.getattr(name))


def method_graphs(script: Any) -> dict[str, Any]:
    """The graphs of the script module's own methods, by name."""
    return {name: script._c._get_method(name).graph for name in script._c._method_names()}


def nodes_in(block: Any) -> Iterator[Any]:
    """The nodes of a TorchScript graph, those in its branches and loops included."""
    for node in block.nodes():
        yield node
        for inner in node.blocks():
            yield from nodes_in(inner)


def inline_functions(graph: Any) -> Any:
    """Copy the graph and inline its functions. Module calls stay, as they name the layers."""
    graph = graph.copy()
    for node in [node for node in nodes_in(graph) if node.kind() == "prim::CallMethod"]:
        call = graph.create(_CALL, list(node.inputs())).s_("name", node.s("name"))
        call.insertBefore(node).output().setType(node.output().type())
        node.output().replaceAllUsesWith(call.output())
        node.destroy()
    torch._C._jit_pass_inline(graph)
    return graph


def _parsed(block: Any) -> _Block:
    def numbers(values: Any) -> list[int]:
        return [value.unique() for value in values]

    nodes = []
    for node in block.nodes():
        blocks = [_parsed(inner) for inner in node.blocks()]
        ports = numbers(node.inputs()), numbers(node.outputs())
        nodes.append(_Node(node.kind(), *ports, _setting(node), blocks))
    return _Block(numbers(block.inputs()), nodes, numbers(block.outputs()))


def _setting(node: Any) -> Any:
    if node.kind() == "prim::Constant":
        output = node.output()
        return operators.constant(output.toIValue()) if output.uses() else None
    if node.kind() in ("prim::GetAttr", _CALL):
        return node.s("name")
    return None if node.schema() == "(no schema)" else torch._C.parse_schema(node.schema())


def _run(block: _Block, arguments: Sequence[Any], values: dict[int, Any]) -> list[Any]:
    values.update(zip(block.inputs, arguments, strict=True))
    for node in block.nodes:
        inputs = [values[number] for number in node.inputs]
        if node.kind == "prim::If":
            results = _run(_branch(node, *inputs), [], values)
        elif node.kind == "prim::Loop":
            results = _loop(node.blocks[0], inputs, values)
        else:
            result = _result(node, inputs)
            is_single = len(node.outputs) == 1 and not node.kind.endswith("Unpack")
            results = [result] if is_single else result if node.outputs else []
        values.update(zip(node.outputs, results, strict=True))
    return [values[number] for number in block.outputs]


def _branch(node: _Node, condition: Any) -> _Block:
    then, otherwise = node.blocks
    if then.raises != otherwise.raises and isinstance(condition, torch.SymBool):
        return otherwise if then.raises else then
    return then if _known(condition) else otherwise


def _known(condition: Any) -> bool:
    if statically_known_true(condition):
        return True
    if statically_known_true(torch.sym_not(condition)):
        return False
    raise Untraceable("it branches on a tensor's values or on a free size")


def _loop(body: _Block, inputs: Sequence[Any], values: dict[int, Any]) -> list[Any]:
    count, goes_on, *carried = inputs
    for step in range(_MOST_UNROLLED + 1):
        if not (_known(goes_on) and _known(step < count)):
            return carried
        goes_on, *carried = _run(body, [step, *carried], values)
    raise Untraceable(f"it loops more than {_MOST_UNROLLED} times")


def _result(node: _Node, inputs: list[Any]) -> Any:
    if node.kind == "prim::Constant":
        return list(node.setting) if isinstance(node.setting, list) else node.setting
    if node.kind in ("prim::GetAttr", _CALL) and isinstance(inputs[0], _Module):
        if node.kind == _CALL:
            return inputs[0](*inputs[1:], method=node.setting)
        return inputs[0].script_attribute(node.setting)
    result = operators.evaluate(node.kind, node.setting, inputs)
    if result is NotImplemented:
        raise Untraceable(f"it uses {node.kind}")
    return result
