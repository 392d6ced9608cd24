"""Graph passes. Each takes a runnable ONNX model and leaves one that computes the same results."""
