"""Turns TorchScript into ONNX, like any other module where `torch.export` can trace it.

PyTorch's older exporter takes the rest, since it keeps branches and loops. It has translations of
its own, so a script is refused if it needs one of those that are inexact.
"""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import onnx
import onnx_ir as ir
import torch
from torch.onnx import symbolic_helper
from torch.onnx._internal.torchscript_exporter import symbolic_opset10

from irconv.core.constraints import Constraints
from irconv.core.errors import SourceError, UsageError
from irconv.frontends.pytorch.aten.lowering import resolve_cast_likes
from irconv.frontends.pytorch.calls import Call, Shape, Sizes, Tensors
from irconv.frontends.pytorch.failures import cause, refusing
from irconv.frontends.pytorch.torchscript import inexact_ops, interpreter
from irconv.frontends.pytorch.tracing import convert

OPSET = 20  # the newest that the older exporter writes


class Converted(NamedTuple):
    """The ONNX graph of a script."""

    model: ir.Model
    shapes: dict[str, Shape]  # of the inputs that the graph has kept
    traced: convert.Translation | None = None  # None if the older exporter took it


class _TensorsOnly(torch.nn.Module):
    """A wrapper whose trace fixes the non-tensor arguments and keeps the script's control flow."""

    def __init__(self, script: torch.jit.ScriptModule, call: Call) -> None:
        super().__init__()
        self.script, self._call = script, call

    def forward(self, *tensors: torch.Tensor) -> Any:
        placed, _ = self._call.arguments(dict(zip(self._call.shapes, tensors, strict=True)))
        return self._call.outputs.select(self.script(*placed))


def to_onnx(
    script: torch.jit.ScriptModule, call: Call, at: Sizes, constraints: Constraints
) -> Converted:
    """Trace the script with `torch.export`, and fall back on the older exporter."""
    try:
        with refusing("PyTorch cannot read the TorchScript model"):
            module = interpreter.to_module(script)
        traced = convert.module_to_onnx(module, call, at, constraints, convert.Tracer())
        return Converted(traced.model, call.shapes, traced)
    except (SourceError, UsageError) as error:
        failure = error
    untraced = f"The TorchScript model cannot be traced: {cause(failure).partition(': ')[2]}"
    try:
        model = _with_control_flow(script, call, call.examples(at))
    except SourceError as error:
        is_usage = isinstance(failure, UsageError)  # then it says which sizes can be traced
        raise failure if is_usage else SourceError(f"{untraced}\n{error}") from error
    if not (inexact := inexact_ops.inexact_operators(script, model)):
        return Converted(model, {str(x.name): call.shapes[str(x.name)] for x in model.graph.inputs})
    if isinstance(failure, UsageError):
        raise failure
    raise SourceError(
        f"{untraced}\nThe exporter that keeps control flow is inexact for {', '.join(inexact)}.\n"
        "Write that with other operators, or move the branches and loops out of the model."
    )


def _with_control_flow(module: torch.jit.ScriptModule, call: Call, examples: Tensors) -> ir.Model:
    tensors = tuple(examples[name] for name in call.shapes)
    free = {
        name: {i: d or f"{name}_{i}" for i, d in enumerate(shape) if not isinstance(d, int)}
        for name, shape in call.shapes.items()
    }
    has_paths = call.is_nested or bool(call.outputs.paths)
    is_wrapped = has_paths or len(tensors) < len(call.signature.parameters)
    with (
        tempfile.TemporaryDirectory(prefix="irconv-") as folder,  # past 2 GB it needs files
        _own_symbolics(),
        refusing("PyTorch cannot export the TorchScript model to ONNX"),
    ):
        if is_wrapped:
            module = torch.jit.trace(_TensorsOnly(module, call).eval(), tensors, check_trace=False)
        torch.onnx.export(
            module,
            tensors,
            path := str(Path(folder, "model.onnx")),
            dynamo=False,
            opset_version=OPSET,
            input_names=list(call.shapes),
            dynamic_axes=free,
            do_constant_folding=False,  # which would fold BatchNorm
            keep_initializers_as_inputs=True,  # or weights of equal value are merged
        )
        model = ir.from_proto(onnx.load(path))
    for value in [value for value in model.graph.inputs if value.is_initializer()]:
        model.graph.inputs.remove(value)
        if is_wrapped:
            value.name = str(value.name).removeprefix("script.")
    resolve_cast_likes(model)
    return model


@contextlib.contextmanager
def _own_symbolics() -> Iterator[None]:
    """Override the older exporter, which drops an inactive dropout and rounds `//` toward zero."""

    @symbolic_helper.parse_args("v", "f", "b")
    def dropout(g: Any, x: Any, rate: float, train: bool) -> Any:
        if not train and not 0 < rate < 1:
            return x
        settings = [g.op("Constant", value_t=torch.tensor(item)) for item in (rate, train)]
        return g.op("Dropout", x, *settings[: 1 + train], outputs=2)[0]

    symbolics = {"aten::dropout": dropout, "aten::floor_divide": symbolic_opset10._floor_divide}
    for name, symbolic in symbolics.items():
        torch.onnx.register_custom_op_symbolic(name, symbolic, OPSET)
    try:
        yield
    finally:
        for name in symbolics:
            torch.onnx.unregister_custom_op_symbolic(name, OPSET)
