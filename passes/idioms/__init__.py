"""Recognises what exporters spell out."""
