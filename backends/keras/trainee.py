"""The names of a built Keras model's weights, as `provenance.json` has them."""

from __future__ import annotations

from typing import Any

from irconv.core.names import Namespace


def stored_names(layer: Any) -> list[str]:
    """One for each of `layer.weights`. Those of the layers inside it may have one name."""
    names = Namespace()
    return [f"{layer.name}/{names.claim(variable.name)}" for variable in layer.weights]
