"""A nested model stays one attribute, and branches and loops have blocks too."""

import keras
import numpy as np
import pytest
from helpers import build, check
from keras import layers

from irconv.backends.runners import model_file


def with_backbone():
    keras.utils.set_random_seed(0)
    steps = [layers.Conv2D(4, 3), layers.BatchNormalization(), layers.ReLU(), layers.Conv2D(5, 3)]
    backbone = keras.Sequential([keras.Input((8, 8, 3)), *steps], name="backbone")
    head = [layers.GlobalAveragePooling2D(), layers.Dense(2, name="head")]
    return keras.Sequential([keras.Input((8, 8, 3), name="image"), backbone, *head])


@pytest.mark.parametrize("trainable", [False, True])
@pytest.mark.parametrize("target", ["torch", "keras"])
def test_a_backbone_can_be_frozen(target, trainable, tmp_path):
    source, x = with_backbone(), np.random.default_rng(0).normal(size=(2, 8, 8, 3)).astype("f")
    built = build(source, target, tmp_path, trainable=trainable, verify=True)
    np.testing.assert_allclose(built.runner()({"image": x})[0][0], source(x), atol=1e-5)
    net = model_file.run(built.folder).load()
    if target == "torch":
        net.backbone.requires_grad_(False)
        left = [tuple(weight.shape) for weight in net.parameters() if weight.requires_grad]
    else:
        net.get_layer("backbone").trainable = False
        left = [tuple(weight.shape)[::-1] for weight in net.trainable_weights]
    assert left == [(2, 5), (2,)]


def residual_steps(prefix, start, count=4):
    """The nodes of a row of blocks that ends in `<prefix><count>`, and their weights."""
    nodes, weights = [f"{prefix}0 = Neg({start})"], []
    for index in range(count):
        x, y = f"{prefix}{index}", f"{prefix}{index + 1}"
        weights += [f"float[4, 6] {x}_up", f"float[6, 4] {x}_down"]
        nodes += [f"{x}_a = MatMul({x}, {x}_up) {x}_b = Tanh({x}_a)"]
        nodes += [f"{x}_c = MatMul({x}_b, {x}_down) {y} = Add({x}, {x}_c)"]
    return " ".join(nodes), weights


@pytest.mark.parametrize("target", ["torch", "keras"])
def test_blocks_in_a_branch_and_in_a_loop(target, tmp_path):
    (main, a), (branch, b) = residual_steps("m", "x"), residual_steps("b", "m4")
    body, c = residual_steps("s", "state")
    text = f"""(float[N, 4] x, bool flag) => (float[N, 4] y)
    <int64 trips = {{2}}, {", ".join([*a, *b, *c])}> {{
        {main}
        chosen = If(flag) <
            then_branch = yes () => (float[N, 4] b4) {{ {branch} }},
            else_branch = no () => (float[N, 4] same) {{ same = Identity(m4) }}>
        y = Loop(trips, , chosen) <body = step (int64 i, bool go, float[N, 4] state)
            => (bool on, float[N, 4] s4) {{ on = Identity(go) {body} }}>
    }}"""
    built = check(text, target, tmp_path, [{"flag": True}, {"flag": False}], verify=True)
    assert built.source.count("nn.Linear(" if target == "torch" else "layers.Dense(") <= 6
