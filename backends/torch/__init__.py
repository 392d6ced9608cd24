"""The `torch` target: the source of an `nn.Module`, and its weights as safetensors."""

from irconv.backends.torch import (  # noqa: F401  (each fills the table)
    control_flow,
    elementwise,
    indexing,
    layers,
    norms,
    recurrent,
    reductions,
    shapes,
    spatial,
    training,
)
from irconv.backends.torch.target import TorchTarget

TARGET = TorchTarget()
