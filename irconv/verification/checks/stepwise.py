"""Compares a 16-bit build step by step, where the noise at its outputs could hide a fault.

Rounding errors add up over the layers, and so does the tolerance of an output. Here each operator
of the reference reads the built model's tensors, so its result holds the noise of one step only.
"""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import onnx_ir as ir

from irconv.core import dtypes
from irconv.core.names import Namespace
from irconv.verification import graph_files, metrics
from irconv.verification.built import BuiltFiles
from irconv.verification.comparator import Mismatch, plain
from irconv.verification.context import Context
from irconv.verification.graph_runtime import Program, Tensors
from irconv.verification.inputs.trials import Trial, is_floats
from irconv.verification.result import Comparison, Inconclusive
from irconv.verification.rounding import Rounding
from irconv.verification.workers import ChildError, first_line

ROLE = "result of one step from equal operands"
METHOD = "each inner tensor is also compared from equal operands"


def steps_match(context: Context) -> None:
    """Runs only if some output needed more than the usual tolerance."""
    report, analysis, trial = context.report, context.comparator.analysis, context.trials[0]
    is_noisy = any((item.tolerance or 0) > dtypes.HALF_TOLERANCE for item in report.tensors)
    if not (is_noisy and analysis.half and isinstance(context.runner, BuiltFiles)):
        return
    if context.comparator.tolerance is not None or analysis.drawn or analysis.quantised:
        return
    try:
        items = _compare(context, trial)
    except (ChildError, Inconclusive) as error:
        return context.note(f"The inner tensors could not be compared: {first_line(error)}")
    if items is None:
        return context.note(f"The {context.runner.noun} has no inner tensors to compare.")
    report.method = f"{report.method}; {METHOD}"
    # A `Mismatch` that is left is one where rounding decides.
    if fault := next((x for x in items if x.problem and not isinstance(x, Mismatch)), None):
        report.tensors.append(plain(fault))
        raise context.mismatch(context.runner.noun, "the source", trial, fault, "build")


def _compare(context: Context, trial: Trial) -> list[Comparison] | None:
    """The tensors that are off by more than one rounding, in the graph's order."""
    reference, runner, analysis = context.reference, context.runner, context.comparator.analysis
    model = graph_files.load(reference.path)
    made = (str(value.name) for node in model.graph for value in node.outputs)
    if not (names := [name for name in made if name in analysis.half and runner.has_tensor(name)]):
        return None
    runner.load(names)
    got, own = runner.run(trial.feed).inner, reference.tensors(trial.feed, names)
    built = {
        name: np.asarray(got[name], own[name].dtype, order="C")
        for name in names
        if isinstance(own[name], np.ndarray) and np.shape(got.get(name, ())) == own[name].shape
        if name in got
    }
    path = reference.path.with_name("stepwise.onnx")
    forced = _force(model, built, path)
    want = reference.runtime.run(Program(path, list(built)), reference.named(trial.feed) | forced)
    tolerance = max(dtypes.HALF_TOLERANCE, 2 * dtypes.epsilon(analysis.half_dtype))
    doubted = [
        Mismatch(name, ROLE, error, tolerance, "it differs", "values", x, want[name])
        for name, x in built.items()
        if is_floats(x) and x.shape == want[name].shape
        if (error := metrics.noise_ratio(x, want[name])) > tolerance
    ]
    return Rounding(reference, path).with_half_noise(trial, doubted, forced)


def _force(model: ir.Model, built: Mapping[str, np.ndarray], path: Path) -> Tensors:
    """Save the graph with a new input for each tensor's readers, and return those inputs."""
    values = ir.convenience.create_value_mapping(model.graph)
    taken, forced = Namespace(values), {}
    for name, array in built.items():
        element = ir.TensorType(ir.DataType.from_numpy(array.dtype))
        stand_in = ir.Value(name=taken.claim(f"{name}_built"), type=element)
        model.graph.inputs.append(stand_in)
        for reader, index in list(values[name].uses()):
            reader.replace_input_with(index, stand_in)
        forced[str(stand_in.name)] = array
    ir.save(model, path)
    return forced
