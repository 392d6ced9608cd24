"""Writes a small classifier with random weights: python train.py SEED FILE"""

import sys

import numpy as np
import onnx

GRAPH = """
<ir_version: 10, opset_import: ["": 21]>
classifier (float[N, 8] features) => (float[N, 3] scores) {
    logits = MatMul(features, weight)
    scores = Softmax(logits)
}
"""

if __name__ == "__main__":
    seed, file = sys.argv[1:]
    weight = np.random.default_rng(int(seed)).normal(size=(8, 3)).astype(np.float32)
    model = onnx.parser.parse_model(GRAPH)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weight, "weight"))
    onnx.save(model, file)
