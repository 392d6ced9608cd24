"""The commands from end to end. It alone joins front ends, passes, back ends and the tools."""
