"""The `tf` target: a frozen GraphDef of plain operations."""

from irconv.backends.tf import (  # noqa: F401  (each fills the table)
    control_flow,
    elementwise,
    indexing,
    layers,
    reductions,
    shapes,
    spatial,
)
from irconv.backends.tf.target import TensorFlowTarget

TARGET = TensorFlowTarget()
