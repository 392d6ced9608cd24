"""Marks a stored graph's stopped gradients and non-trainable variables."""

from __future__ import annotations

from collections.abc import Collection

import onnx_ir as ir
from google.protobuf.message import DecodeError
from tensorflow.core.framework.variable_pb2 import VariableDef

from irconv.core import provenance, training
from irconv.core.training import Behaviour, Kind
from irconv.frontends.tensorflow.body import Body, node_name
from irconv.frontends.tensorflow.formats import weights
from irconv.frontends.tensorflow.formats.loading import StoredModel
from irconv.frontends.tensorflow.graph import gradients


def mark(model: ir.Model, body: Body, stored: StoredModel, variables: Collection[str]) -> None:
    """Add the training marks to `model`, which was converted from `body`."""
    for node in gradients.stops(body, model)[0]:
        training.mark(node, Behaviour(Kind.STOP_GRADIENT, str(node.name)))
    untrained = _untrained(stored, variables)
    if len(untrained) == len(variables):  # an export for serving that does not say
        return
    for name in untrained & set(model.graph.initializers):
        value = model.graph.initializers[name]
        is_read = any(node.op_type == "BatchNormalization" and i > 2 for node, i in value.uses())
        if is_read or name.rpartition("/")[2].startswith("moving_"):
            provenance.mark_buffer(value)
        else:
            training.mark(value, Behaviour(Kind.FROZEN, name.rpartition("/")[0] or name))


def _untrained(stored: StoredModel, variables: Collection[str]) -> set[str]:
    """The non-trainable variables, from TensorFlow 1's collection or TensorFlow 2's flags."""
    if (meta := stored.meta) is None or (saved := stored.saved) is None:
        return set()
    if not (objects := meta.object_graph_def.nodes):
        listed = meta.collection_def.get("trainable_variables")
        try:
            found = [VariableDef.FromString(x) for x in (listed.bytes_list.value if listed else ())]
        except DecodeError:
            return set()
        return set(variables) - {node_name(item.variable_name) for item in found}
    places = weights.objects_of(stored.body(), saved)
    flags = {i: x.variable.trainable for i, x in enumerate(objects) if x.HasField("variable")}
    return {name for name in variables if not flags.get(places.get(name, -1), True)}
