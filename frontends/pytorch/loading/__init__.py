"""Loads saved models, classes and their weights. Only `formats` works without PyTorch."""
