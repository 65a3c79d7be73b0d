"""A pinned product whose factors TF32 would round too much gets them in two parts."""

from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import yaml
from graphs import WEIGHT, Example, evaluate, load, normal, parse, relative_error
from scripted import ScriptedTensorRT

from precision_tuner import tune, verify
from precision_tuner.formats.plan import Plan
from precision_tuner.lowering.constrained import constrained_graph
from precision_tuner.lowering.emulated import emulated_graph
from precision_tuner.rewrites.boundary import DROP_OUTPUTS
from precision_tuner.rewrites.split_factors import SPLIT_FACTORS
from precision_tuner.rewrites.table import rewritten
from precision_tuner.search import loop
from precision_tuner.search.configuration import Pins
from precision_tuner.search.propose import propose
from precision_tuner.search.remedies import halvings

pytestmark = pytest.mark.usefixtures("inline_workers", "no_study")
ENGINES = ScriptedTensorRT(sums_in_half=True, lacks={"bf16": "as in TensorRT 8.6"})
CANCELLING = WEIGHT - WEIGHT.mean(axis=0)


def cancelling(weights=CANCELLING, offset=200.0, gain=1.0):
    """The product removes an offset that its input carries through a Transpose and a Reshape."""
    tail = " ".join(f"h{i} = MatMul(x{i}, v)  x{i + 1} = Tanh(h{i})" for i in range(6))
    proto = parse(
        f"""(float[4,64,16] x) => (float[64,64] x6) <int64[2] rows = {{64,64}}> {{
            shifted = Add(x, offset)  turned = Transpose<perm=[1,0,2]>(shifted)  joined = Reshape(turned, rows)
            {"x0 = MatMul(joined, w)" if gain == 1 else "big = MatMul(joined, w)  x0 = Div(big, gain)"}  {tail} }}""",
        offset=offset,
        gain=gain,
        w=weights * np.float32(gain),
        v=WEIGHT,
    )
    return Example(proto, lambda seed: {"x": normal(4, 64, 16, seed=seed)})


@pytest.mark.parametrize(("weights", "terms"), [(CANCELLING, 192), (CANCELLING.astype("e").astype("f"), 128)])
def test_it_keeps_the_fp32_results_and_the_digits_that_tf32_loses(tmp_path, weights, terms):
    example = cancelling(weights)
    model, sample = load(example.model, tmp_path), example.make_inputs(0)
    pinned = Plan("fp16", frozenset({"shifted", "turned", "joined", "x0"}), allow_tf32=True)
    split = replace(pinned, pinned=frozenset({"shifted", "x0"}), rewrites=SPLIT_FACTORS.on(["x0"]))

    def error(graph):
        return relative_error(evaluate(graph.path, sample)["x6"], evaluate(example.model, sample)["x6"])

    graph = rewritten(model, split)[0]
    assert graph.constants[graph.nodes["x0"].input[1]].dims[0] == terms
    assert error(graph) < 1e-4
    assert error(emulated_graph(model, split)) < 2e-3 < 2e-2 < error(emulated_graph(model, pinned))


def test_a_dropped_output_takes_its_split_product_with_it(tmp_path):
    proto = parse("(float[8,64] x) => (float[8,64] y, float[8,64] z) { y = Tanh(x)  z = MatMul(y, w) }", w=WEIGHT)
    plan = Plan("fp16", rewrites=SPLIT_FACTORS.on("z") | DROP_OUTPUTS.on("z"))
    assert list(constrained_graph(load(proto, tmp_path), plan)[0].nodes) == ["y"]


def test_the_first_candidate_splits_only_the_product_that_needs_it(tmp_path):
    model, data = cancelling().save(tmp_path)
    result = tune(model, data=data, backend=ENGINES, workers=1)
    assert result.outcome.winner is result.outcome.trials[0]
    assert (result.policy.precision.split_factors, result.policy.precision.allow_tf32) == (["x0"], True)


def test_a_pin_of_the_job_undoes_the_split_of_an_earlier_policy(tmp_path):
    model, data = cancelling().save(tmp_path)
    path = tune(model, data=data, backend=ENGINES, workers=1).written[0]
    outcome = tune(model, data=data, backend=ENGINES, workers=1, start_from=path, always_fp32="x0").outcome
    assert not any(SPLIT_FACTORS.targets(trial.plan) for trial in outcome.trials)


def test_tf32_is_off_from_the_start_where_the_product_cannot_be_split(tmp_path):
    example = cancelling()
    next(node for node in example.model.graph.node if node.output == ["x0"]).op_type = "Gemm"
    model, data = example.save(tmp_path)
    outcome = tune(model, data=data, backend=ENGINES, workers=1).outcome
    assert not outcome.trials[0].plan.uses_tf32
    assert outcome.winner.plan.is_half


@pytest.mark.parametrize(
    ("example", "lacks", "options"),
    [
        (cancelling(gain=2e4), {}, {}),
        (cancelling(), {}, {"always_fp32": "h5"}),
        (cancelling(), {"tf32": "as on a T4", "bf16": "as on a T4"}, {}),
    ],
    ids=["its result overflows", "the job's pins turn TF32 off", "the GPU has no TF32"],
)
def test_plain_pins_win_where_a_split_cannot_help(tmp_path, example, lacks, options):
    model, data = example.save(tmp_path)
    outcome = tune(model, data=data, backend=replace(ENGINES, lacks=lacks), workers=1, **options).outcome
    assert outcome.winner.plan.default == "fp16"
    assert not any(SPLIT_FACTORS.targets(trial.plan) for trial in outcome.trials)


def test_bf16_is_not_built_with_a_product_that_tf32_would_spoil(tmp_path):
    model, data = cancelling().save(tmp_path)
    outcome = tune(model, data=data, backend=replace(ENGINES, lacks={}), workers=1).outcome
    assert "bf16" not in {trial.plan.default for trial in outcome.trials}


def test_guessed_work_does_not_rule_out_a_target_that_the_pinned_engine_meets(tmp_path):
    model, data = cancelling().save(tmp_path)
    outcome = tune(model, data=data, backend=ENGINES, workers=1, always_fp32="h5", target_latency="1.15ms").outcome
    assert outcome.winner.plan.default == "fp16"


def test_halving_keeps_the_splits_that_a_measurement_called_for(tmp_path):
    model, data = cancelling().save(tmp_path)
    moments = []
    with mock.patch.object(loop, "propose", lambda now: moments.append(now) or propose(now)):
        tune(model, data=data, backend=ENGINES, workers=1)
    space = moments[0].space
    pins = Pins(("shifted", "x0"), "measured", False), Pins(("h1", "h4"), "unexplained", True)
    passing = replace(space.root("fp16"), pins=pins)
    halves = list(halvings(space, passing, space.candidate(passing).plan))
    assert {SPLIT_FACTORS.targets(space.candidate(one).plan) for one in halves} == {frozenset({"x0"})}


def test_a_split_does_not_count_as_a_guard_against_overflow(tmp_path):
    proto = parse(
        "(float[8,64] x) => (float[8,64] y) { big = Mul(x, gain)  y = MatMul(big, w) }", gain=9e3, w=WEIGHT / 99
    )
    model, data = Example(proto, lambda seed: {"x": np.abs(normal(8, 64, seed=seed))}).save(tmp_path)
    path = tune(model, data=data, backend=ENGINES, precisions="fp16", workers=1).written[0]
    policy = yaml.safe_load(path.read_text())
    assert verify(path, backend=ENGINES).passed
    policy["precision"]["split_factors"] = ["y"]
    path.write_text(yaml.safe_dump(policy))
    assert not verify(path, backend=ENGINES).passed


def test_the_digits_are_kept_where_a_builder_runs_every_node_in_fp32_or_tf32(tmp_path):
    example = cancelling()
    model, sample = load(example.model, tmp_path), example.make_inputs(0)
    graph = rewritten(model, Plan("fp16", frozenset({"shifted", "x0"}), True, SPLIT_FACTORS.on(["x0"])))[0]
    actual = evaluate(emulated_graph(graph, Plan("tf32")).path, sample)["x6"]
    assert relative_error(actual, evaluate(example.model, sample)["x6"]) < 2e-3
