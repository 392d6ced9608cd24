"""Small models from text, and onnxruntime as the judge of what is built from them."""

import collections
import json
import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx

import irconv
from irconv import backends

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import onnxruntime

TARGETS = ("onnx", "torch", "keras", "tf")
SIZES = ({"N": 1, "H": 8, "W": 11, "L": 5}, {"N": 3, "H": 9, "W": 6, "L": 7})


def parse(text, opset=21, positive=False):
    """A graph in ONNX's text form. A float tensor declared without values gets seeded ones.

    They are positive if that is asked for, or if its name starts with `var`.
    """
    domains = [name for name in ("acme", "own", "com.microsoft") if f"{name}." in text]
    imports = ", ".join([f'"" : {opset}', *(f'"{name}" : 1' for name in domains)])
    model = onnx.parser.parse_model(f"<ir_version: 10, opset_import: [{imports}]> main {text}")
    _fill(model.graph, positive)
    return model


def _fill(graph, positive):
    valued = {tensor.name for tensor in graph.initializer}
    for seed, info in enumerate(graph.value_info):
        if info.name not in valued:
            tensor = info.type.tensor_type
            values = np.random.default_rng(seed).normal(
                size=[d.dim_value for d in tensor.shape.dim]
            )
            values = np.abs(values) + 0.1 if positive or info.name.startswith("var") else values / 2
            element = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
            graph.initializer.append(
                onnx.numpy_helper.from_array(np.asarray(values, element), info.name)
            )
    graph.ClearField("value_info")
    for body in (item.g for node in graph.node for item in node.attribute if item.HasField("g")):
        _fill(body, positive)


def feed_for(model, sizes=SIZES[1], **given):
    """Seeded inputs. A free size that `sizes` lacks is 3."""
    rng, stored, feed = np.random.default_rng(1), {t.name for t in model.graph.initializer}, {}
    for value in model.graph.input:
        if value.name not in stored:
            tensor = value.type.tensor_type
            shape = [max(d.dim_value, 0) or sizes.get(d.dim_param, 3) for d in tensor.shape.dim]
            element = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
            values = rng.normal(size=shape) * (1 if element.kind == "f" else 20)
            values = given.get(value.name, values > 0 if element.kind == "b" else values)
            feed[value.name] = np.asarray(values).astype(element)
    return feed


def run(model, feed):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feed)


def assert_close(got, want, what=""):
    assert (got.shape, got.dtype) == (want.shape, want.dtype), what
    if want.dtype.kind != "f":
        np.testing.assert_array_equal(got, want, what)
    else:
        scale = np.abs(want[np.isfinite(want)]).max(initial=1)
        tolerance = 5e-3 if want.dtype == np.float16 else 1e-4
        np.testing.assert_allclose(got, want, rtol=0, atol=tolerance * scale, err_msg=what)


def in_source_order(array, perm):
    return array.transpose(np.argsort(perm)) if perm else array


@dataclass
class Built:
    report: irconv.Report

    @property
    def folder(self) -> Path:
        return self.report.folder

    @property
    def source(self):
        return (self.folder / "model.py").read_text()

    @property
    def provenance(self):
        return json.loads((self.folder / "provenance.json").read_text())

    @property
    def graph(self):
        return onnx.load(self.folder / "model.onnx").graph

    def operators(self):
        """How often the `onnx` or `tf` target's file uses each operator."""
        if self.report.target == "onnx":
            return collections.Counter(node.op_type for node in self.graph.node)
        import tensorflow as tf

        frozen = tf.compat.v1.GraphDef.FromString((self.folder / "model.pb").read_bytes())
        return collections.Counter(node.op for node in frozen.node)

    def runner(self, inner=()):
        """Runs the files on a feed. Gives the outputs and inner tensors, in the source's layout."""
        report, places = self.report, self.provenance["tensors"]
        names = ([port.name for port in side] for side in (report.inputs, report.outputs))
        loaded = backends.target(report.target).load(
            self.folder, *names, {n: places[n]["place"] for n in inner}
        )

        def call(feed):
            arrays = [feed[port.source_name] for port in report.inputs]
            pairs = zip(arrays, report.inputs, strict=True)
            outputs, seen = loaded([x.transpose(p.perm).copy() if p.perm else x for x, p in pairs])
            pairs = zip(outputs, report.outputs, strict=True)
            tensors = {name: in_source_order(x, places[name]["perm"]) for name, x in seen.items()}
            return [in_source_order(y, port.perm) for y, port in pairs], tensors

        return call


def build(model, target, folder, **options):
    return Built(irconv.build(model, target, Path(folder, target), **{"verify": False} | options))


def check(text, target, folder, feeds=({},), opset=21, **options):
    """Build, and require onnxruntime's results at two sizes. `feeds` fixes some inputs."""
    model = parse(text, opset) if isinstance(text, str) else text
    built = build(model, target, folder, **options)
    call = built.runner()
    for given in feeds:
        for sizes in SIZES:
            feed = feed_for(model, sizes, **given)
            for got, want in zip(call(feed)[0], run(model, feed), strict=True):
                assert_close(got, want)
    return built
