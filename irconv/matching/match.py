"""Pairs the layers of two lowered models. "Ours" are the user's, and "theirs" the source's."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

import numpy as np
import onnx_ir as ir

from irconv.core import provenance
from irconv.core.errors import UnsupportedError
from irconv.core.graph import array, present
from irconv.core.interfaces.receiver import Arrays
from irconv.core.names import is_made_up
from irconv.core.wording import listed
from irconv.matching import feature_order, layers, mapping_file, pairing, regrouping, wiring
from irconv.matching.filling import Filling
from irconv.matching.layers import PORT, Layer
from irconv.matching.lowering import Lowered
from irconv.matching.tags import NONE, Tags


class Match:
    """Pairs the layers, and replaces the tags in the user's graph with the new weights."""

    def __init__(
        self,
        source: Lowered,
        user: Lowered,
        tags: Tags,
        own: Arrays,
        parameters: Collection[str],
        input_names: Sequence[str],
        mapping: Mapping[str, str],
    ) -> None:
        """`input_names` are those of the user's inputs, in the order of the source's."""
        self.source, self.user = source, user
        graph, other = user.model.graph, source.model.graph
        held = filter(provenance.is_trained, graph.initializers.values())
        names = {value: tags.names(array(value)) for value in held}
        self.read = {name for found in names.values() for name in found}  # the weights in use
        _refuse_computed(graph, names, parameters)
        ours = layers.find(graph, lambda value: names.get(value, []))
        theirs = layers.find(other, source.names)
        regrouping.unfold_norms(theirs, source.stored)
        forms = {layer.signature for layer in ours}
        self.constants = [x for x in theirs if not _may_be_weights(x, forms)]
        theirs = [layer for layer in theirs if layer not in self.constants]
        mapping_file.check_names(mapping, ours, theirs)

        feature_order.normalise(graph, ours)
        feature_order.normalise(other, theirs)
        regrouping.split_fused(ours, theirs)
        regrouping.absorb_folded_norms(ours, theirs)
        self.ours = wiring.connect(graph, ours, [user.inputs[name][1] for name in input_names])
        self.theirs = wiring.connect(other, theirs, other.inputs)
        self.pairing = pairing.pair(self.ours, self.theirs, mapping)
        mapping_file.check_followed(mapping, self.pairing)
        mapping_file.refuse_ties(self.pairing)

        self.filling = Filling(tags, own)
        for layer, partner in self.pairing.partners.items():
            if layer.kind != PORT:
                self.filling.fill(layer, partner)
        self.filling.complete_tables(source.stored)
        for name in user.variances:
            self.filling.take_root(name)
        for value in names:
            places, tagged = tags.places(array(value)), array(value)
            filled = np.where(places == NONE, tagged, self.filling.numbers[places])
            filled = np.asarray(filled, tagged.dtype, order="C")
            value.const_value = ir.tensor(filled, name=value.name)
        for name in user.variances:
            self.filling.square(name, own[name])


def _refuse_computed(
    graph: ir.Graph, names: Mapping[ir.Value, list[str]], parameters: Collection[str]
) -> None:
    operands = (value for node in layers.constant_nodes(graph) for value in present(node))
    found = (name for value in operands for name in names.get(value, ()) if name in parameters)
    if computed := dict.fromkeys(found):
        raise UnsupportedError(
            f"Your model computes with {listed(computed)} before any input meets them, as spectral "
            "normalisation does, and a transfer cannot undo that.\n"
            "Transfer into the model without it, and apply it afterwards."
        )


def _may_be_weights(layer: Layer, forms: set[tuple[object, ...]]) -> bool:
    """The source's plain constants count only where the user's model has weights of their form."""
    if layer.is_stock:
        return True
    is_literal = layer.main.array.size == 1 and all(map(is_made_up, layer.weights))
    return layer.signature in forms and not is_literal
