"""The same source gives the same files, whatever the hash seed and whatever ran before."""

import json
import os
import subprocess
import sys

import keras
import onnx
from helpers import parse

import irconv

BLOCK = """c{0} = Conv <pads = [1,1,1,1]> ({1}, w{0})  n{0} = BatchNormalization(c{0}, g, g, g, g)
    r{0} = Relu(n{0})  t{0} = Add({1}, r{0}) """
SCRIPT = """
import irconv, json, sys
jobs = json.loads(sys.argv[1])
print(json.dumps([irconv.build(*job, "apart", verify=False).files for job in jobs]))
"""


def test_other_processes_and_later_builds_give_the_same_bytes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    weights = ", ".join(f"float[4,4,3,3] w{i}" for i in range(4))
    body = "".join(BLOCK.format(i, f"t{i - 1}" if i else "x") for i in range(4))
    text = f"(float[N,4,H,W] x) => (t3) <{weights}, float[4] g = {{1,2,3,4}}> {{ {body} }}"
    onnx.save(parse(text), "net.onnx")
    x = start = keras.Input((6, 6, 2))
    for _ in range(3):
        x = keras.layers.ReLU()(keras.layers.Conv2D(2, 3, padding="same")(x) + x)
    keras.Model(start, x).save("net.keras")
    jobs = [(name, t) for name in ("net.onnx", "net.keras") for t in ("torch", "onnx", "tf")]

    seed = "2" if os.environ.get("PYTHONHASHSEED") == "1" else "1"
    command = [sys.executable, "-c", SCRIPT, json.dumps(jobs[::-1])]
    apart = subprocess.check_output(command, env=os.environ | {"PYTHONHASHSEED": seed})
    for _ in range(2):
        here = [irconv.build(*job, "here", verify=False).files for job in jobs]
        assert here == json.loads(apart)[::-1]
