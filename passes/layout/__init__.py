"""Channels first or channels last, for every tensor.

`move_ports` and `channels_last` only add Transposes, where ports and operators demand a layout.
`engine` then removes as many as it can, in either direction.
"""
