"""Symbolic shapes. A shape in `value.shape` holds for every input that the model accepts."""
