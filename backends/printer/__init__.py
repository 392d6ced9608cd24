"""Shared by the targets that write Python source.

`function` runs a target's lowerings, which return text (`calls`). `body` parses that (`trees`),
orders and inlines it (`scheduling`, `block_loops`), and names the variables (`variable_names`,
`roles`). `nesting` does so for each block. `definitions` merges similar blocks into one class or
function, with `patterns`, `variants` and `settings`. `classes` and `source_file` lay it out.
"""
