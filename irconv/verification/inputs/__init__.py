"""Chooses the inputs of a check: ordinary ones first, then those most likely to break the model."""
