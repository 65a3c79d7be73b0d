"""The long kernel of a grouped convolution runs as several short ones."""

import numpy as np
import pytest
import yaml
from graphs import evaluate, load, normal
from scripted import ScriptedTensorRT
from strided import long_kernel

from precision_tuner import tune, verify
from precision_tuner.formats.plan import Plan
from precision_tuner.lowering.constrained import constrained_graph
from precision_tuner.lowering.free_layers import can_insist_on_half
from precision_tuner.rewrites.chunked_kernels import CHUNK_KERNELS
from precision_tuner.rewrites.table import rewritten

pytestmark = pytest.mark.usefixtures("inline_workers", "no_study")
CHUNKED = CHUNK_KERNELS.on(["mixed"])


@pytest.mark.parametrize(
    "changes",
    [
        {"group": 1},
        {"group": 32},
        {"length": 32},
        {"length": 65},
        {"options": "strides=[2]"},
        {"options": "dilations=[2]"},
        {"options": 'auto_pad="SAME_UPPER"'},
    ],
)
def test_any_other_convolution_is_left_alone(tmp_path, changes):
    assert CHUNK_KERNELS.find(load(long_kernel(**changes).model, tmp_path)) == []


@pytest.mark.parametrize(
    "changes", [{}, {"bias": ""}, {"options": "pads=[63,0], kernel_shape=[64]"}, {"length": 72}, {"opset": 9}]
)
@pytest.mark.parametrize("shape", [(1, 32, 8), (3, 32, 201)])
def test_the_results_stay_as_they_are(tmp_path, changes, shape):
    proto, sample = long_kernel(**changes).model, {"x": normal(*shape)}
    model = load(proto, tmp_path)
    assert CHUNK_KERNELS.find(model) == ["mixed"]
    graph = rewritten(model, Plan("fp32", rewrites=CHUNKED))[0]
    assert graph.constants[graph.nodes["mixed"].input[1]].dims[-1] == changes.get("length", 64) // 8
    np.testing.assert_allclose(evaluate(graph.path, sample)["y"], evaluate(proto, sample)["y"], atol=1e-5, strict=True)


@pytest.mark.parametrize(
    ("pins", "pinned_ops", "is_held"),
    [
        (["y"], {"Tanh"}, True),
        (["mixed"], {"Conv", "Add"}, True),
        (["mixed", "y"], {"Conv", "Slice", "Add", "Tanh"}, False),
    ],
)
def test_the_chunks_move_in_fp32_only_if_the_result_is_read_in_it(tmp_path, pins, pinned_ops, is_held):
    graph, plan = constrained_graph(load(long_kernel().model, tmp_path), Plan("fp16", frozenset(pins), True, CHUNKED))
    assert {graph.nodes[name].op_type for name in plan.pinned} == pinned_ops
    assert can_insist_on_half(graph, plan) == is_held


class SlowWithLongKernels(ScriptedTensorRT):
    def load(self, built, plan):
        self.slowdown = 1 if CHUNK_KERNELS.targets(plan) else 2
        return super().load(built, plan)


@pytest.mark.parametrize(("lowering", "chunked"), [("builder-constraints", ["mixed"]), ("typed-graph", None)])
def test_the_first_candidate_has_chunks_where_the_builder_needs_them(tmp_path, lowering, chunked):
    model, data = long_kernel().save(tmp_path)
    result = tune(model, data=data, backend=(backend := SlowWithLongKernels(lowering=lowering)), workers=1)
    assert result.outcome.trials[0].plan.rewrites == CHUNK_KERNELS.on(chunked or ())
    assert yaml.safe_load(result.written[0].read_text())["precision"].get("chunk_kernels") == chunked
    assert verify(result.written[0], backend=backend).passed


def test_a_pin_of_the_job_keeps_the_kernel_whole_even_in_an_earlier_policy(tmp_path):
    model, data = long_kernel().save(tmp_path)
    options = {"data": data, "backend": SlowWithLongKernels(), "workers": 1}
    outcome = tune(model, start_from=tune(model, **options).written[0], always_fp32="mixed", **options).outcome
    assert not any(CHUNK_KERNELS.targets(trial.plan) for trial in outcome.trials)
