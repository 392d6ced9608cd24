"""Shows a module to `torch.export` as one that takes and returns plain tensors.

Hooks do this. A wrapper would change the names of all weights and submodules.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from irconv.core.host.patching import replaced
from irconv.frontends.pytorch.ports.binding import Arguments
from irconv.frontends.pytorch.ports.outputs import Outputs


@contextlib.contextmanager
def selecting(module: nn.Module, outputs: Outputs, given: Arguments) -> Iterator[Arguments]:
    """Inside, the module returns only these outputs. Yields `given`."""

    def select(result: Any) -> tuple[Any, ...]:  # the exporter fails on a constant number
        found = outputs.select(result)
        return tuple(torch.tensor(y) if isinstance(y, int | float) else y for y in found)

    if isinstance(module, torch.fx.GraphModule):  # the exporter runs none of its hooks
        finish = module.graph.process_outputs
        with replaced(module.graph, "process_outputs", lambda y: select(finish(y))):
            yield given
    else:
        with module.register_forward_hook(lambda _, inputs, result: select(result)):
            yield given


@contextlib.contextmanager
def flattened(
    module: nn.Module,
    outputs: Outputs,
    tensors: tuple[torch.Tensor, ...],
    arguments: Callable[[Sequence[torch.Tensor]], Arguments],
) -> Iterator[Arguments]:
    """Like `selecting`, and the module takes flat tensors, of which `arguments` makes its own."""
    own = module.forward

    def forward(*args: Any, **kwargs: Any) -> Any:  # the exporter binds to this signature
        with replaced(module, "forward", own):
            return own(*args, **kwargs)

    def unpack(_: nn.Module, flat: Any, keywords: Any) -> Arguments:
        return arguments(flat)

    with (
        replaced(module, "forward", forward),
        module.register_forward_pre_hook(unpack, prepend=True, with_kwargs=True),
        selecting(module, outputs, (tensors, {})) as given,
    ):
        yield given
