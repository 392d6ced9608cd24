"""Imports what a model does in training, and runs training steps for verification."""
