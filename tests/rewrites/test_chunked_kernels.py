"""The long kernel of a grouped convolution runs as several short ones."""

from dataclasses import replace

import numpy as np
import pytest
import yaml
from graphs import Example, evaluate, load, normal, parse, relative_error
from scripted import SlowWithout
from strided import long_kernel

from precision_tuner import tune, verify
from precision_tuner.formats.plan import Plan
from precision_tuner.lowering.constrained import constrained_graph
from precision_tuner.lowering.emulated import emulated_graph
from precision_tuner.lowering.free_layers import can_insist_on_half
from precision_tuner.rewrites.chunked_kernels import CHUNK_KERNELS
from precision_tuner.rewrites.table import rewritten
from precision_tuner.rewrites.unsigned import UNSIGNED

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


@pytest.mark.parametrize(("pin", "pinned_ops"), [("y", {"Tanh"}), ("mixed", {"Conv", "Slice", "Add"})])
def test_the_chunks_follow_the_pin_of_their_convolution(tmp_path, pin, pinned_ops):
    graph, plan = constrained_graph(load(long_kernel().model, tmp_path), Plan("fp16", frozenset({pin}), True, CHUNKED))
    assert plan.pinned == {name for name, node in graph.nodes.items() if node.op_type in pinned_ops}
    assert can_insist_on_half(graph, plan)


def test_an_unsigned_activation_after_the_chunks_keeps_its_values(tmp_path):
    proto = parse(
        """(float[1,32,96] x) => (float[1,64,33] y) {
            mixed = Conv<group=2>(x, kernel)  rectified = Relu(mixed)  y = Conv(rectified, w) }""",
        19,
        kernel=normal(64, 16, 64, scale=0.03),
        w=normal(64, 64, 1, scale=0.12),
    )
    plan = Plan("fp16", rewrites=CHUNKED | UNSIGNED.on(["rectified"]), quantized=frozenset("y"))
    graph = emulated_graph(load(proto, tmp_path), replace(plan, quantized_ranges=frozenset({("rectified", 4.0)})))
    sample = {"x": normal(1, 32, 96, seed=5)}
    assert relative_error(evaluate(graph.path, sample)["y"], evaluate(proto, sample)["y"]) < 0.03


@pytest.mark.parametrize(("lowering", "chunked"), [("builder-constraints", ["mixed"]), ("typed-graph", None)])
def test_the_first_candidate_has_chunks_where_the_builder_needs_them(tmp_path, lowering, chunked):
    model, data = long_kernel().save(tmp_path)
    result = tune(
        model, data=data, backend=(backend := SlowWithout(rewrite=CHUNK_KERNELS.key, lowering=lowering)), workers=1
    )
    assert result.outcome.trials[0].plan.rewrites == CHUNK_KERNELS.on(chunked or ())
    assert yaml.safe_load(result.written[0].read_text())["precision"].get("chunk_kernels") == chunked
    assert verify(result.written[0], backend=backend).passed


def test_chunks_that_could_overflow_need_a_pin_although_they_cancel(tmp_path):
    kernel = normal(64, 16, 64, scale=0.02) + np.repeat(np.float32([1, -0.85]), 32)
    proto = parse("(float[1,32,96] x) => (float[1,64,33] mixed) { mixed = Conv<group=2>(x, kernel) }", kernel=kernel)
    model, data = Example(proto, lambda seed: {"x": 110 + normal(1, 32, 96, seed=seed, scale=40)}).save(tmp_path)
    backend, loose = SlowWithout(rewrite=CHUNK_KERNELS.key), {"tensor_error": 0.1, "row_error": 0.5}
    result = tune(model, data=data, backend=backend, workers=1, precisions="fp16", accuracy=loose)
    assert result.outcome.winner.plan == Plan("fp16", allow_tf32=True)
    policy = yaml.safe_load((path := result.written[0]).read_text())
    policy["precision"]["chunk_kernels"] = ["mixed"]
    path.write_text(yaml.safe_dump(policy))
    assert not verify(path, backend=backend).passed
