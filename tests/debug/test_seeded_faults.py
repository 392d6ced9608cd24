"""Twenty faults, one at a time. The seed picks the node, and verification must name it."""

import numpy as np
import pytest
from debug_sources import (
    change_constant,
    channels_last,
    cnn,
    mismatch,
    node_of,
    renamed,
    set_attribute,
    transformer,
)

import irconv


def weight(model, node, rng):
    def nudge(values):
        values.flat[rng.integers(values.size)] += 0.5

    change_constant(model, node.input[1], nudge)


def pad(model, node, rng):
    if node.op_type == "Pad":
        change_constant(model, node.input[1], lambda pads: np.negative(pads, out=pads))
    else:
        set_attribute(node, "pads", [[0, 0, 2, 2], [2, 1, 0, 1], [1, 0, 1, 2]][rng.integers(3)])


def axis(model, node, rng):
    set_attribute(node, "axis", 2)


def epsilon(model, node, rng):
    set_attribute(node, "epsilon", 1e-2)


def activation(model, node, rng):
    node.op_type = rng.choice(["Elu", "HardSwish", "Sigmoid", "Softsign"])


SITES = {
    weight: ("Conv", "MatMul"),
    pad: ("AveragePool", "Conv", "Pad"),
    axis: ("Softmax",),
    epsilon: ("BatchNormalization", "LayerNormalization"),
    activation: ("Relu", "Tanh"),
}
FAULTS = [(network, fault) for network in (cnn, transformer) for fault in SITES for _ in range(2)]


def planted(seed):
    """The source, the faulty model, and the node that differs."""
    (network, fault), rng = FAULTS[seed], np.random.default_rng(seed)
    faulty = network()
    stored = {tensor.name for tensor in faulty.graph.initializer}
    sites = [
        node.output[0]
        for node in faulty.graph.node
        if node.op_type in SITES[fault] and (fault is not weight or node.input[1] in stored)
    ]
    site = str(rng.choice(sites[seed % 2 :: 2]))  # so that no two faults are the same
    fault(faulty, node_of(faulty, site), rng)
    return network(), faulty, site


@pytest.mark.parametrize("seed", range(20))
def test_in_a_second_model(seed):
    source, faulty, site = planted(seed)
    found = mismatch(source, renamed(faulty)).divergence
    assert (found.tensor, found.operator) == (site, node_of(source, site).op_type)
    assert found.counterpart == f"{node_of(faulty, site).op_type} 'other_{site}'"


def names_the_node(found, site):
    """A convolution that took in its BatchNorm has no tensor of its own: the two are named."""
    if site.startswith("conv_a"):
        return (found.tensor, found.unseen) == (site.replace("conv_a", "norm"), [f"Conv {site!r}"])
    return found.tensor == site


@pytest.mark.parametrize("seed", range(20))
def test_in_a_fused_model_of_another_layout(seed, tmp_path):
    source, faulty, site = planted(seed)
    found = mismatch(source, channels_last(faulty, tmp_path)).divergence
    assert names_the_node(found, site)


@pytest.mark.parametrize("seed", range(0, 20, 2))
def test_in_a_built_folder(seed, tmp_path):
    source, faulty, site = planted(seed)
    irconv.build(faulty, "torch", tmp_path / "built", verify=False)
    found = mismatch(source, tmp_path / "built").divergence
    assert names_the_node(found, site)
    lines = (tmp_path / "built/model.py").read_text().splitlines()
    assert found.line_is_certain and lines[found.line - 1].strip() == found.code
