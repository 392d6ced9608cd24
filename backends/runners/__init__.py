"""Runs written files. It imports none of the compiler, so a child process starts sooner."""
