"""Captures a module as a `torch.export` program."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn
from torch.export import Dim, ExportedProgram
from torch.export.graph_signature import InputKind, TensorArgument

from irconv.core.errors import SourceError
from irconv.core.host.patching import replaced
from irconv.frontends.pytorch import eager
from irconv.frontends.pytorch.aten.lowering import ExpansionMode
from irconv.frontends.pytorch.calls import Call, Sizes, Tensors
from irconv.frontends.pytorch.failures import refusing
from irconv.frontends.pytorch.loops.routing import CannotAlwaysRun, RoutingMode
from irconv.frontends.pytorch.sizes import repeats, reshapes
from irconv.frontends.pytorch.tracing import detection, packing, paths, upcasts


def capture(module: nn.Module, call: Call, examples: Tensors, pinned: Sizes) -> ExportedProgram:
    """Trace the module on these inputs, without changing it. Sizes in `pinned` are held fixed."""
    with contextlib.suppress(CannotAlwaysRun):
        try:
            return _export(module, call, examples, pinned, RoutingMode().tracing())
        except SourceError as error:
            if not paths.are_needed(error):
                raise
        modes = RoutingMode().tracing(), paths.exploring(module)
        return _export(module, call, examples, pinned, *modes)
    return _export(module, call, examples, pinned, paths.exploring(module))


def _export(
    module: nn.Module,
    call: Call,
    examples: Tensors,
    pinned: Sizes,
    *branching: contextlib.AbstractContextManager[None],
) -> ExportedProgram:
    free: Any = torch.export.ShapesCollection()
    for name, shape in call.shapes.items():
        axes = (axis for axis, d in enumerate(shape) if isinstance(d, str) and d not in pinned)
        free[examples[name]] = dict.fromkeys(axes, Dim.AUTO)
    advice = (
        "torch.export must be able to trace forward. If it turns a tensor into Python numbers, "
        "save the model with torch.jit.script and give that file."
    )
    with (
        refusing("PyTorch cannot export the model", advice),
        # As torch.onnx.export has it: a free size may be 1.
        torch.fx.experimental._config.patch(backed_size_oblivious=True),  # type: ignore[attr-defined]
        packing.tracing(module),
        detection.tracing(),
        _without_idle_casts(),
        ExpansionMode(),
        upcasts.UpcastMode(),
        repeats.RepeatMode().tracing(),
        _entered(branching),
        call.exporting(module, examples) as (placed, named),
    ):
        snapshot = eager.Snapshot(module)
        try:
            program = torch.export.export(module, placed, named, dynamic_shapes=free, strict=False)
        finally:
            snapshot.restore()
    reshapes.settle(program)
    return program


def _without_idle_casts() -> contextlib.AbstractContextManager[None]:
    """PyTorch cannot trace `self.layer.to(dtype)`, even if the layer has that dtype already."""
    stock = nn.Module._apply

    def apply(layer: nn.Module, cast: Any, recurse: bool = True) -> Any:
        pairs = ((x, cast(x)) for x in (*layer.parameters(), *layer.buffers()))
        is_idle = all((x.dtype, x.device) == (y.dtype, y.device) for x, y in pairs)
        return layer if is_idle else stock(layer, cast, recurse)

    return replaced(nn.Module, "_apply", apply)


@contextlib.contextmanager
def _entered(modes: Iterable[contextlib.AbstractContextManager[None]]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for mode in modes:
            stack.enter_context(mode)
        yield


def user_inputs(program: ExportedProgram) -> list[Any]:
    """The arguments of `forward`, flattened. Some may be Python constants."""
    return [s.arg for s in program.graph_signature.input_specs if s.kind is InputKind.USER_INPUT]


def inputs(program: ExportedProgram) -> dict[str, torch.Tensor]:
    """The fake tensors that the program was traced on, by input name."""
    nodes = {node.name: node for node in program.graph.find_nodes(op="placeholder")}
    names = (arg.name for arg in user_inputs(program) if isinstance(arg, TensorArgument))
    return {name: nodes[name].meta["val"] for name in names}
