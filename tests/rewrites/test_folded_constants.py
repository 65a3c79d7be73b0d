"""What follows a CumSum or Resize of constants is computed beforehand."""

import numpy as np
import pytest
from backbones import positions
from graphs import evaluate, load, normal, parse
from scripted import SlowWithout

from precision_tuner import tune, verify
from precision_tuner.accuracy.fp32 import Fp32Runner
from precision_tuner.backends.emulate import EmulatedRunner
from precision_tuner.formats.plan import MASK_FILL, Plan
from precision_tuner.rewrites.folded_constants import FOLD_CONSTANTS
from precision_tuner.rewrites.masks import SAFE_MASKS
from precision_tuner.rewrites.table import rewritten

pytestmark = pytest.mark.usefixtures("inline_workers", "no_study")


def folded(model, others=frozenset()):
    return rewritten(model, Plan("fp32", rewrites=FOLD_CONSTANTS.on(FOLD_CONSTANTS.find(model)) | others))[0]


def test_positions_from_a_fixed_shape_become_one_constant(tmp_path):
    example = positions()
    graph, sample = folded(load(example.model, tmp_path)), example.make_inputs(0)
    assert list(graph.nodes) == ["placed", "y"]
    np.testing.assert_allclose(evaluate(graph.path, sample)["y"], evaluate(example.model, sample)["y"], atol=1e-5)


def test_positions_from_a_dynamic_shape_are_left_alone(tmp_path):
    assert FOLD_CONSTANTS.find(load(positions(batch="n").model, tmp_path)) == []


def test_a_mask_after_it_keeps_its_safe_fill_and_is_not_copied_out(tmp_path):
    proto = parse(
        """(float[4,8] x) => (float[4,8] y) <int64[2] size = {1,8}, int64[2] rows = {4,8}> {
            wide = Resize(seen, , , size)  hidden = Less(wide, half)  mask = Where(hidden, fill, wide)
            repeated = Expand(wide, rows)  scores = Mul(x, repeated)  y = Add(scores, mask) }""",
        seen=np.array([[1, 0]], np.float32),
        half=0.5,
        fill=-3e38,
    )
    graph = folded(load(proto, tmp_path), SAFE_MASKS.on(["fill"]))
    assert sorted(graph.nodes) == ["mask", "repeated", "scores", "y"]
    assert evaluate(graph.path, {"x": normal(4, 8)})["y"].min() == MASK_FILL


def test_a_shape_that_inference_gets_wrong_is_folded_neither_here_nor_in_the_reference(tmp_path):
    proto = parse(
        """(float[2,4,5,5] x) => (float[?,?,?,?] y) <int64 axis = {3}> {
            pooled = MaxPool<kernel_shape=[2,2], strides=[2,2], pads=[1,1,1,1], ceil_mode=1>(x)  shape = Shape(pooled)
            ones = ConstantOfShape<value=float[1] {1}>(shape)  counts = CumSum(ones, axis)  width = ReduceMax(counts)
            y = Div(pooled, width) }"""
    )
    model, sample = load(proto, tmp_path), {"x": normal(2, 4, 5, 5)}
    assert FOLD_CONSTANTS.find(model) == []
    for runner in (Fp32Runner(model), EmulatedRunner(model.path)):
        np.testing.assert_allclose(runner.run(sample)["y"], evaluate(proto, sample)["y"], rtol=1e-6)


def test_a_pinned_sequence_of_constants_is_left_alone(tmp_path):
    proto = parse(
        """(float[1,4] x) => (float[1,4] y) <int64 first = {0}> {
            rows = SplitToSequence(table)  row = SequenceAt(rows, first)  y = Add(x, row) }""",
        table=normal(2, 4),
    )
    graph = rewritten(load(proto, tmp_path), Plan("fp16", frozenset({"rows", "row", "y"})))[0]
    assert list(graph.nodes) == ["rows", "row", "y"]


def test_the_policy_records_it_and_verifies(tmp_path):
    model, data = positions().save(tmp_path)
    engines = SlowWithout(rewrite="fold_constants")
    result = tune(model, data=data, backend=engines, workers=1)
    assert (result.policy.precision.default, result.policy.precision.fold_constants) == ("fp16", ["counts"])
    assert verify(result.written[0], backend=engines).passed
