"""Brings an imported model into the one form that the passes expect."""
