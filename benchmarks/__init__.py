"""How fast irconv converts, and how fast its results run. docs/speed.md gives the method."""
