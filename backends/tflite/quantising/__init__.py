"""Rewrites a float program to 8-bit integers or float16 weights."""
