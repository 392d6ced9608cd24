"""Passes that merge neighbouring layers, so that a model for inference runs sooner."""
