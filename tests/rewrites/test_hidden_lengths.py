"""Builder constraints get a length that comes out of a stride without its formula."""

import numpy as np
import pytest
from graphs import Example, evaluate, load, normal
from scripted import ScriptedTensorRT, SlowWithout
from strided import strided

from precision_tuner import tune, verify
from precision_tuner.exports.trtexec import trtexec_options
from precision_tuner.formats.plan import Plan
from precision_tuner.lowering.constrained import constrained_graph
from precision_tuner.lowering.free_layers import can_insist_on_half
from precision_tuner.rewrites.hidden_lengths import HIDE_LENGTHS
from precision_tuner.samples.shapes import Profile

HIDDEN = Plan("fp16", rewrites=HIDE_LENGTHS.on(["shorter"]))


@pytest.mark.parametrize(
    ("changes", "found"), [({}, ["shorter"]), ({"length": 60}, []), ({"stride": 1}, []), ({"attention": False}, [])]
)
def test_only_the_last_stride_along_a_dynamic_length_before_attention_is_found(tmp_path, changes, found):
    assert HIDE_LENGTHS.find(load(strided(**changes).model, tmp_path)) == found


@pytest.mark.parametrize("shape", [(1, 8, 6), (3, 8, 61), (1, 8, 8203)])
def test_the_results_stay_as_they_are(tmp_path, shape):
    proto, sample = strided().model, {"x": normal(*shape)}
    graph = constrained_graph(load(proto, tmp_path), HIDDEN)[0]
    assert graph.producers["shorter"].op_type == "Reshape"
    np.testing.assert_allclose(evaluate(graph.path, sample)["y"], evaluate(proto, sample)["y"], atol=1e-6, strict=True)


def test_the_length_stays_in_fp32_and_the_rest_can_be_held_to_half_precision(tmp_path):
    model = load(strided().model, tmp_path)
    graph, plan = constrained_graph(model, HIDDEN)
    assert sorted(graph.nodes[name].op_type for name in plan.pinned) == ["Add", "Cast", "Cast"]
    assert can_insist_on_half(graph, plan)
    assert "/Add:fp32" in " ".join(trtexec_options(model, HIDDEN, Profile(), 8, weak=True)[1])


@pytest.mark.usefixtures("inline_workers", "no_study")
@pytest.mark.parametrize(("lowering", "hidden"), [("builder-constraints", ["shorter"]), ("typed-graph", None)])
def test_the_first_candidate_hides_it_where_the_builder_needs_that(tmp_path, lowering, hidden):
    model, data = strided().save(tmp_path)
    result = tune(
        model, data=data, backend=(backend := SlowWithout(rewrite=HIDE_LENGTHS.key, lowering=lowering)), workers=1
    )
    assert result.outcome.winner is result.outcome.trials[0]
    assert result.policy.precision.hide_lengths == hidden
    assert verify(result.written[0], backend=backend).passed


@pytest.mark.usefixtures("inline_workers", "no_study")
def test_a_length_that_all_samples_share_is_left_alone(tmp_path):
    model, data = Example(strided().model, lambda seed: {"x": normal(1 + seed % 2, 8, 60, seed=seed)}).save(tmp_path)
    outcome = tune(model, data=data, backend=ScriptedTensorRT(), workers=1).outcome
    assert not any(HIDE_LENGTHS.targets(trial.plan) for trial in outcome.trials)
