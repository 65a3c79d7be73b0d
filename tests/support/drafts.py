"""Policies to export and report on."""

from graphs import Example, normal, parse

from precision_tuner import tune

ODD = "it's, $(touch gone) *<b>é</b>:1"


def draft(example, folder, **options):
    model, data = example.save(folder)
    return tune(model, data=data, **{"backend": "emulate", "precisions": "fp16"} | options).written[0]


def with_an_odd_name():
    proto = parse(
        """(float[N,8,64] x) => (float[N,8,64] y) {
            big = Mul(x, gain)  soft = Softsign(big)  turned = Transpose<perm=[0,2,1]>(soft)
            y = Transpose<perm=[0,2,1]>(turned) }""",
        gain=normal(64, scale=1e6),
    )
    proto.graph.node[0].name = ODD
    return Example(proto, lambda seed: {"x": normal(1 + seed, 8, 64, seed=seed)})
