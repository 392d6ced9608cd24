"""Where every node, tensor and weight came from. It is kept in `meta` through every pass."""

from __future__ import annotations

import ast
import enum
import re
from dataclasses import dataclass, fields, replace
from typing import Any

import onnx_ir as ir

from irconv.core import axes, kinks, training
from irconv.core.axes import Perm
from irconv.core.graph import is_float, kind, walk

UPCAST_KEY = "irconv.upcast"  # in a node's metadata, for a front end to set
ANY_ORDER_KEY = "irconv.any_order"  # the same, for a TopK whose source does not order ties
_ASSIGNMENT = re.compile(r"\s*([A-Za-z]\w*)(: [^=]+)? [-+*/]?= ", re.ASCII)
_ATEN = re.compile(r"'aten\.(\w+)\.\w+'\]$", re.ASCII)


class Upcast(enum.Enum):
    """The source computes a node in float32 even after it is converted to half precision."""

    INNER = "inner"
    OUTPUT = "output"  # and it returns the result as float32


@dataclass(frozen=True)
class NodeOrigin:
    """The source node that a node was made from."""

    name: str  # its name, or that of its first output
    operator: str
    scope: tuple[str, ...]  # the modules around it, outermost first
    upcast: Upcast | None = None
    behaviours: tuple[training.Behaviour, ...] = ()  # in training
    kink: kinks.Kink | None = None  # the same
    variable: str = ""  # what the source's code assigns the result to, if the file says so
    function: str = ""  # the ATen operator that it is a part of, if the file says so
    orders_ties: bool = True  # for a TopK: whether the first of equal elements must win

    @property
    def module_path(self) -> tuple[str, ...]:
        """The attribute names and indices that lead to the node's module or layer."""
        parts: list[str] = []
        for part in self.scope:
            if parts and part.startswith(f"{parts[-1]}."):  # TorchScript's `features/features.0`
                parts.pop()
            parts.append(part)
        return tuple(filter(None, ".".join(parts).split(".")))

    @property
    def label(self) -> str:
        """What messages call the node: its module or layer if that is known, else its name.

        A name such as `/encoder/fc/Gemm` already holds that path, and can be found in the file.
        """
        return self.name if "/" in self.name else ".".join(self.module_path) or self.name

    def __str__(self) -> str:
        joint = " " if self.label == self.name else " in "
        return f"{self.operator}{joint}{self.label!r}"


@dataclass(frozen=True)
class WeightOrigin:
    """The source weight that a constant was made from, and the steps since.

    A step is a name and its details:

    - `transpose`: the permutation.
    - `reshape`: the shapes before and after.
    - `take`: an axis, and its (start, stop) ranges that are kept.
    - `join`, always the first step: an axis, and the origin and shape of each part.
    - `add`: the origin of the other term.
    - `compute`: the names of what else went in.
    """

    name: str
    steps: tuple[tuple[str, Any], ...] = ()
    trained: bool = False  # whether it must stay a parameter, for fine-tuning
    is_buffer: bool = False  # the source says that no gradient changes it
    is_whole: bool = False  # whether it must not even be cut or joined
    is_frozen: bool = False  # a parameter that the source does not train
    regularizer: str | None = None  # Keras's config of it, as JSON
    constraint: str | None = None  # the same

    @property
    def is_exact(self) -> bool:
        """Whether the steps only rearrange one source weight."""
        return all(step in ("transpose", "reshape", "take") for step, _ in self.steps)

    def sources(self) -> list[WeightOrigin]:
        """This origin, or its parts if it is joined, and the terms that were added."""
        is_joined = bool(self.steps) and self.steps[0][0] == "join"
        others = [part for part, _ in self.steps[0][1][1] if part] if is_joined else []
        others += [detail for step, detail in self.steps if step == "add"]
        return [*([] if is_joined else [self]), *(x for other in others for x in other.sources())]

    @staticmethod
    def read(stored: dict[str, Any]) -> WeightOrigin:
        """Parse an entry of `provenance.json`, which may be from another version."""

        def restored(item: Any) -> Any:
            if isinstance(item, dict):
                return WeightOrigin.read(item)
            return tuple(map(restored, item)) if isinstance(item, list) else item

        known = {item.name for item in fields(WeightOrigin)}
        return WeightOrigin(**{key: restored(x) for key, x in stored.items() if key in known})

    def then(self, step: str, detail: Any) -> WeightOrigin:
        """Append a step. Inverse steps cancel, so that equal weights have equal origins."""
        steps = self.steps
        if steps and steps[-1][0] == step and step in ("transpose", "reshape"):
            (_, earlier), steps = steps[-1], steps[:-1]
            detail = (
                axes.permute(earlier, detail) if step == "transpose" else (earlier[0], detail[1])
            )
            if axes.is_identity(detail) if step == "transpose" else detail[0] == detail[1]:
                return replace(self, steps=steps)
        return replace(self, steps=(*steps, (step, detail)))


def mark_buffer(value: ir.Value) -> None:
    """Mark a constant as never trained, in a front end."""
    value.meta["buffer"] = True


def mark_weight(value: ir.Value, is_buffer: bool = False) -> None:
    """Mark a constant as a weight of the source. See `Training.is_declared`."""
    value.meta["declared"] = True
    if is_buffer:
        mark_buffer(value)


def is_declared(value: ir.Value) -> bool:
    """Whether a front end called `mark_weight` on the constant."""
    return "declared" in value.meta


def record(model: ir.Model) -> None:
    """Start provenance: make each node, tensor and weight its own origin."""
    for graph in model.graphs():
        for value in graph.inputs:
            value.meta["sources"] = {value.name: None}
        for name, value in graph.initializers.items():
            set_weight_origin(value, WeightOrigin(name, is_buffer="buffer" in value.meta))
    trains = training.Training.of(model).is_declared
    for node in walk(model.graph):
        label = None if (node.name or "").startswith("node_") else node.name
        noted = node.metadata_props.get(UPCAST_KEY)
        upcast = next((item for item in Upcast if item.value == noted), None)
        name = label or node.outputs[0].name or ""
        chosen = kinks.marked(node) if trains else None
        origin = NodeOrigin(name, kind(node), _scope(node), upcast, training.marks(node), chosen)
        aten = _ATEN.search(node.metadata_props.get("pkg.torch.onnx.class_hierarchy", ""))
        code = {"variable": _variable(node), "function": aten[1] if aten else ""}
        orders_ties = ANY_ORDER_KEY not in node.metadata_props
        set_node_origin(node, replace(origin, **code, orders_ties=orders_ties))  # type: ignore[arg-type]
        for value in node.outputs:
            value.meta["sources"] = {value.name: None} if value.name else {}


def _scope(node: ir.Node) -> tuple[str, ...]:
    """PyTorch's exporter lists each module's full path; others put the path in the node's name."""
    try:
        paths = ast.literal_eval(node.metadata_props["pkg.torch.onnx.name_scopes"])
        return tuple(filter(None, paths[-2].split(".")))
    except (KeyError, IndexError, AttributeError, TypeError, ValueError, SyntaxError):
        return tuple(filter(None, (node.name or "").split("/")[:-1]))


def _statement(node: ir.Node) -> list[str]:
    """The stack of `forward` calls that PyTorch's exporter kept, less the lines that return."""
    lines = node.metadata_props.get("pkg.torch.onnx.stack_trace", "").splitlines()
    while lines and lines[-1].lstrip().startswith("return "):
        del lines[-2:]
    return lines


def _variable(node: ir.Node) -> str:
    """The variable that gets the node's result, if the node is the last of an assignment."""
    lines = _statement(node)
    if not lines or (found := _ASSIGNMENT.match(lines[-1])) is None:
        return ""
    is_inner = any(_statement(reader)[: len(lines)] == lines for reader in node.successors())
    return "" if is_inner else found[1]


def node_origin(node: ir.Node) -> NodeOrigin:
    """The source node that this one was made from. By default it is the node itself."""
    return node.meta.get("origin") or NodeOrigin(node.outputs[0].name or "", kind(node), ())


def behaviour(node: ir.Node, *kinds: training.Kind) -> training.Behaviour | None:
    """The training behaviour of the source node, if it has one of these kinds."""
    return next((item for item in node_origin(node).behaviours if item.kind in kinds), None)


def kink(node: ir.Node) -> kinks.Kink | None:
    """The gradient to give where the node has no derivative. None leaves that to the target."""
    return node_origin(node).kink if is_float(node.outputs[0]) else None


def set_node_origin(node: ir.Node, origin: NodeOrigin) -> None:
    """Record the source node that this one was made from."""
    node.meta["origin"] = origin


def weight_origin(value: ir.Value) -> WeightOrigin | None:
    """The source weight of a constant, or None if a pass created the constant."""
    return value.meta.get("origin")


def is_trained(value: ir.Value | None) -> bool:
    """Whether the value is a weight that must stay a parameter."""
    return value is not None and (origin := weight_origin(value)) is not None and origin.trained


def is_whole(value: ir.Value) -> bool:
    """Whether a constant must be cut at run time, so that it stays one built weight."""
    return (origin := weight_origin(value)) is not None and origin.is_whole


def is_learned(value: ir.Value) -> bool:
    """Whether a constant is a parameter: marked so, or several floats of the source."""
    origin, tensor = weight_origin(value), value.const_value
    if origin is None or origin.is_buffer or tensor is None or not is_float(value):
        return False
    return origin.trained or (origin.is_exact and tensor.size > 1)


def is_frozen(value: ir.Value) -> bool:
    """Whether a constant is a parameter that the source does not train."""
    return (origin := weight_origin(value)) is not None and origin.is_frozen


def set_weight_origin(value: ir.Value, origin: WeightOrigin | None) -> None:
    """Record the source weight that a constant was made from."""
    value.meta["origin"] = origin


def sources(value: ir.Value) -> dict[str, Perm | None]:
    """The source tensors that the value holds: `value == source.transpose(perm)` for each."""
    return value.meta.get("sources") or {}


def inherit(new: ir.Value, old: ir.Value, perm: Perm | None = None) -> None:
    """Note that `new` is `old.transpose(perm)`."""
    held = dict(sources(new))
    for name, earlier in sources(old).items():
        total = axes.permute(earlier, perm) if earlier and perm else earlier or perm
        held.setdefault(name, None if total is None or axes.is_identity(total) else total)
    new.meta["sources"] = held


def disown(value: ir.Value) -> None:
    """Note that the value no longer holds any source tensor."""
    value.meta["sources"] = {}
