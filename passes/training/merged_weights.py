"""Gives each layer its own weight again, where PyTorch's ONNX exporter merged equal ones.

A new model has many: every norm's gain is all ones, and so is a running variance. Left merged, they
would train as one. The TorchScript exporter leaves an Identity with the weight's name. The newer
one leaves only a uniform tensor, which is read by layers other than the one that it is named after.
"""

from __future__ import annotations

import re

import onnx_ir as ir

from irconv.core import modules, provenance, weights
from irconv.core.graph import array, is_float, kind, required, walk
from irconv.core.names import is_made_up

_STAND_IN = re.compile(r"Identity_\d+")
_CALL = re.compile(r"_\d+$")  # after a module's name, from its second call on
_LAYER = {1: "weight", 2: "bias"}
_ROLES = {
    **dict.fromkeys(("Conv", "ConvTranspose", "Gemm", "PRelu", "RMSNormalization"), _LAYER),
    **dict.fromkeys(("GroupNormalization", "InstanceNormalization", "LayerNormalization"), _LAYER),
    "BatchNormalization": {**_LAYER, 3: "running_mean", 4: "running_var"},
    "Add": {0: "bias", 1: "bias"},
    "Mul": {0: "weight", 1: "weight"},
}


def separate(model: ir.Model) -> None:
    """Copy each merged weight for the layers that owned it. Other producers' models stay as is."""
    if model.producer_name != "pytorch":
        return
    graph = model.graph
    folded = {_layers(value): value for value in graph.initializers.values()}
    for node in list(filter(_stands_for_weight, walk(graph))):
        merged, result = required(node), node.outputs[0]
        # A layer that is called twice has its weight folded twice, under two made-up names.
        key = _layers(result, merged) if is_made_up(str(result.name)) else result
        if (own := folded.get(key)) is None:
            own = folded[key] = _copy(graph, merged, str(result.name))
        provenance.inherit(own, result)
        result.replace_all_uses_with(own)
        assert node.graph is not None
        node.graph.remove(node, safe=True)
    for value in list(graph.initializers.values()):
        if len(value.uses()) > 1 and is_float(value) and not is_made_up(str(value.name)):
            _separate_readers(graph, value)


def _stands_for_weight(node: ir.Node) -> bool:
    if kind(node) != "Identity" or not _STAND_IN.fullmatch(node.name or ""):
        return False
    merged, result = node.inputs[0], node.outputs[0]
    if merged is None or not merged.is_initializer() or not is_float(merged):
        return False
    return not result.is_graph_output()


def _layers(value: ir.Value, weight: ir.Value | None = None) -> object:
    """A key made of the weight and the modules that read it, the same for each call of a module."""
    readers = (node for node in value.consumers() if not _stands_for_weight(node))
    paths = (tuple(_CALL.sub("", part) for part in modules.path(node)) for node in readers)
    return weight or value, frozenset(paths)


def _separate_readers(graph: ir.Graph, value: ir.Value) -> None:
    names = {use: name for use in value.uses() if (name := _own_name(value, *use))}
    if not names or not _is_uniform(value):
        return
    copies = {
        name: _copy(graph, value, name)
        for name in dict.fromkeys(names.values())
        if name not in graph.initializers
    }
    for (node, index), name in names.items():
        node.replace_input_with(index, copies.get(name, value))


def _own_name(value: ir.Value, node: ir.Node, index: int) -> str | None:
    """The name of this weight in the reader's module, or None if the module already owns it."""
    role, path = _ROLES.get(kind(node), {}).get(index), ".".join(modules.path(node))
    if not (role and path and "pkg.torch.onnx.name_scopes" in node.metadata_props):
        return None
    holder, _, last = str(value.name).rpartition(".")
    if not holder or f"{path}.".startswith(f"{holder}."):  # a parent may pass its weight down
        is_other_role = holder == path and last in _ROLES["BatchNormalization"].values()
        if not (is_other_role and kind(node) == "BatchNormalization" and last != role):
            return None
    return f"{path}.{role}"


def _is_uniform(value: ir.Value) -> bool:
    contents = array(value)
    return contents.size > 0 and bool((contents == contents.flat[0]).all())


def _copy(graph: ir.Graph, value: ir.Value, name: str) -> ir.Value:
    own = weights.from_array(array(value), name)
    provenance.set_weight_origin(own, provenance.WeightOrigin(name))
    graph.register_initializer(own)
    return own
