"""Self-attention whose keys share an offset, as the last layer of wav2vec2 has."""

import numpy as np
from graphs import Example, normal, parse

STEPS = {
    "keys": "projected = MatMul(x, wk)  k = Add(bias, projected)",
    "scores": "product = MatMul(q_heads, k_heads)  scores = Mul(product, scale)",
    "outputs": "",
    "q_and_v": "0,2,1,3",
    "k": "0,2,3,1",
}


def attention(offset=300.0, spread=1.0, opset=17, **changes):
    """`offset` is in the keys' bias and `spread` scales their weights. The input has an offset too."""
    steps = STEPS | changes
    text = """(float[2,T,64] x) => (float[2,T,64] y{outputs})
        <int64[4] split = {{0,0,2,32}}, int64[3] merge = {{0,0,64}}> {{
        q = MatMul(x, wq)  v = MatMul(x, wv)  {keys}
        q_split = Reshape(q, split)  q_heads = Transpose<perm=[{q_and_v}]>(q_split)
        k_split = Reshape(k, split)  k_heads = Transpose<perm=[{k}]>(k_split)
        v_split = Reshape(v, split)  v_heads = Transpose<perm=[{q_and_v}]>(v_split)
        {scores}  weights = Softmax(scores)  mixed = MatMul(weights, v_heads)
        joined = Transpose<perm=[{back}]>(mixed)  y = Reshape(joined, merge) }}"""
    back = ",".join(map(str, np.argsort(list(map(int, steps["q_and_v"].split(","))))))
    wq, wk, wv = (normal(64, 64, seed=seed, scale=0.125) for seed in (101, 102, 103))
    weights = {"wq": wq, "wk": wk * np.float32(spread), "wv": wv, "bias": normal(64, seed=104, scale=offset)}
    model = parse(text.format(back=back, **steps), opset, scale=0.177, **weights)
    return Example(model, lambda seed: {"x": normal(2, (32, 16, 48)[seed % 3], 64, seed=seed) + normal(64, seed=105)})
