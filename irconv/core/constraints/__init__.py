"""What is known about a model's free sizes: conditions, and the sizes that meet them."""

from irconv.core.constraints.conditions import Condition
from irconv.core.constraints.store import Constraints, assumed, size_axes

__all__ = ["Condition", "Constraints", "assumed", "size_axes"]
