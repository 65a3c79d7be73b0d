"""A pin must not keep a weakly typed builder from holding the other layers to half precision."""

import numpy as np
import pytest
from attention import attention
from graphs import evaluate, load, normal, parse

from precision_tuner.formats.plan import Plan
from precision_tuner.lowering.constrained import constrained_graph
from precision_tuner.lowering.free_layers import can_insist_on_half
from precision_tuner.rewrites.centred_keys import CENTRE_KEYS


def lowered(tmp_path, nodes, shape, opset=17):
    proto = parse(
        f"(float{list(shape)} x) => (float{list(shape)} y) {{ {nodes} }}", opset, g=normal(4), b=normal(4, seed=1)
    )
    graph, plan = constrained_graph(load(proto, tmp_path), Plan("fp16", frozenset("y")))
    sample = {"x": normal(*shape, seed=2)}
    np.testing.assert_allclose(evaluate(graph.path, sample)["y"], evaluate(proto, sample)["y"], atol=1e-5, strict=True)
    return graph, plan


@pytest.mark.parametrize("shape", [(2, 4, 4), (1, 4, 3, 4)])
@pytest.mark.parametrize("norm", ["InstanceNormalization<epsilon=0.5>(x, g, b)", "LayerNormalization(x, g, b)"])
def test_a_pinned_norm_is_spelled_out(tmp_path, norm, shape):
    graph, plan = lowered(tmp_path, f"y = {norm}", shape)
    assert plan.pinned == graph.nodes.keys()
    assert can_insist_on_half(graph, plan)


def test_so_is_one_whose_scale_is_computed(tmp_path):
    graph, _ = lowered(
        tmp_path, "s = ReduceMax<axes=[0,2], keepdims=0>(x)  y = InstanceNormalization(x, s, b)", (2, 4, 5)
    )
    assert graph.nodes["y"].op_type == "Add"


def test_a_norm_that_stays_whole_leaves_the_builder_its_fp32_version(tmp_path):
    assert not can_insist_on_half(*lowered(tmp_path, "y = GroupNormalization<num_groups=2>(x, g, b)", (2, 4, 5), 21))


def test_the_pinned_bias_that_centring_removes_is_no_obstacle(tmp_path):
    plan = Plan("fp16", frozenset({"projected", "k"}), True, CENTRE_KEYS.on(["projected"]))
    assert can_insist_on_half(*constrained_graph(load(attention().model, tmp_path), plan))
