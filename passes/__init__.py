"""Graph passes. Each takes an ONNX model that runs and leaves one that computes the same."""
