"""Converts a prepared TensorFlow graph to ONNX with tf2onnx."""
