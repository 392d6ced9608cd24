"""Edits TensorFlow graphs before conversion: inlining, freezing and constant folding."""
