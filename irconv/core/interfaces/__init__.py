"""The abstract classes that front ends and back ends implement."""
