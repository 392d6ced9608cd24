"""Converts nothing: reads an ONNX file's weights, and writes them with the target's own library.

python floor.py MODEL.onnx torch|tf
"""

import sys
from pathlib import Path

import onnx_ir as ir


def main(source: str, target: str) -> None:
    stored = ir.load(source).graph.initializers
    arrays = {name: tensor.numpy() for name, tensor in stored.tensor_items()}
    if target == "torch":
        from safetensors.numpy import save_file

        save_file(arrays, "weights.safetensors")
    else:
        import tensorflow as tf

        graph = tf.Graph()
        with graph.as_default():
            for array in arrays.values():
                tf.constant(array)
        Path("model.pb").write_bytes(graph.as_graph_def().SerializeToString())


if __name__ == "__main__":
    main(*sys.argv[1:])
