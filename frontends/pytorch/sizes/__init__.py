"""Finds the input sizes at which a trace is valid, from the guards that PyTorch recorded."""
