"""Passes that make a graph smaller and plainer, whatever the target."""
