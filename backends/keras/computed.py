"""Makes custom layers of the code that reads sizes, which symbolic tensors do not have.

One layer takes a whole run of such code: the sizes, the indices that come from them, and the
reshapes and gathers that use those.
"""

from __future__ import annotations

import ast
import collections
import copy
from collections.abc import Sequence
from dataclasses import dataclass

import onnx_ir as ir

from irconv.backends.keras.script import Script
from irconv.backends.printer import naming, roles, trees
from irconv.backends.printer.body import Body
from irconv.backends.printer.cache import PAST
from irconv.backends.printer.calls import tuple_of
from irconv.backends.printer.function import RESERVED
from irconv.backends.printer.nesting import Routine
from irconv.backends.printer.statements import (
    PREFIX,
    Statement,
    count_variables,
    result_of,
    variables,
)
from irconv.core import provenance
from irconv.core.graph import dims, dtype, kind
from irconv.core.names import Namespace
from irconv.core.ops import families
from irconv.core.ops.operators import GROUPED_LINEAR, NEAREST, ROLL, plain_kind
from irconv.core.upcasts import MOVES

_REARRANGING = MOVES | {"Gather", "Pad", ROLL}
_PURPOSES = {
    name: purpose
    for purpose, names in {
        "ReshapeLike": "Flatten Reshape",
        "CropLike": "GatherElements Slice",
        "BroadcastLike": "Expand Tile",
        "ResizeLike": f"Resize {NEAREST}",
        "Experts": GROUPED_LINEAR,
        "PadLike": "Pad",
        "FillLike": "ConstantOfShape",
        "LookUp": "Gather GatherND",
        "Scatter": "ScatterND",
        "Positions": "Range",
        "FindNonZero": "NonZero",
        "KeepLargest": "TopK",
        "Noise": "RandomNormalLike RandomUniformLike",
    }.items()
    for name in names.split()
}


@dataclass(frozen=True)
class Need:
    """Marks a statement that has to run inside a layer."""

    is_random: bool = False
    anchor: str = ""  # the tensor to call the layer on, if the code reads none


def make_layers(routine: Routine, needs: dict[Statement, Need], script: Script) -> None:
    """Replace each run of such statements by the call of a layer."""
    statements = routine.statements
    if not needs:
        return
    needed, sized = _classify(statements, needs)
    makers, reads = {result_of(item): item for item in needed}, count_variables(statements)
    absorbed: set[Statement] = set()
    for root in reversed(statements):
        is_user = any(name.id in sized for name in variables(root.tree))
        if root in absorbed or not (root in needs or (root in needed and is_user)):
            continue
        group, inside = [root], collections.Counter[str]()
        for statement in group:
            for name in variables(statement.tree) if root in needed else ():
                inside[name.id] += 1
                if name.id in makers and inside[name.id] == reads[name.id]:
                    group.append(makers[name.id])
        if not needs.keys().isdisjoint(group):
            absorbed.update(group[1:])
            need = needs.get(root) or next(needs[item] for item in group if item in needs)
            _call_layer(sorted(group, key=statements.index), need, routine, script)
    statements[:] = [statement for statement in statements if statement not in absorbed]


def _classify(
    statements: Sequence[Statement], needs: dict[Statement, Need]
) -> tuple[set[Statement], set[str]]:
    """The statements that may join a layer, and the results that depend on sizes alone."""
    needed: dict[str, Statement] = {}
    sized: set[str] = set()
    for statement in statements:
        name, need = result_of(statement), needs.get(statement)
        maker = statement.values[0].producer() if 0 in statement.values else None
        if name is None or (need and need.is_random):
            continue
        data = _data(statement.tree)
        is_plain = statement.may_inline and maker and _is_plain(statement.tree)
        is_index = sized.issuperset(data)
        operators = families.ELEMENTWISE | _REARRANGING if is_index else _REARRANGING
        follows = maker and is_plain and kind(maker) in operators and any(map(needed.get, data))
        if need or follows:
            needed[name] = statement
            sized |= {name} if is_index else set()
    return set(needed.values()), sized


def _is_plain(tree: ast.AST) -> bool:
    """Whether the code uses only `keras.ops`, and so runs on real tensors as it is."""
    return all(name == "ops" or name.startswith(PREFIX) for name in trees.names(tree))


def _data(tree: ast.AST) -> list[str]:
    """The tensors whose elements the code reads, and not only their shapes."""
    match tree:
        case ast.Call(ast.Attribute(ast.Name("ops"), "shape")):
            return []
        case ast.Name(name, ast.Load()) if name.startswith(PREFIX):
            return [name]
    return [name for child in ast.iter_child_nodes(tree) for name in _data(child)]


def _call_layer(group: Sequence[Statement], need: Need, routine: Routine, script: Script) -> None:
    """Move the statements into a class, and let the last one call it."""
    root = group[-1]
    assert isinstance(root.tree, ast.Assign)
    body = [Statement(copy.deepcopy(item.tree), True, values=item.values) for item in group]
    listed = _unlisted(body)
    made = {name.id for item in body for name in variables(item.tree, ast.Store)}
    data = [name for item in body for name in _data(item.tree) if name not in made]
    read = [name.id for item in body for name in variables(item.tree) if name.id not in made]
    arguments, taken = list(dict.fromkeys([*data, *read])), Namespace(RESERVED)
    letters = iter("xyz")
    wanted = (next(letters, "data") if name in data else "like" for name in arguments)
    parameters = dict(zip(arguments, map(taken.claim, wanted), strict=True))
    body[-1] = Statement(ast.Return(body[-1].tree.value), False)  # type: ignore[attr-defined]
    lines = [
        ast.unparse(ast.fix_missing_locations(x)) for x in Body(body).finish(parameters, RESERVED)
    ]
    name = script.computed_class(
        _class_name(group), [*parameters.values()] or ["like"], lines, need.is_random
    )
    given = ", ".join(listed.get(variable, variable) for variable in arguments) or need.anchor
    call = trees.parsed(f"{name}({', '.join(spec(root.values[0]))})({given})")
    for value, (tree, index) in routine.expressions.items():
        if tree is root.tree.value:
            routine.expressions[value] = call, index
    root.tree.value, root.may_inline = call, False


def _unlisted(body: Sequence[Statement]) -> dict[str, str]:
    """Give a variable to each tensor of the cache that the code reads. Returns their codes."""
    found: dict[str, str] = {}

    class Unlist(ast.NodeTransformer):
        def visit_Subscript(self, node: ast.Subscript) -> ast.AST:
            if getattr(node.value, "id", None) != PAST:
                return self.generic_visit(node)
            found[name := f"{PREFIX}{PAST}{ast.unparse(node.slice)}"] = ast.unparse(node)
            return ast.Name(name, ast.Load())

    for statement in body:
        Unlist().visit(statement.tree)
    return found


def _class_name(group: Sequence[Statement]) -> str:
    """After the source's call or variable, or else after what the last steps do."""
    nodes = [node for item in group for x in item.values.values() if (node := x.producer())]
    functions = {provenance.node_origin(node).function for node in nodes}
    if len(nodes) > 2 and len(functions) == 1 and (function := functions.pop()):
        return naming.camel_case(function)
    if len(nodes) > 2 and (variable := roles.in_source(nodes[-1].outputs[0])):
        return naming.camel_case(variable)
    purposes = (_PURPOSES.get(plain_kind(node)) for node in reversed(nodes))
    return next(filter(None, purposes), "SizeOf" if nodes else "FixedShape")


def spec(value: ir.Value) -> list[str]:
    """The arguments of the `Computed` layer that makes the value."""
    element = dtype(value).name
    return [shape_of(value)] if element == "float32" else [shape_of(value), repr(element)]


def shape_of(value: ir.Value) -> str:
    """The value's shape as a tuple literal, with None for free sizes."""
    return tuple_of(size if isinstance(size, int) else None for size in dims(value))
