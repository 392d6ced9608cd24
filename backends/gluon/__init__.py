"""The `gluon` target."""
