"""The `keras` target: functional Keras 3 source, and the `.keras` file that it builds."""

from irconv.backends.keras import (  # noqa: F401  (each fills the table)
    control_flow,
    elementwise,
    indexing,
    layers,
    noise,
    norms,
    recurrent,
    reductions,
    shapes,
    spatial,
)
from irconv.backends.keras.target import KerasTarget

TARGET = KerasTarget()
