"""Imports what a module does in training, beside its inference graph.

The module is traced a second time, after `train()`. `layers`, `gradients` and `noise` turn what
they recognise into markers, which are identities in inference. `merging` joins the two traces, and
what still differs becomes an If on the mode. `importing` runs these steps.
"""
