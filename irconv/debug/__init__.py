"""Finds where and why two models differ."""
