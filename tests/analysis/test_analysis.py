import numpy as np
import pytest
from graphs import FAULTS, HEALTHY, MASKED_ATTENTION, ROUNDING, WEIGHT, evaluate, findings_for, load, normal, parse

from precision_tuner.accuracy.reference import make_reference
from precision_tuner.analysis.findings import Findings
from precision_tuner.analysis.ranges import measure_ranges
from precision_tuner.formats.limits import Limits
from precision_tuner.formats.plan import Plan
from precision_tuner.graph.regions import Regions
from precision_tuner.rewrites.rescale import RESCALE
from precision_tuner.samples.shapes import Profile


def required(findings, precision="fp16"):
    return {name for group in findings.required_pins(Plan(precision)) for name in group.nodes}


@pytest.mark.parametrize("fault", FAULTS)
def test_pins_cover_the_cause_and_spare_the_rest(tmp_path, fault):
    example = FAULTS[fault]
    pinned = required(findings_for(example.model, example.samples(), tmp_path))
    assert example.culprits <= pinned
    assert not example.innocent & pinned


def test_a_healthy_model_needs_nothing(tmp_path):
    findings = findings_for(HEALTHY.model, HEALTHY.samples(), tmp_path)
    assert not required(findings)
    assert not findings.masks
    assert not findings.missing_guards(Plan("fp16"))


def test_bf16_needs_no_pins_for_range(tmp_path):
    example = FAULTS["attention scores overflow"]
    assert not required(findings_for(example.model, example.samples(), tmp_path), "bf16")


def test_a_mask_constant_is_softened_and_attention_stays_unpinned(tmp_path):
    findings = findings_for(MASKED_ATTENTION.model, MASKED_ATTENTION.samples(), tmp_path)
    assert findings.masks == {"lowest"}
    assert not required(findings)


def test_a_huge_constant_that_matters_is_no_mask(tmp_path):
    proto = parse("(float[8,64] x) => (float[8,64] y) { sharp = Mul(x, gain) y = Softmax(sharp) }", gain=1e5)
    findings = findings_for(proto, [{"x": normal(8, 64, scale=1e-5)}], tmp_path)
    assert not findings.masks
    assert "sharp" in required(findings)


def test_a_bound_beyond_fp16_needs_no_pin(tmp_path):
    proto = parse("(float[8,64] x) => (float[8,64] y) { y = Clip(x, low, high) }", low=-3e38, high=3e38)
    findings = findings_for(proto, [{"x": normal(8, 64)}], tmp_path)
    assert not findings.masks
    assert not required(findings)


def test_an_epsilon_that_no_sample_needs_is_pinned_all_the_same(tmp_path):
    findings = findings_for(FAULTS["epsilon flushes to zero"].model, [{"x": normal(8, 64)}], tmp_path)
    assert required(findings) == {"square", "total", "guarded", "length", "unit"}
    assert [group.guard for group in findings.missing_guards(Plan("fp16"))] == ["epsilon"]


def test_only_a_product_of_in_range_values_is_rescaled(tmp_path):
    proto = parse("(float[8,64] x) => (float[8,64] y) { h = MatMul(x, w) y = MatMul(h, w) }", w=WEIGHT * 40)
    findings = findings_for(proto, [{"x": normal(8, 64, scale=1000)}], tmp_path)
    assert RESCALE.targets(findings.guards("fp16").plan) == {"h"}
    assert not RESCALE.targets(findings.guards("bf16").plan)


def test_ranges_are_the_true_extremes_over_all_samples(tmp_path):
    samples = HEALTHY.samples()
    ranges = measure_ranges(load(HEALTHY.model, tmp_path), [sample.copy for sample in samples])
    assert ranges.peak["y"] == pytest.approx(max(np.abs(evaluate(HEALTHY.model, s)["y"]).max() for s in samples))
    assert ranges.peak["h"] == pytest.approx(max(np.abs(sample["x"] @ WEIGHT).max() for sample in samples))
    assert ranges.peak["w"] == np.abs(WEIGHT).max()


def test_regions_are_found_without_names(tmp_path):
    assert Regions(load(ROUNDING.model, tmp_path)).norms == [
        {"mean", "centred", "square", "variance", "deviation", "normed"}
    ]
    attention = Regions(load(MASKED_ATTENTION.model, tmp_path))
    assert {"scores", "masked", "weights", "mixed"} <= attention.attentions[0]
    assert "hidden" not in attention.attention_nodes
    residual = Regions(load(FAULTS["residual passes 65504 through the model's own Cast"].model, tmp_path))
    assert residual.residuals == {"stream"}


def test_a_reason_gives_the_figure_of_its_own_nodes(tmp_path):
    proto = parse(
        """(float[4] x) => (float[4] y, float[4] z) {
            big = Mul(x, gain)  huge = Mul(big, big)  y = Sqrt(huge)  square = Mul(x, x)  z = Sqrt(square) }""",
        gain=100.0,
    )
    model = load(proto, tmp_path)
    reference = make_reference(model, {"0": {"x": np.full(4, 100, np.float32)}}, Profile(), Limits())
    groups = Findings.of(model, reference, reference.cases).guards("fp16").groups
    (headroom,) = (group for group in groups if "square" in group.nodes)
    assert headroom.why.endswith("Mul reaches 1.6e5")
