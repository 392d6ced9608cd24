"""Reads Keras's files, and refuses those that could run code or do not fit their model."""
