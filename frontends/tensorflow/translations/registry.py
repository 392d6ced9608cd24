"""The table of irconv's own translations, by the name of the TensorFlow or TFLite operator."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeVar

from irconv.frontends.tensorflow.translations.builder import Tensor

# It gets a builder and the node's inputs, and returns the node's results. None leaves the node
# to tf2onnx, and `Untranslatable` refuses it.
Translation = Callable[..., Tensor | Sequence[Tensor | None] | None]
Function = TypeVar("Function", bound=Translation)

TRANSLATIONS: dict[str, Translation] = {}


def translates(*operators: str) -> Callable[[Function], Function]:
    """Register a function as the translation of these operators."""

    def register(function: Function) -> Function:
        TRANSLATIONS.update(dict.fromkeys(operators, function))
        return function

    return register
