"""From a model as its source wrote it to the one form that passes know."""
