"""Shared by the targets that write Python source.

`function` runs a target's lowerings, which return text (`calls`). `body` parses that (`trees`),
inlines short results and names the variables. `nesting` does so for each block. `definitions`
merges similar blocks into one class or function, with `patterns`, `variants` and `settings`.
`classes` and `source_file` lay the result out.
"""
