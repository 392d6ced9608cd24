"""Imports TorchScript. `export` runs the steps."""
