"""Saving a graph as an ONNX file, and running such a file."""
