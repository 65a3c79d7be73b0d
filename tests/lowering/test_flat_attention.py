"""Builder constraints get a pinned attention core with one batch axis."""

import numpy as np
import onnx
import pytest
from graphs import evaluate, load, normal, parse

from precision_tuner.formats.plan import Plan
from precision_tuner.lowering.constrained import constrained_graph
from precision_tuner.rewrites.split_factors import SPLIT_FACTORS

CORE = frozenset({"raw", "scaled", "scores", "weights", "mixed"})
SHAPES = {"q": (2, 3, 4, 8), "k": (2, 3, 5, 8), "v": (2, 3, 5, 6), "mask": (2, 1, 1, 5)}
STEPS = {
    "queries": "Mul(signed, half)",
    "relative": "Neg(half)",
    "scores": "Add(scaled, bias)",
    "weights": "Softmax(scores)",
    "y": "Transpose<perm=[0,2,1,3]>(mixed)",
}


def lowered(folder, pinned=CORE, outputs="", rewrites=frozenset(), fixed=(), **changes):
    """The rank of the scores, and the pins. The results must stay as they are."""
    shapes, steps = ({key: changes.get(key, value) for key, value in part.items()} for part in (SHAPES, STEPS))
    dims = {name: map(str, shape) if name in fixed else "?" * len(shape) for name, shape in shapes.items()}
    inputs = ", ".join(f"float[{','.join(sizes)}] {name}" for name, sizes in dims.items())
    proto = parse(
        f"""({inputs}) => (float[?,?,?,?] y {outputs}) <float half = {{0.5}}, int64 two = {{2}}> {{
            signed = Neg(q)  queries = {steps["queries"]}  turned = Transpose<perm=[0,1,3,2]>(k)  values = Neg(v)
            bias = Neg(mask)  raw = MatMul(queries, turned)  relative = {steps["relative"]}
            scaled = Mul(raw, half)  scores = {steps["scores"]}
            weights = {steps["weights"]}  mixed = MatMul(weights, values)  y = {steps["y"]} }}""",
        w=normal(6, 6),
    )
    graph, plan = constrained_graph(
        load(onnx.shape_inference.infer_shapes(proto), folder), Plan("fp16", pinned, rewrites=rewrites)
    )
    exposed = onnx.load(graph.path)
    exposed.graph.output.add(name=(raw := graph.nodes["raw"].output[0]))
    sample = {name: normal(*shape, seed=seed) for seed, (name, shape) in enumerate(shapes.items())}
    results = evaluate(exposed, sample)
    for name, expected in evaluate(proto, sample).items():
        np.testing.assert_allclose(results[name], expected, atol=1e-6, strict=True)
    return results[raw].ndim, plan.pinned


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"mask": (1, 3, 4, 5)},
        {"mask": (4, 5)},
        {"k": (2, 1, 5, 8), "v": (2, 1, 5, 6)},
        {"q": (1, 3, 4, 8), "k": (1, 3, 5, 8)},
        {"q": (2, 3, 0, 8)},
        {"fixed": SHAPES},
        {"fixed": ["mask"]},
        {"fixed": ["mask"], "mask": (1, 1, 4, 5), "q": (0, 3, 4, 8), "k": (0, 3, 5, 8), "v": (0, 3, 5, 6)},
        {"mask": (1, 1, 4, 5), "q": (0, 3, 4, 8), "k": (0, 3, 5, 8), "v": (0, 3, 5, 6)},
        {"weights": "Softmax<axis=3>(scores)"},
        {"pinned": CORE | {"queries"}},
        {"pinned": CORE - {"mixed"} | {"y"}},
    ],
)
def test_its_scores_have_one_batch_axis_and_need_no_further_pin(tmp_path, changes):
    assert lowered(tmp_path, **changes) == (3, changes.get("pinned", CORE))


@pytest.mark.parametrize(
    "changes",
    [
        {"weights": "Softmax<axis=1>(scores)"},
        {"outputs": ", float[?,?,?,?] weights"},
        {"y": "Identity(mixed)  size = Shape(raw)  count = Gather(size, two)", "outputs": ", int64 count"},
        {"scores": "Add(scaled, mask)"},
        {"mask": (3, 1, 5)},
        {"relative": 'Einsum<equation="bhid,bhdj->bhij">(signed, turned)', "scores": "Add(scaled, relative)"},
        {"pinned": CORE | {"values"}},
        {"pinned": CORE | {"y"}},
    ],
    ids=[
        "a Softmax over the heads",
        "weights that are an output",
        "the shape of the scores is read",
        "a mask in fp32",
        "a mask of rank 3",
        "a third product",
        "values in fp32",
        "a result in fp32",
    ],
)
def test_any_other_gets_a_pin_on_the_move_before_it(tmp_path, changes):
    assert lowered(tmp_path, **changes) == (4, changes.get("pinned", CORE) | {"turned"})


def test_a_split_product_after_it_gets_the_remainder_of_its_fp32_result(tmp_path):
    y = "Transpose<perm=[0,2,1,3]>(mixed)  z = MatMul(y, w)"
    rank, pinned = lowered(tmp_path, y=y, outputs=", float[?,?,?,?] z", rewrites=SPLIT_FACTORS.on("z"))
    steps = "Mul", "Mul_output/Add", "Mul_output/Add_output/Sub", "Sub"
    assert (rank, pinned - CORE) == (3, {"z", *(f"mixed/before_Reshape/{step}" for step in steps)})


def test_one_without_pins_is_left_alone(tmp_path):
    assert lowered(tmp_path, frozenset("y")) == (4, {"y"})
