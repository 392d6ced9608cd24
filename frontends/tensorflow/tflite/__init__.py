"""Reads TFLite files, and runs them in LiteRT."""
