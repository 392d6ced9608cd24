"""Keeps a Python loop over a free size, such as `for t in range(x.shape[1])`, as a loop.

`torch.export` would unroll it, and so fix the size. Instead `ranges` runs two iterations on unknown
indices, and `rolling` makes one loop of them if they do the same. `syntax` and `variables` make
sure that no plain Python value tells the iterations apart.

`routing` traces another kind of loop: one over experts, which skips those that got no token.
"""
