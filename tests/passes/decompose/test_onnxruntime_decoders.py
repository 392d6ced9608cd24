import numpy as np
import pytest
from helpers import assert_close, build, parse, run
from onnx_decoders import decoder
from primitives import check, legalised
from primitives import run as run_each

import irconv

PORTS = """float[N,L,64] q, float[N,L,32] k, float[N,L,32] v, float[N,L,128] packed,
    float[N,2,P,16] keys, float[N,2,P,16] values, int32[N] last, int32 total,
    int64[N,L] places, float[N,1,L,T] bias"""
TABLES = "<float[40,8] cos, float[40,8] sin, float[4] sinks>"
# New tokens, cached slots, all tokens, and each row's last slot.
STEPS = [
    (6, 0, 6, [5, 1]),  # prompts
    (1, 0, 1, [0]),
    (1, 6, 7, [6, 2]),
    (3, 5, 8, [7]),
    (3, 9, 3, [2, 1]),  # in a buffer
    (1, 9, 4, [3, 2]),
]


def attention(settings, operands):
    operands = operands.replace("PAST", "keys, values, last, total")
    return parse(f"""({PORTS}) => (y, new_keys, new_values) {TABLES} {{
        y, new_keys, new_values = com.microsoft.GroupQueryAttention
            <num_heads = 4, kv_num_heads = 2 {settings}> ({operands}) }}""")


def step(new, past, total, last):
    rng, batch = np.random.default_rng(0), len(last)
    shapes = {"q": (new, 64), "k": (new, 32), "v": (new, 32), "packed": (new, 128)}
    shapes |= {"keys": (2, past, 16), "values": (2, past, 16), "bias": (1, new, total)}
    feed = {name: rng.standard_normal((batch, *x), np.float32) for name, x in shapes.items()}
    feed["places"] = rng.integers(0, 30, (batch, 1)) + np.arange(new)
    return feed | {"last": np.int32(last), "total": np.array(total, np.int32)}


@pytest.mark.parametrize(
    ("settings", "operands"),
    [
        (", scale = 0.4, softcap = 0.0, local_window_size = -1", "q, k, v, PAST"),
        (", do_rotary = 1, local_window_size = 2", 'packed, "", "", PAST, cos, sin'),
        (", do_rotary = 1, rotary_interleaved = 1", "q, k, v, PAST, cos, sin, places, bias"),
        (", softcap = 1.5, local_window_size = 3", 'q, k, v, PAST, "", "", "", bias'),
        (", local_window_size = 3", 'q, k, v, PAST, "", "", "", "", sinks'),
        (", smooth_softmax = 1, causal = 0", "q, k, v, PAST"),
    ],
)
def test_grouped_attention(settings, operands):
    source, feeds = attention(settings, operands), [step(*sizes) for sizes in STEPS]
    for sizes, feed, results in zip(STEPS, feeds, run_each(legalised(source), feeds), strict=True):
        for got, want in zip(results, run(source, feed), strict=True):
            assert_close(got, want, str(sizes))


def test_a_cache_that_drops_old_tokens_is_refused(tmp_path):
    source = attention(", local_window_size = 3, sliding_window_cache = 1", "q, k, v, PAST")
    with pytest.raises(irconv.UnsupportedError, match="sliding_window_cache"):
        build(source, "onnx", tmp_path)


@pytest.mark.parametrize(
    ("shape", "places", "settings"),
    [
        ("N,M,16", "N,M", "interleaved = 0"),
        ("N,3,M,8", "1", "interleaved = 1"),
        ("N,M,24", "N,M", "num_heads = 2, rotary_embedding_dim = 8, interleaved = 1"),
    ],
)
def test_rotary_embedding(shape, places, settings):
    check(
        f"""(float[{shape}] x, int64[{places}] i, float[20,4] cos, float[20,4] sin) => (y) {{
            y = com.microsoft.RotaryEmbedding <{settings}> (x, i, cos, sin) }}""",
        "cos sin",
        i=range(9),
    )


@pytest.mark.parametrize(
    ("bits", "blocks", "zeros"), [(4, 3, ""), (4, 3, ", z"), (8, 2, ", z")], ids=str
)
def test_packed_embedding(bits, blocks, zeros):
    check(
        f"""(uint8[9,24] w, int64[N,M] i, float[9,{blocks}] s, uint8[9,2] z) => (y) {{
            y = com.microsoft.GatherBlockQuantized <bits = {bits}, block_size = 16>
                (w, i, s{zeros}) }}""",
        "w s z",
        i=range(9),
    )


def test_a_decoder_is_verified_by_decoding(tmp_path):
    found = build(decoder(), "onnx", tmp_path, verify=True).report.verification
    assert found.status == "passed"
    steps = {(*shapes["ids"], shapes["k1"][2]) for shapes in found.input_shapes}
    assert steps >= {(2, 7, 0), (2, 1, 7), (2, 1, 8), (1, 1, 0), (1, 4, 1), (1, 27, 0), (1, 3, 26)}
