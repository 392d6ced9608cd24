"""Compares a step of training of the built files with one of the source."""
