"""Writes the files of the `gluon` target, which needs no MXNet, and runs them in MXNet's Python."""

from __future__ import annotations

import ast
import collections
import functools
import json
import os
import struct
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir

from irconv import backend as b

from .printer import TABLE, Printer

PYTHON = "IRCONV_MXNET_PYTHON"
WEIGHTS = "model.params"
_TYPE_CODES = {"float32": 0, "uint8": 3, "int32": 4, "int64": 6}
_IMPORTS = {"Path": "from pathlib import Path"}, {"nn": "from mxnet.gluon import nn"}
_NOT_HYBRID = "It reads free sizes from its tensors, so it cannot be hybridized."
_EAGER_ONLY = {"shape", "asscalar", "array"}  # attributes that symbols and their `F` lack
_LOAD = f'''
def load(ctx=None) -> Model:
    """The model with its weights."""
    model = Model()
    model.load_parameters(str(Path(__file__).with_name("{WEIGHTS}")), ctx)
    return model
'''


class GluonTarget(b.Target):
    """Writes `model.py` and `model.params`, and runs them in a child process."""

    name = "gluon"
    layout = "first"
    table = TABLE
    checks_conditions = True
    trains = frozenset({b.Kind.STOP_GRADIENT, b.Kind.SHARED_DROPOUT, b.Kind.FROZEN})
    trains |= {b.Kind.BATCH_STATISTICS, b.Kind.FIXED_STATISTICS}
    dtypes = frozenset(ir.DataType.from_numpy(np.dtype(name)) for name in _TYPE_CODES)

    def objection(self, node: ir.Node) -> b.Limit | None:
        computed = (x for x in (*node.inputs, *node.outputs) if x and not b.is_constant(x))
        is_empty = any(0 in (x.shape or ()) for x in computed)
        return super().objection(node) or (b.Limit("an empty tensor") if is_empty else None)

    def check_machine(self, verify: bool) -> None:
        if verify:
            _check_python(os.environ.get(PYTHON, ""))

    def emit(self, model: ir.Model, folder: Path, title: str) -> b.Emitted:
        emitted, graph, checks = b.Emitted(*b.ports(model)), model.graph, b.size_checks(model)
        file = b.SourceFile([check.text for check in checks], b.Training.of(model).dropped)
        if not graph.inputs:
            raise b.UnsupportedError("A Gluon model needs an input, and this one has none.")
        if scalars := [port.name for port in emitted.inputs + emitted.outputs if not port.shape]:
            raise b.UnsupportedError(f"MXNet has no scalars, but got ports of rank 0: {scalars}.")
        names = [port.name for port in emitted.inputs]
        p = Printer(graph.inputs, names, bool(model.meta.get("trainable")))
        p.print_nodes(graph)
        p.body.add(f"return {', '.join([p[value] for value in graph.outputs])}")
        if p.is_trainable:
            _refuse_copies(p.weights)
        file.write(folder, title, _IMPORTS, [_model_class(p, file, checks), _LOAD], emitted)
        for key, weight in p.weights.items():
            emitted.store(key, weight)
        _save(p.weights, folder / WEIGHTS)
        return emitted

    def load(
        self,
        folder: Path,
        inputs: Sequence[str],
        outputs: Sequence[str],
        inner: Mapping[str, b.Place],
    ) -> b.Runner:
        def run(arrays: Sequence[np.ndarray]) -> tuple[list[np.ndarray], dict[str, np.ndarray]]:
            with tempfile.TemporaryFile() as exchange:  # nameless, so never left behind
                np.savez(exchange, *arrays)
                exchange.flush()
                words = [Path(__file__).with_name("child.py"), folder / "model.py"]
                places = json.dumps(list(inner.values()))
                _call(os.environ[PYTHON], words, places, [exchange.fileno()])
                exchange.seek(0)
                with np.load(exchange) as found:
                    seen = {k: found[str(i)] for i, k in enumerate(inner) if str(i) in found}
                    return [found[name] for name in found if not name.isdigit()], seen

        return run

    def usage(self, folder: Path, emitted: b.Emitted) -> str:
        return f"import model; net = model.load()  # with {str(folder)!r} on the path"


def _model_class(p: Printer, file: b.SourceFile, checks: Sequence[b.SizeCheck]) -> str:
    members = [f"self.{name} = {code}" for name, code in p.members.items()]
    members += [f"self.{key}.grad_req = 'null'" for key in p.frozen]
    model = b.ClassSource("Model", "nn.HybridBlock", [], ["**kwargs"], "super().__init__(**kwargs)")
    nodes = (node for statement in p.body.statements for node in ast.walk(statement.tree))
    attributes = (node for node in nodes if isinstance(node, ast.Attribute))
    if any(a.attr in _EAGER_ONLY and ast.unparse(a.value) != "self" for a in attributes):
        model.docstring = _NOT_HYBRID
    names = {x: p.parameters[p[x]] for x in p.inputs}
    listed = ", ".join(names.values())
    if checks:  # only `forward` sees real arrays after `hybridize()`
        lines = [check.statement(lambda x, axis: p.axis_size(names[x], axis)) for check in checks]
        lines.append(f"return super().forward({listed})")
        model.methods.append(b.suite(f"def forward(self, {listed}):", lines))
    params = ", **params" if any("." not in key for key in p.weights) else ""
    model.methods.append(file.function(f"def hybrid_forward(self, F, {listed}{params}):", p))
    model.members, model.is_annotated = members, False
    return str(model)


def _refuse_copies(weights: Mapping[str, ir.Value]) -> None:
    """Refuse a weight that is stored twice, since the copies would diverge in training."""
    learned = (w for w in weights.values() if b.is_trained(w) or b.is_learned(w))
    origins = filter(None, map(b.weight_origin, learned))
    counts = collections.Counter(o.name for o in origins if "take" not in dict(o.steps))
    if copied := [name for name, count in counts.items() if count > 1]:
        raise b.UnsupportedError(
            "The gluon target cannot keep a weight tied where its uses differ in kind or in "
            f"layout: {', '.join(map(repr, copied))}.\nBuild without --trainable, or for torch."
        )


def _save(weights: Mapping[str, ir.Value], path: Path) -> None:
    """Write the format of `mxnet.nd.save`: the arrays, then their names."""
    with path.open("wb") as file:
        file.write(struct.pack("<3Q", 0x112, 0, len(weights)))
        for weight in weights.values():
            x = np.ascontiguousarray(b.array(weight))  # of rank 1 at least
            fields = 0xF993FAC9, 0, x.ndim, *x.shape, 1, 0, _TYPE_CODES[x.dtype.name]
            file.write(struct.pack(f"<IiI{x.ndim}q3i", *fields) + x.tobytes())
        file.write(struct.pack("<Q", len(weights)))
        file.writelines(struct.pack("<Q", len(key)) + key.encode() for key in weights)


def _call(
    python: str, words: Sequence[str | Path], given: str = "", files: Sequence[int] = ()
) -> None:
    """Run MXNet's Python. -E hides our PYTHONPATH, which may have an incompatible NumPy."""
    lifeline, held = os.pipe()  # it closes however this process ends
    passed = [*files, lifeline]
    command = [python, "-E", "-B", *words, *map(str, passed)]
    try:
        done = subprocess.run(
            command, input=given, capture_output=True, text=True, check=False, pass_fds=passed
        )
    finally:
        os.close(lifeline)
        os.close(held)
    if done.returncode:
        raise RuntimeError(done.stderr.strip().rpartition("\n")[2] or f"status {done.returncode}")


@functools.cache
def _check_python(python: str) -> None:
    advice = (
        "MXNet needs an environment of its own: pip install mxnet==1.9.1 numpy==1.23.5\n"
        f"Set {PYTHON} to its Python. Or build unchecked, with --no-verify."
    )
    if not python:
        raise b.SetupError(f"Verifying a Gluon model needs MXNet.\n{advice}")
    try:
        _call(python, ["-c", "import mxnet"])
    except (OSError, RuntimeError) as error:
        raise b.SetupError(f"{python} cannot import MXNet: {error}\n{advice}") from error
