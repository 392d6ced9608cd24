"""Passes that recognise a layer which an exporter spelled out, and make it one node again."""
