"""A decoder as onnxruntime-genai writes one."""

from helpers import parse


def decoder(element="float"):
    """Two layers, with the lengths read off the mask as onnxruntime-genai does it."""
    cache = f"{element}[N,2,P,16]"
    return parse(f"""(int64[N,L] ids, int64[N,T] mask, {cache} k0, {cache} v0, {cache} k1,
        {cache} v1) => (logits, new_k0, new_v0, new_k1, new_v1)
        <{element}[50,64] words, {element}[64,128] w0, {element}[64,128] w1, {element}[64] gain,
         {element}[400,8] cos, {element}[400,8] sin, int64[1] one = {{1}}, int64 second = {{1}}> {{
        seen = ReduceSum(mask, one)  before = Sub(seen, one)  last = Cast <to = 6> (before)
        size = Shape(mask)  length = Gather(size, second)  total = Cast <to = 6> (length)
        x = Gather(words, ids)
        qkv0 = MatMul(x, w0)
        a0, new_k0, new_v0 = com.microsoft.GroupQueryAttention
            <num_heads = 4, kv_num_heads = 2, do_rotary = 1, local_window_size = 24, scale = 0.05>
            (qkv0, "", "", k0, v0, last, total, cos, sin)
        h = com.microsoft.SkipSimplifiedLayerNormalization(a0, x, gain)
        qkv1 = MatMul(h, w1)
        logits, new_k1, new_v1 = com.microsoft.GroupQueryAttention
            <num_heads = 4, kv_num_heads = 2, softcap = 5.0, scale = 0.05>
            (qkv1, "", "", k1, v1, last, total) }}""")
