import numpy as np
import pytest
from graphs import (
    AWKWARD,
    BRANCHING,
    CLASSIFIER,
    MASKED_ATTENTION,
    chain,
    findings_for,
    load,
    normal,
    parse,
    relative_error,
)

from precision_tuner.accuracy.fp32 import Fp32Runner
from precision_tuner.analysis.rankings import Rankings
from precision_tuner.backends.emulate import EmulatedRunner
from precision_tuner.formats.plan import Plan
from precision_tuner.graph import sessions
from precision_tuner.graph.model import MOVEMENT_OPS
from precision_tuner.graph.regions import Regions
from precision_tuner.lowering.emulated import emulated_graph
from precision_tuner.lowering.switched import switched_graph


def rankings_for(example, folder, sums_in_half=False):
    findings = findings_for(example.model, example.samples(), folder)
    return findings, Rankings(findings.model, findings.cases, sums_in_half, lambda: False)


@pytest.mark.parametrize("example", [AWKWARD, BRANCHING, CLASSIFIER, MASKED_ATTENTION])
def test_every_computing_node_is_in_exactly_one_region(tmp_path, example):
    model = load(example.model, tmp_path)
    members = [name for region in Regions(model).partition for name in region.nodes]
    assert sorted(members) == sorted(n for n, node in model.float_nodes.items() if node.op_type not in MOVEMENT_OPS)


def test_only_movement_between_fp32_nodes_is_a_bridge(tmp_path):
    proto = parse(
        """(float[8,8] x) => (float[8,8] y, float[8,8] z) {
            a = Exp(x)  between = Transpose(a)  b = Neg(between)  leaving = Transpose(b)  y = Abs(leaving)
            entering = Transpose(y)  z = Neg(entering) }"""
    )
    assert Regions(load(proto, tmp_path)).bridges(frozenset("abz")) == {"between"}


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_any_setting_of_the_switches_gives_what_emulating_that_plan_gives(tmp_path, precision):
    example = chain(4, culprit=2)
    model, sample = load(example.model, tmp_path), example.make_inputs(0)
    regions = Regions(model).partition
    graph = switched_graph(model, Plan(precision), regions, {})
    runner, random = Fp32Runner(graph.model, fold=False), np.random.default_rng(0)
    for share in (0, 0.3, 0.7, 1):
        switches = random.random(len(regions)) < share
        pinned = frozenset(
            name for region, on in zip(regions, switches, strict=True) if not on for name in region.nodes
        )
        expected = EmulatedRunner(emulated_graph(model, Plan(precision, pinned)).path).run(sample)["x4"]
        actual = runner.run(sample | {graph.switches: switches, graph.drift: np.array(0, np.float32)})["x4"]
        assert relative_error(actual, expected) < (1e-6 if runner.provider == sessions.CPU else 1e-3)


def test_the_culprit_is_found_in_one_session_and_in_passes_that_hardly_grow_with_the_model(tmp_path, monkeypatch):
    counts = {}
    for blocks in (8, 128):
        example = chain(blocks, culprit=5)
        findings, rankings = rankings_for(example, tmp_path)
        sensitivity, runs = rankings.of(findings, "fp16"), []
        with monkeypatch.context() as patch:
            run = sessions.run_session
            patch.setattr(sessions, "run_session", lambda *args, log=runs, run=run: log.append(args[0]) or run(*args))
            first = sensitivity.ranking[0]
        assert example.culprits <= first.nodes
        assert len(first.nodes) == 3
        assert first.share > 0.9
        assert len(set(runs)) == 1
        counts[blocks] = len(runs)
    assert counts[128] <= 3 * counts[8]


def test_the_drift_of_an_fp16_sum_is_about_what_rounding_each_partial_sum_gives(tmp_path):
    weights, x = normal(1024, 64, scale=0.03), normal(64, 1024, seed=1)
    proto = parse("(float[64,1024] x) => (float[64,64] y) { y = MatMul(x, w) }", w=weights)
    findings = findings_for(proto, [{"x": x}], tmp_path)
    sensitivity = Rankings(findings.model, [], True, lambda: False).of(findings, "fp16")
    left, right = (factor.astype(np.float16).astype(np.float32) for factor in (x, weights))
    total = np.zeros((64, 64), np.float16)
    for start in range(0, 1024, 16):
        total = (total + left[:, start : start + 16] @ right[start : start + 16]).astype(np.float16)
    assert sensitivity.ratio == pytest.approx(relative_error(total, x @ weights) / 0.01, rel=0.2)
    assert sensitivity.ratio_with_fp32_sums < sensitivity.ratio / 2


def test_an_integer_output_is_ranked_by_the_scores_behind_it(tmp_path):
    example = chain(8, culprit=5)
    choice = parse("(float[16,64] x8) => (int64[16,1] label) { label = ArgMax<axis=1>(x8) }").graph
    example.model.graph.node.extend(choice.node)
    example.model.graph.output[0].CopyFrom(choice.output[0])
    findings, rankings = rankings_for(example, tmp_path)
    assert example.culprits <= rankings.of(findings, "fp16").ranking[0].nodes


def test_the_layer_that_int8_harms_is_ranked_first(tmp_path):
    findings, rankings = rankings_for(CLASSIFIER, tmp_path)
    assert rankings.of(findings, "int8").ranking[0].nodes == CLASSIFIER.culprits
