"""The models that get the faults, each with inputs such as its users would have."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import onnx
import onnx.parser

Feed = dict[str, np.ndarray]

_CNN = """(float[N,3,H,W] image) => (float[N,10] logits)
<float full = {255}, float[3,1,1] mean = {0.485, 0.456, 0.406},
 float[3,1,1] std = {0.23, 0.22, 0.22},
 float low = {0}, float high = {6}, int64[8] border = {0,0,1,1,0,0,1,1}, float[4] twice = {1,1,2,2},
 float[8,3,3,3] w1, float[8] b1, float[8] gamma, float[8] beta, float[8] mu, float[8] variance,
 float[8,1,3,3] w2, float[8] b2, float[8,8,1,1] w3, float[8] b3, float[8,8,1,1] w4, float[8] b4,
 float[8,8,3,3] w5, float[8] b5, float[8] g6, float[8] b6, float[12,8,3,3] w7, float[12] b7,
 float[10,12] w8, float[10] b8> {
  unit = Div(image, full)  centred = Sub(unit, mean)  x = Div(centred, std)
  c1 = Conv <pads = [1,1,1,1], strides = [2,2]> (x, w1, b1)
  n1 = BatchNormalization <epsilon = 0.001> (c1, gamma, beta, mu, variance)
  a1 = Clip(n1, low, high)
  p2 = Pad <mode = "reflect"> (a1, border)  c2 = Conv <group = 8> (p2, w2, b2)  a2 = HardSwish(c2)
  squeezed = GlobalAveragePool(a2)  c3 = Conv(squeezed, w3, b3)  gate = Sigmoid(c3)
  excited = Mul(a2, gate)  c4 = Conv(excited, w4, b4)  r4 = Add(c4, a1)
  m = MaxPool <kernel_shape = [3,3], strides = [2,2], pads = [1,1,1,1], ceil_mode = 0> (r4)
  c5 = Conv <pads = [2,2,2,2], dilations = [2,2]> (m, w5, b5)
  n5 = InstanceNormalization <epsilon = 0.00001> (c5, g6, b6)  a5 = LeakyRelu <alpha = 0.1> (n5)
  up = Resize <mode = "linear", coordinate_transformation_mode = "half_pixel"> (a5, "", twice)
  v = AveragePool <kernel_shape = [3,3], pads = [1,1,1,1], count_include_pad = 0> (up)
  c7 = Conv <pads = [1,1,1,1]> (v, w7, b7)  a7 = Relu(c7)
  pooled = GlobalAveragePool(a7)  flat = Flatten(pooled)  logits = Gemm <transB = 1> (flat, w8, b8)
}"""

_BLOCK = """
  n{i} = LayerNormalization <epsilon = 0.00001> (h{i}, g{i}, b{i})
  q{i} = MatMul(n{i}, wq{i})  k{i} = MatMul(n{i}, wk{i})  v{i} = MatMul(n{i}, wv{i})
  qs{i} = Reshape(q{i}, heads)  ks{i} = Reshape(k{i}, heads)  vs{i} = Reshape(v{i}, heads)
  qh{i} = Transpose <perm = [0,2,1,3]> (qs{i})  kh{i} = Transpose <perm = [0,2,3,1]> (ks{i})
  vh{i} = Transpose <perm = [0,2,1,3]> (vs{i})
  raw{i} = MatMul(qh{i}, kh{i})  s{i} = Mul(raw{i}, scale)  m{i} = Where({seen}, s{i}, hidden)
  p{i} = Softmax <axis = -1> (m{i})  mixed{i} = MatMul(p{i}, vh{i})
  t{i} = Transpose <perm = [0,2,1,3]> (mixed{i})  o{i} = Reshape(t{i}, merged)
  u{i} = MatMul(o{i}, wo{i})  r{i} = Add(h{i}, u{i})
  f{i} = LayerNormalization <epsilon = 0.00001> (r{i}, gf{i}, bf{i})
  e{i} = MatMul(f{i}, up{i})  eb{i} = Add(e{i}, bu{i})  a{i} = Gelu(eb{i})
  d{i} = MatMul(a{i}, down{i})  h{next} = Add(r{i}, d{i})"""
_BLOCK_WEIGHTS = """float[16] g{i}, float[16] b{i}, float[16] gf{i}, float[16] bf{i},
 float[16,16] wq{i}, float[16,16] wk{i}, float[16,16] wv{i}, float[16,16] wo{i},
 float[16,32] up{i}, float[32] bu{i}, float[32,16] down{i}"""
_TRANSFORMER = f"""(int64[N,L] ids, int64[N,L] mask) => (float[N,L,20] logits)
<float[5000,16] words, float[512,16] places, float[16,20] head, int64 pad = {{4999}},
 int64 zero = {{0}}, int64 one = {{1}}, int64 window = {{128}}, int64[1] axis = {{1}},
 int64[2] inner = {{1, 2}}, int64[4] heads = {{0,0,2,8}}, int64[3] merged = {{0,0,16}},
 float scale = {{0.35355}}, float hidden = {{-1e9}}, float cap = {{5}}, float floor = {{-5}},
 {_BLOCK_WEIGHTS.format(i=0)}, {_BLOCK_WEIGHTS.format(i=1)}> {{
  size = Shape(ids)  length = Gather(size, one)  steps = Range(zero, length, one)
  word = Gather(words, ids)  place = Gather(places, steps)  h0 = Add(word, place)
  column = Unsqueeze(steps, axis)  back = Sub(column, steps)
  causal = GreaterOrEqual(back, zero)  near = Less(back, window)
  is_pad = Equal(ids, pad)  is_word = Not(is_pad)  given = Cast <to = 9> (mask)
  kept = And(given, is_word)  keys = Unsqueeze(kept, inner)
  all = And(keys, causal)  local = And(all, near)
  {_BLOCK.format(i=0, next=1, seen="local")}
  {_BLOCK.format(i=1, next=2, seen="all")}
  capped = Clip(h2, floor, cap)  logits = MatMul(capped, head)
}}"""

_RECURRENT = """(float[N,T,6] signal) => (float[N,T,5] tags, float[N,8] summary)
<float zero = {0}, float limit = {20}, float least = {-20}, float eps = {0.000001},
 int64[1] last = {2}, int64[1] one = {1}, int64[1] first = {0}, int64[3] joined = {0,0,16},
 float[6,8] w0, float[8] b0, float[2,32,8] w1, float[2,32,8] r1, float[2,64] b1,
 float[1,24,16] w2, float[1,24,8] r2, float[1,48] b2, float[8,5] w3, float[5] b3> {
  clipped = Clip(signal, least, limit)
  size = Abs(signal)  peak = ReduceMax(size, last)  is_real = Greater(peak, zero)
  real = Cast <to = 1> (is_real)
  e = MatMul(clipped, w0)  eb = Add(e, b0)  a = Tanh(eb)  x = Mul(a, real)
  steps = Transpose <perm = [1,0,2]> (x)
  both = LSTM <hidden_size = 8, direction = "bidirectional"> (steps, w1, r1, b1)
  sides = Transpose <perm = [0,2,1,3]> (both)  wide = Reshape(sides, joined)
  g = GRU <hidden_size = 8, linear_before_reset = 1, direction = "forward"> (wide, w2, r2, b2)
  gs = Squeeze(g, one)  h = Transpose <perm = [1,0,2]> (gs)
  s = MatMul(h, w3)  sb = Add(s, b3)  tags = LogSoftmax <axis = -1> (sb)
  hm = Mul(h, real)  total = ReduceSum <keepdims = 0> (hm, one)
  count = ReduceSum <keepdims = 0> (real, one)  safe = Max(count, eps)  summary = Div(total, safe)
}"""


@dataclass(frozen=True)
class Subject:
    name: str
    text: str
    inputs: Callable[[np.random.Generator], Iterator[Feed]]

    def model(self) -> onnx.ModelProto:
        """With seeded weights of the size at which training starts."""
        model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> g {self.text}')
        rng = np.random.default_rng(0)
        for stated in list(model.graph.value_info):
            shape = [dim.dim_value for dim in stated.type.tensor_type.shape.dim]
            weight = _weight(stated.name, shape, rng).astype(np.float32)
            model.graph.initializer.append(onnx.numpy_helper.from_array(weight, stated.name))
        del model.graph.value_info[:]
        return model


def _weight(name: str, shape: list[int], rng: np.random.Generator) -> np.ndarray:
    if len(shape) == 1:
        is_gain = name.startswith(("g", "variance"))
        return rng.uniform(0.5, 1.5, shape) if is_gain else rng.normal(0, 0.2, shape)
    fan_in = {2: shape[0], 3: shape[-1], 4: math.prod(shape[1:])}[len(shape)]
    return rng.normal(0, 0.5 if fan_in > 100 else 1.2 / math.sqrt(fan_in), shape)


def _photographs(rng: np.random.Generator) -> Iterator[Feed]:
    """Patches of colour with grain, some of them black or white."""
    for count, height, width in [(1, 32, 32), (4, 50, 75), (2, 224, 224), (1, 301, 400)]:
        for patch in (4, 32):
            coarse = rng.uniform(-60, 315, (count, 3, height // patch + 1, width // patch + 1))
            image = coarse.repeat(patch, 2).repeat(patch, 3)[..., :height, :width]
            image = np.clip(image + rng.normal(0, 8, image.shape), 0, 255).round()
            yield {"image": image.astype(np.float32)}
    yield {"image": np.zeros((1, 3, 64, 64), np.float32)}


def _sentences(rng: np.random.Generator) -> Iterator[Feed]:
    """Padded on either side, and marked so by the mask, by the padding id, or by both."""
    for count, length in [(1, 1), (1, 7), (8, 40), (3, 200), (2, 512)]:
        for side in (1, -1):
            lengths = rng.integers(1, length + 1, (count, 1))
            kept = (np.arange(length) < lengths)[:, ::side]
            ids = rng.integers(0, 4999, (count, length))
            padded = np.where(kept, ids, 4999)
            for tokens, mask in [(padded, kept), (ids, kept), (padded, np.ones_like(kept))]:
                yield {"ids": tokens, "mask": mask.astype(np.int64)}


def _recordings(rng: np.random.Generator) -> Iterator[Feed]:
    """Quiet and loud ones, padded with zeros."""
    for count, length in [(1, 1), (4, 20), (3, 300)]:
        for level in (0.01, 1, 15):
            kept = np.arange(length) < rng.integers(1, length + 1, (count, 1))
            signal = level * rng.standard_normal((count, length, 6)) * kept[..., None]
            yield {"signal": signal.astype(np.float32)}
    yield {"signal": np.zeros((1, 5, 6), np.float32)}


SUBJECTS = (
    Subject("CNN", _CNN, _photographs),
    Subject("transformer", _TRANSFORMER, _sentences),
    Subject("recurrent", _RECURRENT, _recordings),
)
