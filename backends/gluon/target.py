"""Writes the files of the `gluon` target, which needs no MXNet, and runs them in MXNet's Python."""

from __future__ import annotations

import collections
import functools
import json
import os
import re
import struct
import subprocess
import tempfile
import textwrap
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
_CLASS = """
class Model(nn.HybridBlock):{note}
    def __init__(self, **kwargs):
        super().__init__(**kwargs){members}

{forward}
"""
_NOT_HYBRID = '''
    """It reads free sizes from its tensors, so it cannot be hybridized."""
'''
_LOAD = f'''
def load(ctx=None) -> Model:
    """The model with its weights."""
    model = Model()
    model.load_parameters(str(Path(__file__).with_name("{WEIGHTS}")), ctx)
    return model
'''


class GluonTarget(b.Target):
    name = "gluon"
    layout = "first"
    table = TABLE
    checks_conditions = True
    trains = frozenset(
        {
            b.Kind.STOP_GRADIENT,
            b.Kind.SHARED_DROPOUT,
            b.Kind.BATCH_STATISTICS,
            b.Kind.FIXED_STATISTICS,
            b.Kind.FROZEN,
        }
    )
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
            raise b.UnsupportedError(f"MXNet has no scalars, and these ports are: {scalars}.")
        p = Printer(
            graph.inputs, [port.name for port in emitted.inputs], bool(model.meta.get("trainable"))
        )
        p.print_nodes(graph)
        p.body.add(f"return {', '.join([p[value] for value in graph.outputs])}")
        if p.is_trainable:
            _refuse_copies(p.weights)
        lines = [f"self.{name} = {code}" for name, code in p.members.items()]
        lines += [f"self.{key}.grad_req = 'null'" for key in p.frozen]
        parameters = [*p.parameters.values(), *["**params"] * any("." not in k for k in p.weights)]
        forward = file.function(f"def hybrid_forward(self, F, {', '.join(parameters)}):", p)
        definition = _CLASS.format(
            note=_NOT_HYBRID * bool(re.search(r"\.shape\[|\.asscalar\(|F\.array\(", forward)),
            members="".join(f"\n        {line}" for line in lines),
            forward=textwrap.indent(_checked_forward(p, checks) + forward, "    "),
        )
        file.write(folder, title, _IMPORTS, [definition, _LOAD], emitted)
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


def _checked_forward(p: Printer, checks: Sequence[b.SizeCheck]) -> str:
    """`forward` sees real arrays even after `hybridize()`, which `hybrid_forward` does not."""
    if not checks:
        return ""
    names = {x: p.parameters[p[x]] for x in p.inputs}
    lines = [check.statement(lambda x, axis: p.axis_size(names[x], axis)) for check in checks]
    listed = ", ".join(names.values())
    body = textwrap.indent("\n".join([*lines, f"return super().forward({listed})"]), "    ")
    return f"def forward(self, {listed}):\n{body}\n\n"


def _refuse_copies(weights: Mapping[str, ir.Value]) -> None:
    """Two copies of one weight would train apart."""
    learned = (w for w in weights.values() if b.is_trained(w) or b.is_learned(w))
    origins = filter(None, map(b.weight_origin, learned))
    counts = collections.Counter(o.name for o in origins if "take" not in dict(o.steps))
    if copied := [name for name, count in counts.items() if count > 1]:
        raise b.UnsupportedError(
            "The gluon target cannot keep a weight tied where its uses differ in kind or in "
            f"layout: {', '.join(map(repr, copied))}.\nBuild without --trainable, or for torch."
        )


def _save(weights: Mapping[str, ir.Value], path: Path) -> None:
    """In the format of `mxnet.nd.save`: the arrays, then their names."""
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
    """-E keeps this Python's path, which has another numpy, from MXNet's."""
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
