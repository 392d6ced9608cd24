"""Passes that merge neighbouring layers, so that inference is faster."""
