"""Reads and runs a built `model.tflite` with LiteRT alone."""

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter

CODES = {code: name for name, code in vars(schema.BuiltinOperator).items()}
TYPES = {code: name.lower() for name, code in vars(schema.TensorType).items() if name.isupper()}
LAYERS = {"CONV_2D": 0, "DEPTHWISE_CONV_2D": 0, "FULLY_CONNECTED": 0, "TRANSPOSE_CONV": 2}


def operators(folder):
    """Each operator's name, and its input tensors."""
    model = schema.ModelT.InitFromPackedBuf((folder / "model.tflite").read_bytes(), 0)
    codes = [CODES[code.builtinCode] for code in model.operatorCodes]
    return [
        (codes[item.opcodeIndex], [graph.tensors[i] for i in item.inputs])
        for graph in model.subgraphs
        for item in graph.operators
    ]


def codes(folder):
    return [code for code, _ in operators(folder)]


def layer_types(folder):
    """The type in which each layer with weights computes."""
    return [TYPES[x[LAYERS[code]].type] for code, x in operators(folder) if code in LAYERS]


def run_file(report, *arrays):
    """The outputs, with both sides in the source's layout."""
    call = Interpreter(str(report.folder / "model.tflite")).get_signature_runner()
    pairs = zip(report.inputs, arrays, strict=True)
    results = call(
        **{p.name: np.array(x.transpose(p.perm) if p.perm else x, order="C") for p, x in pairs}
    )
    found = [(results[port.name], port.perm) for port in report.outputs]
    return [y.transpose(np.argsort(perm)) if perm else y for y, perm in found]


def decibels(got, want):
    return 10 * np.log10(np.square(want).sum() / max(np.square(got - want).sum(), 1e-30))
