"""Hugging Face folders and live `transformers` models as sources."""
