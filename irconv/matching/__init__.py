"""Puts a source's weights into a model that the user wrote."""
