"""Ways to leave autograd that `torch.export` cannot trace."""

from __future__ import annotations

from torch import Tensor

from irconv.frontends.pytorch.aten.registry import expansion


@expansion(Tensor.data.__get__)  # type: ignore[attr-defined]
def data(x: Tensor) -> Tensor:
    """The tracer would lose sight of the result, and take it for a constant."""
    return x.detach()
