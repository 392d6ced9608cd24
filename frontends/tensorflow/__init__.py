"""TensorFlow as a source."""
