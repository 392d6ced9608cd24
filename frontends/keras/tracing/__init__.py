"""Lowers custom layers and functions by running their code on symbolic tensors."""
