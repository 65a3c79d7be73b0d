"""Parts of a speech model: attention after strided layers, and a convolution that embeds positions."""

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


def long_kernel(length=64, group=2, options="pads=[32,32]", bias=", bias", opset=17):
    proto = parse(
        f"""(float[N,32,L] x) => (float[N,64,?] y) {{
            mixed = Conv<group={group}, {options}>(x, kernel{bias})  y = Tanh(mixed) }}""",
        opset,
        kernel=normal(64, 32 // group, length, scale=0.02),
        **{"bias": normal(64, scale=0.1)} if bias else {},
    )
    return Example(proto, lambda seed: {"x": normal(1 + seed % 2, 32, 160 + 13 * seed, seed=seed)})
