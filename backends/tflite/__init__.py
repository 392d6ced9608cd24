"""The `tflite` target: a flatbuffer of LiteRT's built-in operators."""

from irconv.backends.tflite import (  # noqa: F401  (each fills the table)
    control_flow,
    elementwise,
    functions,
    indexing,
    integers,
    layers,
    reductions,
    shapes,
    spatial,
)
from irconv.backends.tflite.target import LiteTarget

TARGET = LiteTarget()
