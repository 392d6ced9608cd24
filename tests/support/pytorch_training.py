"""Small PyTorch sources, and ways to see how they train after their import."""

import copy
import importlib.util

import onnx_ir as ir
import torch
from torch import nn

import irconv
from irconv.core import training
from irconv.core.graph import walk
from irconv.core.interfaces.source import Reading
from irconv.core.training import Training
from irconv.frontends import identify


def net(forward, **parts):
    """A module named Net, which has two linear layers unless it is given other parts."""
    torch.manual_seed(0)
    module = type("Net", (nn.Module,), {"forward": forward})()
    for name, part in (parts or {"a": nn.Linear(4, 4), "b": nn.Linear(4, 4)}).items():
        setattr(module, name, part)
    return module


def chain(*layers):
    """A module named Net that runs the layers, as `layers.0` and so on."""
    return net(lambda self, x: self.layers(x), layers=nn.Sequential(*layers))


def lowered(source, spec="x:Nx4", **options):
    """The front end's graph, and its notes."""
    reading = Reading(inputs=[spec], trainable=True, training=True, **options)
    model = (found := identify(source, reading)).lower()
    return model, found.notes


def behaviours(model):
    """Those on nodes, with each plain Dropout as its rate."""
    found = []
    for node in walk(model.graph):
        found += [(x.kind, x.owner, dict(x.settings)) for x in training.marks(node)]
        if node.op_type == "Dropout" and len(node.inputs) == 2:
            found.append(round(float(ir.convenience.get_const_tensor(node.inputs[1]).numpy()), 6))
    return found


def others(model):
    """What no target can express, by its owner."""
    return {item.owner: item.description for item in Training.of(model).behaviours}


def built(source, folder, spec="x:Nx4", **options):
    irconv.build(source, "torch", folder, inputs=[spec], trainable=True, verify=False, **options)
    place = importlib.util.spec_from_file_location("model", folder / "model.py")
    place.loader.exec_module(code := importlib.util.module_from_spec(place))
    return code.load()


def trained(module, x):
    """The outputs, gradients and state after two calls in training, and the output in inference."""
    x = x.clone().requires_grad_(x.is_floating_point())
    module.train()
    for _ in range(2):
        module.zero_grad()
        x.grad = None
        (y := module(x * 1)).sin().sum().backward()
    weights = {**dict(module.named_parameters()), "input": x}
    slopes = {k: torch.zeros_like(w) if w.grad is None else w.grad for k, w in weights.items()}
    flags = {name: weight.requires_grad for name, weight in weights.items()}
    state = copy.deepcopy(dict(module.state_dict()))
    with torch.no_grad():
        return y, slopes, flags, state, module.eval()(x * 1)


def assert_trains_alike(source, folder, x=None, spec="x:Nx4", like=None, **options):
    x = torch.randn(5, 4, generator=torch.Generator().manual_seed(1)) if x is None else x
    got = trained(built(source, folder, spec, **options), x)
    torch.testing.assert_close(got, trained(like or source, x), rtol=1e-4, atol=1e-5)
