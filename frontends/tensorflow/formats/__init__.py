"""Reads SavedModels, checkpoints and frozen graphs, and chooses their inputs and outputs."""
