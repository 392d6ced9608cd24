"""Converts TensorFlow's library functions to and from editable bodies, and inlines calls."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from tensorflow.python.framework import op_def_registry

from irconv.core.errors import SourceError
from irconv.frontends.tensorflow.body import (
    CALLS,
    Body,
    FunctionDef,
    Library,
    NodeDef,
    become,
    become_placeholder,
    controls,
    node_name,
    operands,
)
from irconv.frontends.tensorflow.graph import safety

_DEEPEST = 200


def to_body(name: str, library: Library) -> Body:
    """A library function as an editable body, with a placeholder for each argument."""
    function, body = library[name], Body(library=library)
    shapes = function.attr["_input_shapes"].list.shape if "_input_shapes" in function.attr else ()
    flat = {}
    for index, argument in enumerate(function.signature.input_arg):
        own = function.arg_attr[index].attr if index in function.arg_attr else {}
        stated = own["_output_shapes"].list.shape if "_output_shapes" in own else shapes[index:]
        become_placeholder(body.add(argument.name), argument.type, stated[0] if stated else None)
        flat[argument.name] = f"{argument.name}:0"
    body.inputs = list(flat.values())
    for node in function.node_def:
        flat |= {text: f"{node.name}:{i}" for i, text in enumerate(_results(node, library))}
    for node in function.node_def:
        body.adopt(node).input[:] = [flat.get(text, text) for text in node.input]
    results = [function.ret[argument.name] for argument in function.signature.output_arg]
    body.outputs = [flat.get(text, text) for text in results]
    body.effects = [f"^{effect}" for effect in sorted(function.control_ret.values())]
    return body


def to_function(body: Body, like: str, dtypes: Sequence[int]) -> str:
    """Add the body to its library as a new function, and return the function's name."""
    function = FunctionDef()
    function.signature.name = f"{like}_{len(body.library)}"
    function.signature.is_stateful = body.library[like].signature.is_stateful
    nested = {tensor: node_name(tensor) for tensor in body.inputs}
    for name in nested.values():
        function.signature.input_arg.add(name=name, type=body.nodes[name].attr["dtype"].type)
        function.attr["_input_shapes"].list.shape.append(body.nodes[name].attr["shape"].shape)
    inner = [node for name, node in body.nodes.items() if f"{name}:0" not in nested]
    for node in inner:
        nested |= {f"{node.name}:{i}": text for i, text in enumerate(_results(node, body.library))}
    function.node_def.extend(inner)
    for node in function.node_def:
        node.input[:] = [nested.get(tensor, tensor) for tensor in node.input]
    for index, (tensor, dtype) in enumerate(zip(body.outputs, dtypes, strict=True)):
        function.signature.output_arg.add(name=f"result_{index}", type=dtype)
        function.ret[f"result_{index}"] = nested[tensor]
    body.library[function.signature.name] = function
    return function.signature.name


def _results(node: NodeDef, library: Library) -> list[str]:
    """The names of a node's outputs inside a function: `node:argument:index`."""
    known = library[node.op].signature if node.op in library else op_def_registry.get(node.op)
    names = []
    for argument in known.output_arg if known else ():
        count = node.attr[argument.number_attr].i if argument.number_attr else 1
        if argument.type_list_attr:
            count = len(node.attr[argument.type_list_attr].list.type)
        names += [f"{node.name}:{argument.name}:{index}" for index in range(count)]
    return names


def result_count(node: NodeDef, library: Library) -> int:
    """The number of the node's outputs. An unknown operator counts as having one."""
    return len(_results(node, library)) if is_known(node.op, library) else 1


def forget_shapes(body: Body) -> None:
    """Drop the shapes that were recorded at export, also inside functions."""
    for name, function in body.functions(body.nodes.values()).items():
        body.library[name] = copy = FunctionDef()
        copy.CopyFrom(function)
        copy.attr.pop("_input_shapes", None)
        copy.ClearField("arg_attr")
    for node in body.with_callees(body.nodes.values()):
        node.attr.pop("_output_shapes", None)


def inline_calls(body: Body, ends: Sequence[str] | None = None) -> None:
    """Inline the calls that `ends` depend on, or all calls."""
    for _ in range(_DEEPEST):
        nodes = body.nodes if ends is None else body.upstream(ends, control=True)
        calls = [node for node in nodes.values() if node.op in CALLS or node.op in body.library]
        if not calls:
            return
        for call in calls:
            name = call.attr["f"].func.name if call.op in CALLS else call.op
            inline(body, call, name, operands(call))
    raise SourceError(f"Its functions call each other more than {_DEEPEST} deep.")


def inline(body: Body, call: NodeDef, name: str, arguments: Sequence[str]) -> None:
    """Copy a function's nodes into the body, and turn the call into an IdentityN of its results."""
    if name not in body.library:
        raise SourceError(f"The node {call.name!r} calls the function {name!r}, which is missing.")
    callee = to_body(name, body.library)
    scope = call.name.rpartition("/")[0]
    given = dict(zip(map(node_name, callee.inputs), arguments, strict=True))
    prefix = f"{scope}/" if scope else ""
    copies = {old: body.add(prefix + old) for old in callee.nodes if old not in given}

    def outer(tensor: str) -> str:
        old = node_name(tensor)
        if old in given:
            return f"^{node_name(given[old])}" if tensor.startswith("^") else given[old]
        return tensor.replace(old, copies[old].name, 1)

    for old, copy in copies.items():
        new, inputs = copy.name, [outer(tensor) for tensor in callee.nodes[old].input]
        copy.CopyFrom(callee.nodes[old])
        # A node with no inputs belongs to the branch or loop that its call is in.
        copy.name, copy.input[:] = new, inputs or controls(call)
    inputs = [*map(outer, [*callee.outputs, *callee.effects]), *controls(call)]
    become(call, "IdentityN" if callee.outputs else "NoOp", inputs)
    if callee.outputs:
        call.attr["T"].list.type[:] = result_dtypes(name, body.library)


def result_dtypes(name: str, library: Library) -> list[int]:
    return [argument.type for argument in library[name].signature.output_arg]


def is_known(operator: str, library: Library) -> bool:
    """Whether the operator is a library function or registered in this TensorFlow."""
    return operator in library or op_def_registry.get(operator) is not None


def refuse_untrusted(body: Body, nodes: Collection[NodeDef], restoring: bool = False) -> None:
    """Refuse the nodes unless they, and all functions that they call, are harmless."""
    own = [name for name in body.library if op_def_registry.get(name) is None]
    safety.refuse_untrusted(body.with_callees(nodes), own, restoring)


def is_stateful(operator: str) -> bool:
    """Whether the operator has state. An unknown one is assumed to."""
    known = op_def_registry.get(operator)
    return known is None or known.is_stateful
