"""Random graphs under random plans."""

import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
from graphs import load
from hypothesis import given, settings
from hypothesis import strategies as st
from random_graphs import graphs, random_plan, random_sample

from precision_tuner.formats.plan import PinGroup, Plan
from precision_tuner.formats.precisions import BYTE_TYPES
from precision_tuner.graph import sessions
from precision_tuner.graph.model import all_nodes
from precision_tuner.lowering.emulated import emulated_graph
from precision_tuner.lowering.typed import typed_graph
from precision_tuner.policies.rules import resolve_rules, rules_for


def types_at_boundary(proto):
    return [(value.name, value.type.tensor_type.elem_type) for value in [*proto.graph.input, *proto.graph.output]]


@settings(max_examples=100, derandomize=True, database=None, deadline=None)
@given(graphs(), st.data())
def test_a_retyped_graph_is_valid_keeps_its_boundary_and_in_fp32_its_outputs(proto, data):
    with tempfile.TemporaryDirectory() as folder:
        model = load(proto, Path(folder))
        plan = random_plan(data.draw, model, BYTE_TYPES)
        for lowered in (typed_graph(model, plan), emulated_graph(model, plan)):
            onnx.checker.check_model(lowered.path, full_check=True)
            assert types_at_boundary(lowered.proto) == types_at_boundary(proto)

        sample = random_sample(data.draw)
        expected = sessions.run_session(sessions.open_session(in_fp32(proto)), sample)
        for all_fp32 in (Plan("fp32"), Plan(plan.default, frozenset(model.float_nodes))):
            actual = sessions.run_session(sessions.open_session(typed_graph(model, all_fp32).path), sample)
            for name, values in expected.items():
                assert (actual[name].shape, actual[name].dtype) == (values.shape, values.dtype)
                np.testing.assert_allclose(actual[name], values, 1e-5, 1e-5)


@settings(max_examples=60, derandomize=True, database=None, deadline=None)
@given(graphs(), st.data())
def test_a_plan_comes_back_from_its_rules_with_the_key_for_inner_nodes_if_it_pins_one(proto, data):
    with tempfile.TemporaryDirectory() as folder:
        model = load(proto, Path(folder))
        plan = random_plan(data.draw, model, BYTE_TYPES)
        plan = replace(plan, also_half=plan.also_half - plan.pinned)
        parts = {"fp32": plan.pinned, "bf16": plan.in_bf16, plan.byte_type: plan.quantized}
        rules = rules_for(plan, [PinGroup(nodes, "", name) for name, nodes in parts.items() if nodes], model)
        assert resolve_rules(rules, model) == plan
        assert rules.inner_nodes or plan.pinned <= model.nodes.keys()


def in_fp32(proto):
    """The original, with names that ONNX Runtime accepts, and raised to fp32 inside as the reference is."""
    copy = onnx.ModelProto.FromString(proto.SerializeToString())
    for index, node in enumerate(all_nodes(copy)):
        node.name = str(index)
        if node.op_type == "Cast" and node.output[0].endswith("_h"):
            node.attribute[0].i = onnx.TensorProto.FLOAT
    return copy.SerializeToString()
