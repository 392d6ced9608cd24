"""Gives shape inference what the constraints say of the free sizes, and nothing more.

    (a: [N, L], b: [N, L])      ->  (a: [N, L], b: [N_b, L_b])

Exporters give one name to sizes that differ, and no runtime checks them. So each axis gets a symbol
of its own, and no pass takes two of them to be equal unless a checked condition says so.
"""

from __future__ import annotations

import onnx_ir as ir

from irconv.core import decoding
from irconv.core.constraints import Condition, Constraints, size_axes
from irconv.core.names import Namespace
from irconv.core.shapes.assumptions import Assumptions
from irconv.core.shapes.symbols import Symbols
from irconv.core.specs import own_size_name


def separate(model: ir.Model) -> None:
    """Give each free axis its own symbol, before inference. Ports keep the source's names."""
    symbols, old = Symbols.of(model), Constraints.of(model)
    inputs = {value.name: value for value in model.graph.inputs}
    names = Namespace(axes := size_axes(model))
    new = Constraints(list(old.required), list(old.branches))  # clones share the old ones
    # The tensors of a decoder's cache keep their symbols. Its source takes only equal ones, and a
    # check for each would bury the code.
    cache = model.graph.inputs[len(decoding.TEXT_INPUTS) :] if decoding.has_cache(model) else []
    for word, (_, *others) in axes.items():
        for port, axis in others:
            if inputs[port] in cache:
                continue
            name = own_size_name(names, word, port)
            shape = list(inputs[port].shape or ())
            inputs[port].shape = ir.Shape([*shape[:axis], name, *shape[axis + 1 :]])
            symbols.declared[name] = word
            if word in old.tied:
                new.required.append(Condition.parse(f"{word} == {name}"))
            else:  # what the source needs of a word, it needs of each of its axes
                bound = (item for item in old.required if word in item.names)
                new.required += [item.substituted({word: name}) for item in bound]
    new.attach(model)
    symbols.assumptions = Assumptions(new)
