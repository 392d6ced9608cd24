"""Passes that keep a trainable build training as its source does."""
