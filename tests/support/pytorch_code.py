"""Builds a module from a `forward`, and compares the files with PyTorch on given inputs."""

import copy

import helpers
import numpy as np
import torch
from torch.utils import _pytree as pytree


def normal(*shape, scale=1.0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))) * scale


def check(source, inputs, feeds, folder, target="torch", within=1e-4, **options):
    """`inputs` are the specs, joined by spaces. Each feed is a tuple of tensors."""
    built = helpers.build(source.eval(), target, folder, inputs=inputs.split(), **options)
    run, names = built.runner(), [port.source_name for port in built.report.inputs]
    source = copy.deepcopy(source)
    for feed in feeds:
        got = run({name: x.numpy() for name, x in zip(names, feed, strict=True)})[0]
        with torch.no_grad():
            expected = pytree.tree_leaves(source(*(x.clone() for x in feed)))
        for mine, own in zip(got, expected, strict=True):
            assert mine.shape == own.shape
            limit = within * own.abs().max().item() if own.numel() else 0
            np.testing.assert_allclose(mine, own.numpy(), rtol=0, atol=limit)
    return built
