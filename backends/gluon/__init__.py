"""The `gluon` target: the source of an MXNet `HybridBlock`, and its weights.

It imports only `irconv.backend`, as a target outside irconv would.
"""

from . import elementwise, layers, shapes  # noqa: F401  (each fills the table)
from .target import GluonTarget

TARGET = GluonTarget()
