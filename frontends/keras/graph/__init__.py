"""Walks a model's layer graph and builds the ONNX graph."""
