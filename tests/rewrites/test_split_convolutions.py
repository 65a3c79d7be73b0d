"""A convolution keeps its digits in TF32, also with the batch norm that a builder would fold into it."""

import pytest
from backbones import FROZEN_NORM, sensitive_stem
from graphs import evaluate, load, relative_error
from strided import long_kernel

from precision_tuner.formats.plan import Plan
from precision_tuner.lowering.emulated import emulated_graph
from precision_tuner.rewrites.scale_folding import with_scales_folded
from precision_tuner.rewrites.split_factors import SPLIT_FACTORS
from precision_tuner.rewrites.table import rewritten

SPLIT = Plan("tf32", rewrites=SPLIT_FACTORS.on(["stem"]))
BATCH_NORM = "normed = BatchNormalization<epsilon=0.1>(stem, by_channel, by_column, by_column, by_channel)"


def errors(example, graph):
    sample = example.make_inputs(0)
    actual = evaluate(graph.path, sample)
    return [relative_error(actual[name], expected) for name, expected in evaluate(example.model, sample).items()]


@pytest.mark.parametrize("after", [FROZEN_NORM, BATCH_NORM, "normed = Identity(stem)"])
def test_the_digits_outlast_a_builder_that_folds_scales(tmp_path, after):
    model = load((example := sensitive_stem(after)).model, tmp_path)

    def error(plan):
        return max(errors(example, emulated_graph(with_scales_folded(rewritten(model, plan)[0]), Plan("tf32"))))

    assert error(SPLIT) < 4e-3 < 2e-2 < error(Plan("tf32"))


@pytest.mark.parametrize(
    ("changes", "left"),
    [
        ({}, []),
        ({"bias": ", by_channel"}, []),
        ({"after": BATCH_NORM}, []),
        ({"after": "less = Sub(shifts, stem)  part = Div(less, gains)  normed = Sub(part, scalar)"}, []),
        ({"after": f"{FROZEN_NORM}  size = Shape(scaled)", "outputs": ", int64[4] size"}, ["Identity", "Shape"]),
        ({"outputs": ", float[1,16,16,16] scaled"}, ["Add"]),
        ({"after": "normed = Mul(stem, by_column)"}, ["Mul"]),
        ({"after": "normed = Mul(stem, stem)"}, ["Mul"]),
        ({"after": "far = Add(stem, gains)  normed = Div(scalar, far)"}, ["Div"]),
        ({"after": "scaled = Mul(stem, gains)  normed = Add(scaled, stem)"}, ["Add", "Mul"]),
    ],
)
def test_only_constant_scales_of_whole_channels_are_folded(tmp_path, changes, left):
    example = sensitive_stem(**changes, offset=0)
    graph = with_scales_folded(load(example.model, tmp_path))
    assert sorted(node.op_type for node in graph.nodes.values() if node.op_type not in ("Conv", "Tanh")) == left
    assert max(errors(example, graph)) < 1e-4


def test_a_convolution_in_groups_cannot_be_split(tmp_path):
    assert "mixed" not in SPLIT_FACTORS.find(load(long_kernel().model, tmp_path))
