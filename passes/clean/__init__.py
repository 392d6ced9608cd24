"""Passes that make a graph smaller and simpler, whatever the target."""
