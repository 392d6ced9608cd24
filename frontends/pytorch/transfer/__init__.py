"""A PyTorch module as the destination of `irconv transfer`."""
