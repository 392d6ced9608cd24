"""Traces Python functions in TensorFlow, and merges their inference and training traces."""
