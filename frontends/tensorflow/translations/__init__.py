"""irconv's own translations of the operators that tf2onnx lacks or translates inexactly.

They run before tf2onnx's handlers, from a graph's outputs back to its inputs. So a translation
sees the nodes before its own as TensorFlow wrote them.
"""

from __future__ import annotations

from typing import Any

from irconv.frontends.tensorflow.translations import (  # noqa: F401
    arithmetic,
    images,
    indexing,
    lite,
    lite_recurrent,
    loops,
    noise,
    quantisation,
    scattering,
    signals,
    special,
    windows,
)
from irconv.frontends.tensorflow.translations.builder import OPSET, Builder, Tensor
from irconv.frontends.tensorflow.translations.registry import TRANSLATIONS

__all__ = ["OPSET", "TRANSLATIONS", "translate"]


def translate(graph: Any, node: Any) -> None:
    """Replace a node of one of tf2onnx's graphs, unless its translation leaves it to tf2onnx."""
    builder = Builder(graph, node)
    results = TRANSLATIONS[node.type](builder, *builder.inputs)
    if results is not None:
        builder.replace([results] if isinstance(results, Tensor) else results)
