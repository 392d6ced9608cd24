"""The pass that gives a graph a narrower float dtype, and its choice of what stays wide."""
