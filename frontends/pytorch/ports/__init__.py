"""The ports of `forward`: nested inputs, Python values, and the choice of outputs."""
