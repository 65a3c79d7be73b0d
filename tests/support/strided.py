"""Attention over a sequence that strided layers have shortened, as in a speech model."""

from graphs import Example, normal, parse


def strided(length="L", stride=2, attention=True):
    mixing = "weights = Softmax(scores)" if attention else "weights = Tanh(scores)"
    proto = parse(
        f"""(float[N,8,{length}] x) => (float[N,?,64] y) {{
            pooled = MaxPool<kernel_shape=[2], strides=[{stride}]>(x)
            shorter = Conv<strides=[{stride}]>(pooled, kernel)  mixed = Conv<pads=[1,1]>(shorter, dense)
            rows = Transpose<perm=[0,2,1]>(mixed)  q = MatMul(rows, w)  scores = MatMul(q, mixed)
            {mixing}  y = MatMul(weights, rows) }}""",
        kernel=normal(64, 8, 3, scale=0.1),
        dense=normal(64, 64, 3, scale=0.07),
        w=normal(64, 64, scale=0.03),
    )
    return Example(proto, lambda seed: {"x": normal(1 + seed % 2, 8, 60 + 13 * seed, seed=seed)})
