"""The search against errors that emulation cannot know of. The back end is scripted, and says nothing of TensorRT."""

import re
from dataclasses import replace
from unittest import mock

import numpy as np
import onnx
import pytest
from graphs import FAULTS, HEALTHY, WEIGHT, Example, chain, load, normal, parse
from scripted import HiddenFaults, ScriptedBackend, ScriptedTensorRT

from precision_tuner import InputError, diagnose, tune
from precision_tuner.analysis.segments import find_segments
from precision_tuner.analysis.sensitivity import Sensitivity
from precision_tuner.backends.protocol import EngineLayers
from precision_tuner.graph.regions import Regions
from precision_tuner.rewrites.fused_norms import FUSE_NORMS
from precision_tuner.search import loop
from precision_tuner.search.propose import propose

pytestmark = pytest.mark.usefixtures("inline_workers", "no_study")

BLOCKS = 12
HEALTHY_CHAIN = chain(BLOCKS, culprit=None)
PRODUCTS = {f"{letter}{index}" for letter in "hg" for index in range(BLOCKS)}
WITHOUT_BF16 = {"bf16": "as in TensorRT 8.6"}


@pytest.fixture
def search(tmp_path):
    """Gives the result, and the labels of the candidates that were built."""

    def run(backend, example=HEALTHY_CHAIN, **options):
        model, data = example.save(tmp_path)
        said = []
        result = tune(model, data=data, backend=backend, progress=said.append, **{"workers": 1} | options)
        return result, [line.removesuffix(": building") for line in said if line.endswith(": building")]

    return run


@pytest.mark.parametrize(
    "factors",
    [{"x4": 1.05}, {"g0": -3}, {"x12": 0.95}, {"t7": np.nan}, {"x2": 1.04, "g9": -3}, {"t1": 5, "x11": 1.02}],
    ids=str,
)
def test_error_hidden_in_one_or_two_segments_is_cured_within_four_builds(search, factors):
    result, builds = search(HiddenFaults(factors=factors, lacks=WITHOUT_BF16), max_trials=4)
    plan = result.outcome.winner.plan
    assert builds[:3] == ["fp16", "fp32", "fp16, with 11 taps"]
    assert (plan.default, plan.taps, len(builds)) == ("fp16", (), 4)
    assert factors.keys() <= plan.pinned
    assert len(PRODUCTS & plan.pinned) <= 2 * len(factors)
    assert result.policy.precision.layers[0].why.startswith("engine fault: ")
    assert not any(trial.plan.taps for trial in result.outcome.trials)


def test_the_progress_names_the_worst_segment(tmp_path):
    model, data = HEALTHY_CHAIN.save(tmp_path)
    said = []
    tune(model, data=data, backend=HiddenFaults(factors={"x4": 1.05}), max_trials=3, workers=1, progress=said.append)
    assert "fp16, with 11 taps: 100% of the squared error arises between x3 and x4" in said


@pytest.mark.parametrize("seed", range(8))
def test_random_hidden_faults_never_reach_the_policy_and_the_search_ends_by_itself(search, seed):
    random = np.random.default_rng(seed)
    nodes = [f"{random.choice([*'htg'])}{block}" for block in random.choice(BLOCKS, random.integers(1, 4))]
    factors = {name: random.choice([np.nan, np.inf, -30, 30]) for name in nodes if name[0] != "h"} or {"g0": -30}
    backend = HiddenFaults(
        factors=factors, hides_from_taps=random.random() < 0.3, lacks=WITHOUT_BF16 if seed % 2 else {}
    )
    precisions = random.choice(["fp16", "fp32,fp16", "fp32,tf32,fp16,bf16"])
    result, builds = search(backend, precisions=str(precisions), workers=int(random.integers(1, 5)), max_trials=60)
    assert all(result.outcome.winner.plan.precision_of(name) == "fp32" for name in factors)
    assert len(builds) <= 24


def losing_an_offset(product, through):
    """Its first product removes an offset, which TF32 or a move in half precision would round."""
    tail = " ".join(f"h{i} = MatMul(x{i}, v)  x{i + 1} = Tanh(h{i})" for i in range(8))
    proto = parse(
        f"""(float[64,64] x) => (float[64,64] x8) {{
            up = Add(x, offset)  moved = {through}(up)  x0 = {product}(moved, w)  {tail} }}""",
        offset=200.0,
        w=WEIGHT - WEIGHT.mean(axis=0),
        v=WEIGHT,
    )
    return Example(proto, lambda seed: {"x": normal(64, 64, seed=seed)})


@pytest.mark.parametrize("factors", [{"x3": 1.1}, {"x2": 1.03, "x7": 1.03}, {"x4": np.nan}], ids=str)
@pytest.mark.parametrize(
    ("product", "through", "sums_in_half"),
    [("Gemm", "Neg", True), ("Gemm", "Neg", False), ("Gemm", "Transpose", True), ("MatMul", "Transpose", True)],
)
def test_no_build_undoes_one_cure_to_try_another(search, product, through, sums_in_half, factors):
    backend = HiddenFaults(factors=factors, sums_in_half=sums_in_half, lacks=WITHOUT_BF16)
    result, builds = search(backend, losing_an_offset(product, through))
    assert len({label.partition(")")[2] for label in builds[3:] if label != "tf32"}) == 1  # the switches
    assert result.outcome.winner.candidate.label == builds[3]
    assert result.outcome.winner.candidate.pinned_products <= 1 + len(factors)


def test_a_fault_behind_a_nan_is_found_by_measuring_again(search):
    result, builds = search(HiddenFaults(factors={"t2": np.nan, "x9": 1.1}, lacks=WITHOUT_BF16))
    assert {"t2", "x9"} <= result.outcome.winner.plan.pinned
    assert len(PRODUCTS & result.outcome.winner.plan.pinned) <= 4
    assert sum("taps" in label for label in builds) == 2


@pytest.mark.parametrize("goal", [{}, {"target_latency": "1.5ms"}], ids=["fastest", "a target that fp32 misses"])
def test_a_fault_that_taps_hide_is_found_by_halving(search, goal):
    result, builds = search(HiddenFaults(factors={"g4": -9}, hides_from_taps=True, lacks=WITHOUT_BF16), **goal)
    assert "g4" in result.outcome.winner.plan.pinned
    assert len(PRODUCTS & result.outcome.winner.plan.pinned) <= len(PRODUCTS) / 2
    assert len(builds) <= 12


def test_rounding_that_an_engine_magnifies_is_pinned_at_its_cause_within_the_segment(search):
    example = chain(BLOCKS, culprit=5)
    result, _ = search(ScriptedBackend(lacks=WITHOUT_BF16), example, workers=3)
    assert example.culprits <= result.outcome.winner.plan.pinned
    assert PRODUCTS.isdisjoint(result.outcome.winner.plan.pinned)


@pytest.mark.study
def test_a_search_that_measured_is_recalled_whole_with_the_same_reasons(search):
    backend = HiddenFaults(factors={"x4": 1.05}, lacks=WITHOUT_BF16)
    first, again = search(backend), search(backend)
    assert again[0].policy.precision == first[0].policy.precision
    assert again[1] == [first[0].outcome.winner.candidate.label]  # this back end keeps no engines


def test_a_proposal_depends_only_on_the_analysis_and_the_history(search, monkeypatch):
    moments = []

    def recording(now):
        moments.append((now, propose(now)))
        return moments[-1][1]

    monkeypatch.setattr(loop, "propose", recording)
    search(HiddenFaults(factors={"t2": np.nan, "x9": 1.1}), workers=3)
    assert sum(bool(proposal) for _, proposal in moments) > 4
    assert [propose(replace(now)) for now, _ in moments[::-1]] == [proposal for _, proposal in moments[::-1]]


def test_a_model_whose_first_candidate_passes_takes_one_build(search):
    assert search(ScriptedBackend(), workers=4)[1] == ["fp16"]


def test_baselines_are_built_on_request_after_the_likely_winner(search):
    result, builds = search(ScriptedBackend(), baselines=True)
    assert builds == ["fp16", "fp32", "tf32", "bf16"]
    assert list(result.policy.evidence.baselines) == ["fp32", "tf32", "fp16", "bf16"]


def test_a_wide_precision_is_built_unasked_where_the_latency_is_too_short_to_depend_on_it(search):
    assert {"fp32", "tf32"} <= set(search(ScriptedTensorRT(slowdown=0.02))[1])


class CannotParse(ScriptedTensorRT):
    def require_parsable(self, model):
        raise InputError("cannot parse the model")

    def build(self, model, plan, profile):
        pytest.fail("it was built")


def test_a_model_that_cannot_be_parsed_is_refused_before_any_build(search):
    with pytest.raises(InputError, match="cannot parse"):
        search(CannotParse())


def test_taps_lie_between_blocks_and_a_shared_mask_narrows_no_place(tmp_path):
    blocks = [
        f"""n{i} = LayerNormalization(x{i}, one)  q{i} = MatMul(n{i}, w)  k{i} = MatMul(n{i}, w)
        v{i} = MatMul(n{i}, w)  turned{i} = Transpose(k{i})  s{i} = MatMul(q{i}, turned{i})  m{i} = Add(s{i}, bias)
        p{i} = Softmax(m{i})  a{i} = MatMul(p{i}, v{i})  y{i} = Add(x{i}, a{i})
        h{i} = MatMul(y{i}, w)  r{i} = Relu(h{i})  x{i + 1} = Add(y{i}, r{i})"""
        for i in range(3)
    ]
    text = f"(float[64,64] x0, float[64] mask) => (float[64,64] x3) {{ bias = Neg(mask) {' '.join(blocks)} }}"
    model = load(parse(text, w=WEIGHT, one=np.ones(64, np.float32)), tmp_path)
    segments = find_segments(model, Regions(model))
    assert [segment.tap for segment in segments] == ["y0", "x1", "y1", "x2", "y2", None]
    assert sorted(name for segment in segments for name in segment.nodes) == sorted(model.nodes)


def test_a_model_with_a_choice_for_its_output_is_measured_by_the_scores_behind_it(search):
    lines = [f"h{i} = MatMul(x{i}, w)  x{i + 1} = Tanh(h{i})" for i in range(10)]
    proto = parse(f"(float[64,64] x0) => (int64[64,1] y) {{ {' '.join(lines)}  y = ArgMax<axis=1>(x10) }}", w=WEIGHT)
    example = Example(proto, lambda seed: {"x0": normal(64, 64, seed=seed)})
    result, _ = search(HiddenFaults(factors={"h3": -1}, lacks=WITHOUT_BF16), example, max_trials=4)
    assert result.outcome.winner.plan.pinned == {"h3", "x4"}


class SlowWithPins(ScriptedBackend):
    def load(self, built, plan):
        runner = super().load(built, plan)
        runner.milliseconds *= 10 if plan.pinned else 1
        return runner


@pytest.mark.parametrize("workers", [1, 3])
def test_a_pinned_engine_that_is_slower_than_tf32_loses_and_is_named(search, workers):
    result, _ = search(SlowWithPins(lacks=WITHOUT_BF16), FAULTS["attention scores overflow"], workers=workers)
    assert result.outcome.winner.plan.default == "tf32"
    assert "much slower than its pins explain" in " ".join(result.outcome.notes)


class HeldToHalf(ScriptedBackend):
    """As TensorRT 8.6, which times kernels and shows nothing inside a fused layer."""

    times_kernels = True

    def load(self, built, plan):
        runner = super().load(built, plan)
        runner.layers = lambda: EngineLayers(total=1, reduced=0, is_held_to_half=bool(plan.pinned))
        return runner


@pytest.mark.parametrize(
    ("example", "rivals"), [(chain(BLOCKS, culprit=5), []), (FAULTS["attention scores overflow"], ["tf32"])]
)
def test_an_engine_that_was_held_to_half_precision_needs_a_rival_only_for_costly_pins(search, example, rivals):
    result, builds = search(HeldToHalf(lacks=WITHOUT_BF16), example, workers=None)
    assert result.outcome.winner.plan.pinned
    assert builds[1:] == rivals


@pytest.mark.parametrize(("share", "rivals"), [(0.95, []), (0.35, ["tf32"])])
def test_an_engine_that_shows_no_half_precision_needs_a_rival_only_if_it_is_too_exact(search, share, rivals):
    backend, example = HeldToHalf(lacks=WITHOUT_BF16, sums_in_half=True), HEALTHY
    ratio = search(backend, example, workers=None)[0].outcome.winner.ratio()
    with mock.patch.object(Sensitivity, "ratio", ratio / share):
        assert search(backend, example, workers=None)[1][1:] == rivals


def with_second_offset(culprit, size):
    """In the tenth block."""
    example = chain(BLOCKS, culprit)
    offset = next(one for one in example.model.graph.initializer if one.name == "offset9")
    offset.CopyFrom(onnx.numpy_helper.from_array(np.float32(size), offset.name))
    return example


class BarelyPassesAtFirst(HiddenFaults):
    def build(self, model, plan, profile):
        built, self.factors = super().build(model, plan, profile), {}
        return built


@pytest.mark.parametrize(("factor", "candidates"), [(1.0085, 2), (1.005, 1)])
def test_a_winner_with_rounding_pins_and_little_margin_gives_way_to_a_safer_one(search, factor, candidates):
    result, _ = search(BarelyPassesAtFirst(factors={"x1": factor}, lacks=WITHOUT_BF16), with_second_offset(5, 64))
    halves = [trial for trial in result.outcome.trials if trial.plan.is_half]
    assert (len(halves), halves[0].passes()) == (candidates, True)
    assert result.outcome.winner is halves[-1]


class RefusesFusedNorms(ScriptedBackend):
    def build(self, model, plan, profile):
        if FUSE_NORMS.targets(plan):
            raise RuntimeError("no tactic")
        return super().build(model, plan, profile)


def test_a_candidate_that_cannot_be_built_is_tried_without_its_rewrites(search):
    result, _ = search(RefusesFusedNorms(lacks=WITHOUT_BF16), FAULTS["layer norm squares an outlier"])
    assert result.outcome.winner.candidate.label == "fp16 + range pins"


def test_the_last_trial_goes_to_fp32_if_nothing_has_passed(search):
    result, _ = search(HiddenFaults(factors={"x4": 1.1}), chain(BLOCKS, culprit=5), workers=4, max_trials=3)
    assert result.outcome.winner.plan.default == "fp32"


def test_a_measurement_also_serves_a_limit_far_below_the_default(search):
    accuracy = {"outputs": {f"x{BLOCKS}": {"tensor_error": 1.2e-3}}}
    result, _ = search(HiddenFaults(factors={"x6": 1.0015}, lacks=WITHOUT_BF16), accuracy=accuracy, max_trials=4)
    assert "x6" in result.outcome.winner.plan.pinned
    assert len(PRODUCTS & result.outcome.winner.plan.pinned) <= 2


def test_a_fusion_that_taps_break_is_broken_by_pins_at_the_same_places(search):
    result, _ = search(HiddenFaults(factors={"x4": 1.1}, hides_from_taps=True, lacks=WITHOUT_BF16), max_trials=4)
    assert "x4" in result.outcome.winner.plan.pinned
    assert PRODUCTS.isdisjoint(result.outcome.winner.plan.pinned)
    assert "a fusion across them is suspected" in result.policy.precision.layers[0].why


def test_diagnose_narrows_a_kernel_fault_from_the_segment_that_taps_show(tmp_path):
    model, data = HEALTHY_CHAIN.save(tmp_path)
    said = []
    (cause,) = diagnose(
        model, data=data, backend=HiddenFaults(factors={"g7": -9}), workers=1, progress=said.append
    ).findings
    assert (cause.cause, cause.subgraph) == ("kernel fault", ("g7",))
    assert "arises among 6 node(s), from h7 on" in cause.evidence
    assert max(int(size) for line in said for size in re.findall(r"a part of (\d+)", line)) == 6


def test_diagnose_blames_rounding_where_the_engine_has_it_and_not_where_emulation_does(tmp_path):
    """As where a builder folds an offset away in one block. Emulation gives that block most of the error."""
    model, data = with_second_offset(2, 300).save(tmp_path)
    nodes = [
        diagnose(model, data=data, backend=one, workers=1).findings[0] for one in ("emulate", ExactIn({"up2", "down2"}))
    ]
    assert [(cause.cause, cause.node) for cause in nodes] == [("rounding", "up2"), ("rounding", "up9")]
    assert nodes[1].evidence.endswith("of the squared error on the engine")


class ExactIn(ScriptedBackend):
    def __init__(self, nodes):
        super().__init__()
        self.nodes = nodes

    def build(self, model, plan, profile):
        return super().build(model, replace(plan, pinned=plan.pinned | self.nodes), profile)


def test_diagnose_calls_a_fault_that_recurs_in_every_block_a_kernel_fault(tmp_path):
    model, data = HEALTHY_CHAIN.save(tmp_path)
    backend = HiddenFaults(factors={f"x{index + 1}": 1.02 for index in range(BLOCKS)})
    (cause,) = diagnose(model, data=data, backend=backend, workers=1).findings
    assert cause.cause == "kernel fault"
    assert set(cause.subgraph) <= backend.factors.keys()


class CostlyFloatLayers(ScriptedBackend):
    def load(self, built, plan):
        runner = super().load(built, plan)
        runner.milliseconds *= 0.97 ** len(plan.quantized)
        return runner


def test_between_a_quantized_engine_that_passes_and_a_faster_one_that_fails_no_rung_is_left_out(search):
    result, _ = search(CostlyFloatLayers(), precisions="int8", accuracy={"tensor_error": 0.0015})
    depths = {one.candidate.parameters.get("depth", 0): one for one in result.outcome.trials if one.plan.quantized}
    assert not depths[result.outcome.winner.candidate.parameters["depth"] - 1].passes()
