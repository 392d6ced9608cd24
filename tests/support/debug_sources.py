"""A CNN and a transformer to plant faults in, and ways to disguise a model."""

import onnx
from helpers import parse

import irconv
from irconv import api
from irconv.backends import target
from irconv.core.onnx_io import saving
from irconv.driver.load import Importer
from irconv.options import SourceOptions
from irconv.passes import manager


def cnn(blocks=3):
    weights = ["float[8,3,3,3] stem_w", "float[8,5] head_w"]
    lines = ["h0 = Conv <pads = [1,1,1,1]> (image, stem_w)"]
    for i in range(blocks):
        weights += [f"float[8,8,3,3] wa{i}", f"float[8,8,3,3] wb{i}"]
        weights += [f"float[8] {name}{i}" for name in ("scale", "shift", "mean", "var")]
        lines += [
            f"conv_a{i} = Conv <pads = [1,1,1,1]> (h{i}, wa{i})",
            f"norm{i} = BatchNormalization <epsilon = 1e-5> "
            f"(conv_a{i}, scale{i}, shift{i}, mean{i}, var{i})",
            f"act{i} = Relu(norm{i})",
            f"conv_b{i} = Conv <pads = [1,1,1,1]> (act{i}, wb{i})",
            f"gate{i} = Softmax <axis = 1> (h{i})",
            f"gated{i} = Mul(conv_b{i}, gate{i})",
            f"sum{i} = Add(h{i}, gated{i})",
            f"pool{i} = AveragePool <kernel_shape = [3,3], pads = [1,1,1,1]> (sum{i})",
            f"h{i + 1} = Tanh(pool{i})",
        ]
    lines += [f"p = GlobalAveragePool(h{blocks})  f = Flatten(p)  logits = MatMul(f, head_w)"]
    ports = "(float[N,3,8,8] image) => (float[N,5] logits)"
    return parse(f"{ports} <{', '.join(weights)}> {{ {'  '.join(lines)} }}")


def transformer(layers=2):
    weights = ["float[50,16] table", "int64[4] heads = {0,0,4,4}", "int64[3] merged = {0,0,16}"]
    weights += ["float one = {1}", "float low = {-1e9}", "int64[2] middle = {1,2}"]
    lines = [
        "h0 = Gather(table, ids)  m = Cast <to = 1> (mask)  off = Sub(one, m)",
        "penalty = Mul(off, low)  bias = Unsqueeze(penalty, middle)",
    ]
    for i in range(layers):
        weights += [f"float[16,16] w{name}{i}" for name in ("q", "k", "v", "o", "up", "down")]
        weights += [
            f"float[16] gain{i}",
            f"float[16] offset{i}",
            f"int64[6] pads{i} = {{0,0,1,0,0,-1}}",
        ]
        lines.append(f"norm{i} = LayerNormalization <axis = -1, epsilon = 1e-5> (h{i}, gain{i})")
        for x, perm in (("q", "0,2,1,3"), ("k", "0,2,3,1"), ("v", "0,2,1,3")):
            lines.append(f"{x}{i} = MatMul(norm{i}, w{x}{i})  {x}r{i} = Reshape({x}{i}, heads)")
            lines.append(f"{x}t{i} = Transpose <perm = [{perm}]> ({x}r{i})")
        lines += [
            f"scores{i} = MatMul(qt{i}, kt{i})  masked{i} = Add(scores{i}, bias)",
            f"attention{i} = Softmax <axis = 3> (masked{i})",
            f"mixed{i} = MatMul(attention{i}, vt{i})",
            f"back{i} = Transpose <perm = [0,2,1,3]> (mixed{i})",
            f"flat{i} = Reshape(back{i}, merged)",
            f"out{i} = MatMul(flat{i}, wo{i})  mid{i} = Add(h{i}, out{i})",
            f"up{i} = MatMul(mid{i}, wup{i})  biased{i} = Add(up{i}, offset{i})",
            f"act{i} = Relu(biased{i})  shifted{i} = Pad(act{i}, pads{i})",
            f"down{i} = MatMul(shifted{i}, wdown{i})  h{i + 1} = Add(mid{i}, down{i})",
        ]
    ports = f"(int64[N,L] ids, int64[N,L] mask) => (float[N,L,16] h{layers})"
    return parse(f"{ports} <{', '.join(weights)}> {{ {'  '.join(lines)} }}")


def node_of(model, result):
    return next(node for node in model.graph.node if node.output[0] == result)


def set_attribute(node, name, value):
    (old,) = (item for item in node.attribute if item.name == name)
    old.CopyFrom(onnx.helper.make_attribute(name, value))


def change_constant(model, name, change):
    (old,) = (tensor for tensor in model.graph.initializer if tensor.name == name)
    values = onnx.numpy_helper.to_array(old).copy()
    change(values)
    old.CopyFrom(onnx.numpy_helper.from_array(values, name))


def renamed(model):
    """With no name left in common."""
    return onnx.compose.add_prefix(model, "other_")


def channels_last(model, folder):
    """As another converter might leave it: fused, channels last, and under other names."""
    graph, goal = Importer(renamed(model), SourceOptions()).graph(), manager.Goal(target("tf"))
    list(manager.run(graph, manager.plan(goal), goal))
    saving.save(graph, folder / "other.onnx")
    return folder / "other.onnx"


def mismatch(source, other, **options):
    """The report of a verification that must fail."""
    try:
        api.verify(source, other, **options)
    except irconv.VerificationError as error:
        assert error.report.status == "failed", str(error)
        return error.report
    raise AssertionError("the models were found to match")
