"""Operators that only a plugin knows.

No runtime can run one, so its decomposition has to stand in for it in the reference as well. That
checks everything but the decomposition, which the plugin's NumPy function checks, if it has one.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx
import onnx_ir as ir

from irconv import plugins
from irconv.core import provenance
from irconv.core.builder import Builder
from irconv.core.graph import array, attributes, is_constant, kind, walk
from irconv.core.interfaces.target import Target
from irconv.core.ports import Labels
from irconv.core.rewriting import Results, attempt
from irconv.core.shapes.inference import infer_model
from irconv.passes.enter.declared import DeclaredOutputs
from irconv.passes.enter.lift import lift
from irconv.verification.result import Blame, Inconclusive, Verification

if TYPE_CHECKING:
    from irconv.verification import Verifier

MOST_ROUNDS = 32  # one definition may use another


@dataclass(frozen=True)
class _Call:
    origin: provenance.NodeOrigin
    operator: str
    operands: list[ir.Value | None]
    settings: dict[str, Any]
    results: list[ir.Value | None]


def is_unknown(node: ir.Node) -> bool:
    """Whether the operator is neither ONNX's, onnxruntime's nor irconv's."""
    return node.domain not in ("com.microsoft", "irconv") and not onnx.defs.has(
        node.op_type, node.domain
    )


def _defined(model: ir.Model) -> list[ir.Node]:
    known = plugins.current().references
    return [n for n in walk(model.graph) if kind(n) in known and is_unknown(n)] if known else []


def expand(model: ir.Model, target: Target | None = None) -> list[_Call]:
    """Decompose the plugin operators that the target lacks. They hide the shapes after them."""
    if not _defined(model):
        return []
    from irconv.passes.decompose import DECOMPOSITIONS  # slow to import, and seldom needed

    calls: list[_Call] = []

    def rule(b: Builder, node: ir.Node) -> Results | None:
        if (results := DECOMPOSITIONS.call(b, node)) is not None:
            made = [results] if isinstance(results, ir.Value) else list(results)
            calls.append(_Call(b.origin, kind(node), list(node.inputs), attributes(node), made))
        return results

    for _ in range(MOST_ROUNDS):
        count = len(calls)
        for node in _defined(model):
            is_lacking = target is None or target.objection(node) is not None
            if node.graph and is_lacking and DECOMPOSITIONS.objection(node) is None:
                with plugins.blamed(f"The decomposition of {kind(node)}"):
                    attempt(model, node, rule)
                infer_model(model)
        if len(calls) == count:
            break
    return calls


class Definitions:
    """The plugin operators in a model, and a reference graph in which they are decomposed."""

    def __init__(self, model: ir.Model) -> None:
        """`reference` is the tidy model itself, unless it has such operators."""
        self.reference, self._calls = model, []
        self.operators = sorted({kind(node) for node in _defined(model)})
        if self.operators:
            self.reference = model.clone()
            self.reference.meta.update(labels=Labels.of(model), declared=DeclaredOutputs.of(model))
            self._calls = expand(lift(self.reference, strict=False))

    def check(self, verifier: Verifier, report: Verification) -> None:
        """Run each against its NumPy function, and say what is left on trust."""
        if not self._calls or not report.input_shapes:
            return
        functions, checked = plugins.current().references, set()
        main = {value for node in self.reference.graph for value in node.outputs}
        main |= set(self.reference.graph.inputs)
        calls = [
            call
            for call in self._calls
            if functions[call.operator]
            and all(v is None or v in main or is_constant(v) for v in call.operands + call.results)
        ]
        names = {str(v.name) for call in calls for v in call.operands + call.results if v in main}
        try:
            for trial in (x for x in (verifier.trials() if calls else ()) if not x.is_hard):
                feed = verifier.reference.named(trial.feed)
                tensors = verifier.reference.tensors(trial.feed, sorted(names - set(feed))) | feed
                for call in calls:
                    if problem := self._problem(call, tensors, verifier):
                        report.status, report.at_fault = "failed", "import"
                        report.message, report.blame = problem, Blame("plugin", call.operator)
                        return
            checked = {id(call) for call in calls}
        except Inconclusive as error:
            report.notes.append(str(error))
        for operator in self.operators:
            if all(id(call) in checked for call in self._calls if call.operator == operator):
                how = "which agrees with the plugin's NumPy reference"
            elif report.framework:
                how = f"which is checked only through the outputs in {report.framework}"
            else:
                how = "which is taken on trust: nothing else could run the operator"
            report.notes.append(f"{operator} is defined by a plugin's decomposition, {how}.")

    def _problem(self, call: _Call, tensors: dict[str, Any], verifier: Verifier) -> str | None:
        def contents(value: ir.Value | None) -> Any:
            if value is None:
                return None
            return array(value) if is_constant(value) else tensors[str(value.name)]

        function = plugins.current().references[call.operator]
        assert function is not None
        with plugins.blamed(f"The NumPy reference of {call.operator}"):
            wanted = function(*map(contents, call.operands), **call.settings)
            wanted = wanted if isinstance(wanted, tuple | list) else [wanted]
            pairs = list(zip(call.results, wanted, strict=True))
        for value, want in pairs:
            name = str(value and value.name)
            pair = contents(value), np.asarray(want)
            if value and (problem := verifier.comparator.inner(name, "", *pair).problem):
                return (
                    f"The plugin's decomposition of {call.origin} differs from its NumPy "
                    f"reference in {name!r}: {problem}."
                )
        return None
