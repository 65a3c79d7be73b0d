"""Nodes inside If, Loop and Scan are tuned one by one. ONNX's evaluator judges the exported graph."""

import json
from dataclasses import replace
from importlib.util import find_spec

import numpy as np
import onnx
import pytest
from editing import edit
from graphs import BRANCHING, WEIGHT, Example, evaluate, findings_for, load, normal, parse, relative_error
from onnx import TensorProto
from scripted import HiddenFaults

from precision_tuner import InputError, diagnose, export, tune, verify
from precision_tuner.accuracy.fp32 import Fp32Runner
from precision_tuner.accuracy.reference import make_reference
from precision_tuner.analysis.ranges import measure_ranges
from precision_tuner.backends.tensorrt.builder import Builder
from precision_tuner.backends.tensorrt.library import Library
from precision_tuner.exports.ort_tensorrt import provider_options
from precision_tuner.exports.trtexec import trtexec_options
from precision_tuner.formats.limits import Limits
from precision_tuner.formats.plan import Plan
from precision_tuner.formats.policy import PrecisionRules
from precision_tuner.graph.flat import flat
from precision_tuner.graph.model import all_nodes, nested_graphs
from precision_tuner.graph.regions import Regions
from precision_tuner.graph.surgery import Surgery
from precision_tuner.lowering.typed import typed_graph
from precision_tuner.lowering.types import assign_types
from precision_tuner.policies.rules import resolve_rules
from precision_tuner.rewrites.fused_norms import FUSE_NORMS
from precision_tuner.rewrites.masks import SAFE_MASKS
from precision_tuner.rewrites.rescale import RESCALE
from precision_tuner.samples.shapes import Profile

pytestmark = pytest.mark.usefixtures("inline_workers", "no_study")

ROWS = "float[8,64]"
OTHER = f"else_branch = no () => ({ROWS} other) {{ other = MatMul(x, w) }}"
# In each, `STEPS` make `r` from `a`.
HOLDERS = {
    "If": f"y = If(flag) <then_branch = yes () => ({ROWS} r) {{ a = MatMul(x, w)  STEPS }}, {OTHER}>",
    "nested If": f"""y = If(flag) <then_branch = yes () => ({ROWS} inner) {{ a = MatMul(x, w)
        inner = If(again) <then_branch = deep () => ({ROWS} r) {{ STEPS }},
                           else_branch = flat () => ({ROWS} n) {{ n = Neg(a) }}> }}, {OTHER}>""",
    "Loop": f"""y = Loop(two, yes, x) <body = step (int64 i, bool go, {ROWS} s) => (bool on, {ROWS} r) {{
        on = Identity(go)  a = MatMul(s, w)  STEPS }}>""",
    "Scan": f"""last, each = Scan(x, gains) <num_scan_inputs = 1,
        body = step ({ROWS} s, float[1] gain) => ({ROWS} next, {ROWS} r) {{
        next = Mul(s, gain)  a = MatMul(s, w)  STEPS }}>  y = ReduceMean<axes=[0], keepdims=0>(each)""",
}
FAULTS = {
    "overflow": "k = Constant<value=float {1e6}>()  big = Mul(a, k)  r = Div(big, k)",
    "mask": """fill = Constant<value=float {-3.4e38}>()  bias = Mul(hidden, fill)  scores = Add(a, bias)
        odds = Softmax<axis=-1>(scores)  r = MatMul(odds, w)""",
    "norm": """wide = Mul(a, three_hundred)  mean = ReduceMean<axes=[-1]>(wide)  centred = Sub(wide, mean)
        power = Constant<value=float {2}>()  square = Pow(centred, power)  variance = ReduceMean<axes=[-1]>(square)
        tiny = Constant<value=float {1e-5}>()  safe = Add(variance, tiny)  deviation = Sqrt(safe)
        unit = Div(centred, deviation)  r = Mul(unit, scale)""",
    "epsilon": """size = ReduceL1<axes=[-1]>(a)  tiny = Constant<value=float {1e-9}>()  safe = Add(size, tiny)
        r = Div(a, safe)""",
    "rounding": "low = Softsign(a)  up = Add(low, offset)  down = Sub(up, offset)  r = MatMul(down, w)",
    "large product": "big = MatMul(a, huge)  r = Div(big, ten_thousand)",
}
WEIGHTS = {
    "w": WEIGHT,
    "huge": WEIGHT * 3e4,
    "hidden": np.float32(np.arange(64) >= 48),
    "scale": 1 + normal(64, seed=3, scale=0.1),
    "gains": np.float32([[0.5], [1], [1]]),
    "three_hundred": 300.0,
    "ten_thousand": 1e4,
    "offset": 3000.0,
    "two": np.int64(2),
    "yes": True,
}
SIGNATURE = f"({ROWS} x, bool flag, bool again) => ({ROWS} y)"
everywhere = pytest.mark.parametrize("holder", HOLDERS)


def named(proto):
    for node in all_nodes(proto):
        node.name = node.output[0]
    return proto


def graph(text, **weights):
    return named(parse(f"{SIGNATURE} {{ {text} }}", **WEIGHTS | weights))


def holding(holder, fault):
    return graph(HOLDERS[holder].replace("STEPS", FAULTS[fault]))


def inputs(seed, flag=None, scale=1.0):
    """Any three seeds in a row run every body."""
    flag = seed % 3 != 1 if flag is None else flag
    return {"x": normal(8, 64, seed=seed, scale=scale), "flag": np.array(flag), "again": np.array(seed % 3 == 0)}


class Tuned:
    def __init__(self, proto, folder, make_inputs=inputs, **options):
        self.proto = proto
        self.model, self.data = Example(proto, make_inputs).save(folder, 8)
        self.result = tune(self.model, data=self.data, backend="emulate", precisions="fp16", **options)
        self.plan, self.policy = self.result.outcome.winner.plan, self.result.written[0]
        self.typed = export(self.policy).path

    def error(self, sample):
        return relative_error(evaluate(self.typed, sample)["y"], evaluate(self.proto, sample)["y"])

    def type_of(self, node):
        """Of its first input in the exported graph."""
        proto = onnx.shape_inference.infer_shapes(onnx.load(self.typed))
        values = {one.name: one for body in nested_graphs(proto.graph) for one in [*body.value_info, *body.input]}
        (found,) = (one for one in all_nodes(proto) if one.name == node)
        return values[found.input[0]].type.tensor_type.elem_type


@everywhere
@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_inside_is_cured_and_the_product_before_it_stays_in_fp16(tmp_path, holder, fault):
    tuned, sample = Tuned(holding(holder, fault), tmp_path), inputs(99)
    sample["x"][0] *= fault != "epsilon"
    model = load(tuned.proto, tmp_path)
    plain = typed_graph(model, Plan("fp16", also_half=tuned.plan.also_half))
    if fault != "mask":  # which converting the weights clamps
        assert relative_error(evaluate(plain.path, sample)["y"], evaluate(tuned.proto, sample)["y"]) > 0.05
    assert tuned.error(sample) < 0.005
    assert tuned.type_of("a") == TensorProto.FLOAT16
    rewritten = {"mask": (SAFE_MASKS, "fill"), "norm": (FUSE_NORMS, "square"), "large product": (RESCALE, "big")}
    if fault in rewritten:
        assert rewritten[fault][1] in rewritten[fault][0].targets(tuned.plan)
        assert tuned.plan.pinned <= {"r"}
    assert not tuned.result.outcome.risks


@everywhere
@pytest.mark.parametrize(
    ("fault", "cause", "nodes"),
    [
        ("overflow", "overflow", {"big"}),
        ("rounding", "rounding", {"low", "up", "down"}),
        ("norm", "overflow", {"square"}),
    ],
)
def test_the_diagnosis_names_the_inner_node(tmp_path, holder, fault, cause, nodes):
    model, data = Example(holding(holder, fault), inputs).save(tmp_path)
    found = diagnose(model, data=data, backend="emulate", share=tmp_path / "report.json").findings[0]
    assert (found.cause, found.node in nodes) == (cause, True)
    shared = json.loads((tmp_path / "report.json").read_text())["findings"][0]["node"]
    assert list(flat(load(holding(holder, fault), tmp_path)).nodes)[shared["position"]] == found.node


@pytest.mark.skipif(not find_spec("tensorrt_rtx"), reason="the test extra installs TensorRT-RTX on x86-64 Linux only")
@everywhere
@pytest.mark.parametrize("fault", ["overflow", "mask", "norm", "large product"])
def test_tensorrt_builds_the_guarded_graph(tmp_path, holder, fault):
    import tensorrt_rtx as trt

    findings = findings_for(holding(holder, fault), map(inputs, range(3)), tmp_path)
    builder = Builder(Library(trt))
    prepared = builder.prepare(findings.model.main, findings.guards("fp16").plan, Profile())
    prepared.config.num_compute_capabilities = 1
    prepared.config.set_compute_capability(trt.ComputeCapability.SM89, 0)
    layers = {layer.name: layer for layer in map(prepared.network.get_layer, range(prepared.network.num_layers))}
    assert layers["a"].get_input(0).dtype == trt.DataType.HALF
    assert len(builder.build(prepared)) > 0


@pytest.mark.parametrize("fault", ["overflow", "mask", "norm"])
def test_a_branch_that_no_sample_runs_stays_in_fp32_as_it_is_and_the_policy_says_so(tmp_path, fault):
    tuned = Tuned(holding("If", fault), tmp_path, lambda seed: inputs(seed, flag=False))
    assert (tuned.type_of("a"), tuned.type_of("other")) == (TensorProto.FLOAT, TensorProto.FLOAT16)
    assert tuned.error(inputs(99, flag=True)) == 0
    assert not tuned.plan.rewrites
    assert tuned.policy.read_text().count("no sample runs the then_branch of y") == 2  # the rule, and a note


def test_a_tf32_winner_says_so_too(tmp_path):
    model, data = Example(holding("If", "overflow"), lambda seed: inputs(seed, flag=False)).save(tmp_path)
    (risk,) = tune(model, data=data, backend="emulate", precisions="tf32").outcome.risks
    assert risk.startswith("no sample runs the then_branch of y, which is in tf32")


def test_the_body_of_another_operator_cannot_be_measured_and_stays_in_fp32(tmp_path):
    proto = graph(
        f"""a = MatMul(x, w)  items = SequenceConstruct(a)  first = Constant<value=int64 {{0}}>()
        made = SequenceMap(items) <body = each ({ROWS} item) => ({ROWS} r) {{
        big = Mul(item, gain)  r = Div(big, gain) }}>  y = SequenceAt(made, first)""",
        gain=1e6,
    )
    assert {"big", "r"} <= findings_for(proto, [inputs(0)], tmp_path).guards("fp16").plan.pinned


def test_a_branch_that_only_a_probe_runs_counts_as_never_run(tmp_path):
    proto = graph(
        f"""size = ReduceL1<keepdims=0>(x)  silent = Less(size, quiet)
        y = If(silent) <then_branch = yes () => ({ROWS} r) {{ r = Exp(x) }}, {OTHER}>""",
        quiet=0.3,
    )
    assert "r" in Tuned(proto, tmp_path).plan.pinned


def test_each_branch_has_headroom_though_the_loudest_sample_runs_only_one(tmp_path):
    proto = graph(
        f"""y = If(flag) <then_branch = yes () => ({ROWS} r) {{
        big = Mul(x, gain)  r = Div(big, gain) }}, {OTHER}>""",
        gain=7000.0,
    )
    tuned = Tuned(proto, tmp_path, lambda seed: inputs(seed, scale=2.0 if seed % 3 == 1 else 1.0))
    assert tuned.error(inputs(99, scale=4.0)) < 0.005


def test_a_rewrite_is_checked_in_a_branch_that_the_first_sample_does_not_run(tmp_path):
    """Scores this far apart show through a smaller fill."""
    steps = FAULTS["mask"].replace("scores = Add(a, bias)", "far = Mul(a, ten_thousand)  scores = Add(far, bias)")
    proto = graph(HOLDERS["If"].replace("STEPS", steps))
    findings = findings_for(proto, [inputs(seed, flag=seed == 3) for seed in range(4)], tmp_path)
    steered = replace(findings, cases=findings.cases[:1])
    assert (set(steered.fills), steered.masks) == ({"fill"}, frozenset())


def test_a_mask_that_is_made_outside_a_loop_and_carried_through_it_is_replaced(tmp_path):
    proto = graph(
        f"""bias = Mul(hidden, fill)
        y, unused = Loop(two, yes, x, bias) <body = step (int64 i, bool go, {ROWS} s, float[64] b)
            => (bool on, {ROWS} r, float[64] same) {{ on = Identity(go)  same = Identity(b)
            scores = Add(s, b)  odds = Softmax<axis=-1>(scores)  r = MatMul(odds, w) }}>""",
        fill=-3.4e38,
    )
    tuned = Tuned(proto, tmp_path)
    assert (SAFE_MASKS.targets(tuned.plan), tuned.type_of("scores")) == ({"fill"}, TensorProto.FLOAT16)
    assert tuned.error(inputs(99)) < 0.005


def test_an_epsilon_is_followed_out_of_a_branch_to_its_division(tmp_path):
    proto = graph(
        f"""size = Abs(x)  safe = If(flag) <then_branch = yes () => ({ROWS} p) {{ p = Add(size, tiny) }},
        else_branch = no () => ({ROWS} q) {{ q = Softplus(size) }}>  y = Div(x, safe)""",
        tiny=1e-9,
    )
    groups = findings_for(proto, map(inputs, range(3)), tmp_path).required_pins(Plan("fp16"))
    assert {"p", "y"} <= {name for group in groups if group.guard == "epsilon" for name in group.nodes}


def test_scores_that_leave_a_branch_keep_their_order(tmp_path):
    proto = graph(
        f"""scores = If(flag) <then_branch = yes () => ({ROWS} p) {{ up = Add(x, nine)  p = Sigmoid(up) }},
        {OTHER}>  y = Neg(scores)""",
        nine=9.0,
    )
    groups = findings_for(proto, map(inputs, range(3)), tmp_path).required_pins(Plan("fp16"))
    assert [group.nodes for group in groups if group.guard == "saturation"] == [{"p", "y"}]


COUNTING = graph(
    f"""end, y = Loop(two, yes, start, x) <body = step (int64 i, bool go, float c, {ROWS} s)
        => (bool on, float n, {ROWS} r) {{ on = Identity(go)  more = Add(c, one)  n = Identity(more)
        wave = Sin(c)  a = MatMul(s, w)  r = Add(a, wave) }}>""",
    start=4097.0,
    one=1.0,
)


def test_a_carried_value_is_not_rounded_between_pinned_nodes(tmp_path):
    tuned = Tuned(COUNTING, tmp_path)
    assert tuned.plan.pinned == {"more", "n", "wave"}
    assert tuned.error(inputs(99)) < 0.005
    assert Regions(flat(load(COUNTING, tmp_path))).bridges(frozenset({"more"})) == {"n"}


@pytest.mark.parametrize("trips", [0, 3])
def test_ranges_cover_every_trip_and_leave_out_what_never_ran(tmp_path, trips):
    proto = graph(
        f"""y = Loop(trips, yes, x) <body = step (int64 i, bool go, {ROWS} s) => (bool on, {ROWS} r) {{
        on = Identity(go)  r = If(flag) <then_branch = yes () => ({ROWS} p) {{ p = Div(s, half) }},
                                         else_branch = no () => ({ROWS} q) {{ q = Log(s) }}> }}>""",
        trips=np.int64(trips),
        half=0.5,
    )
    sample = inputs(0)
    ranges, peak = measure_ranges(load(proto, tmp_path), [sample.copy]), np.abs(sample["x"]).max()
    expected = {"s": 4 * peak, "p": 8 * peak, "r": 8 * peak} if trips else {}
    assert {name: ranges.peak[name] for name in ranges.peak.keys() & set("spqr")} == expected
    assert ranges.least.get("s") == (np.abs(sample["x"]).min() if trips else None)
    assert ranges.shapes["p"] == (8, 64)


def test_a_new_node_goes_to_the_innermost_graph_that_holds_its_readers(tmp_path):
    surgery = Surgery(load(holding("nested If", "rounding"), tmp_path))
    up, other = surgery.nodes["up"], surgery.nodes["other"]
    shared = surgery.add("Abs", surgery.sources["x"])
    up.inputs[1], other.inputs[0] = surgery.add("Sin", surgery.add("Cos", shared)), shared
    surgery.add_after(surgery.nodes["a"], "Tanh")
    edited = flat(surgery.finish())
    onnx.checker.check_model(edited.path, full_check=True)
    holders = {edited.nodes[name].op_type: getattr(edited.body_of.get(name), "holder", None) for name in surgery.added}
    assert holders == {"Abs": None, "Tanh": "y", "Cos": "inner", "Sin": "inner"}


def test_only_a_policy_with_the_key_selects_inner_nodes(tmp_path):
    model = load(holding("nested If", "overflow"), tmp_path)
    rules = {"default": "fp16", "layers": [{"precision": "fp32", "nodes": ["*"]}]}
    assert resolve_rules(PrecisionRules(**rules), model) == Plan("fp16", frozenset("y"))
    assert resolve_rules(PrecisionRules(**rules, inner_nodes=True), model).pinned == set(flat(model).nodes)
    assert flat(model).fingerprint == model.fingerprint


def test_the_key_is_written_only_where_it_is_needed_and_its_absence_is_explained(tmp_path):
    healthy = Tuned(graph(HOLDERS["If"].replace("STEPS", "r = Relu(a)")), tmp_path)
    assert "inner_nodes" not in healthy.policy.read_text()
    (folder := tmp_path / "faulty").mkdir()
    faulty = Tuned(holding("If", "overflow"), folder)
    edit(faulty.policy, "  inner_nodes: true\n", "")
    with pytest.raises(InputError, match="Add `inner_nodes: true`"):
        export(faulty.policy)


@pytest.mark.parametrize(
    ("plan", "in_half"),
    [
        (Plan("fp16"), set()),
        (Plan("fp16", frozenset("y"), also_half=frozenset("y")), set()),
        (Plan("fp16", frozenset({"inner"}), also_half=frozenset("y")), {"y", "a", "other"}),
    ],
)
def test_a_holder_in_fp32_keeps_all_that_is_inside_it_there(tmp_path, plan, in_half):
    types = assign_types(load(holding("nested If", "overflow"), tmp_path), plan)
    assert {name for name, assigned in types.items() if assigned.precision == "fp16"} == in_half


def test_always_fp32_takes_an_inner_node_or_a_whole_holder_and_the_result_says_so(tmp_path):
    proto = graph(f"h = Relu(x)  {HOLDERS['If'].replace('STEPS', 'r = MatMul(h, w)')}")
    earlier = Tuned(proto, tmp_path)
    (job := tmp_path / "job.yaml").write_text("model: model.onnx\nalways_fp32: [r]\n")
    with pytest.raises(InputError, match="breaks the job's always_fp32 or never_int8 at 'r'"):
        verify(earlier.policy, job=job, backend="emulate")
    options = {"data": earlier.data, "backend": "emulate", "precisions": "fp16"}
    again = tune(earlier.model, start_from=earlier.policy, always_fp32=["r"], **options).outcome
    assert (again.winner.plan.pinned, again.winner.plan.also_half, again.notes) == ({"r"}, {"y"}, [])
    whole = tune(earlier.model, always_fp32=["y"], output=tmp_path / "whole.policy.yaml", **options).outcome
    assert whole.risks == ["everything inside the If y stays in fp32"]


def test_an_inner_pin_is_named_for_trtexec_and_refused_where_it_cannot_be_held(tmp_path):
    model = load(holding("Loop", "overflow"), tmp_path)
    plan = Plan("fp16", frozenset({"big", "r"}), allow_tf32=True, also_half=frozenset("y"))
    assert "--layerPrecisions=" in (options := " ".join(trtexec_options(model, plan, Profile(), 8, weak=True)[1]))
    assert all(spec in options for spec in ("a:fp16", "big:fp32", "big/1:fp32", "r:fp32"))
    with pytest.raises(InputError, match="no per-layer precision"):
        provider_options(model, plan, Profile())


def test_branches_that_share_their_names_are_told_apart_by_a_prefix(tmp_path):
    proto = holding("If", "rounding")
    proto.graph.node[0].attribute[1].g.node[0].name = "a"
    assert list(flat(load(proto, tmp_path)).nodes) == ["y", "a", "low", "up", "down", "r", "else_branch/a"]


def test_an_engine_fault_inside_a_loop_is_measured_with_taps_in_the_main_graph(tmp_path):
    loop = HOLDERS["Loop"].replace("STEPS", "r = Softsign(a)").replace("y = Loop(two, yes, x)", "z = Loop(two, yes, h)")
    proto = graph(f"h = MatMul(x, w)  {loop}  g = MatMul(z, w)  y = MatMul(g, w)")
    (model, data), lines = Example(proto, inputs).save(tmp_path), []
    backend = HiddenFaults(factors={"r": 1.1}, lacks={"bf16": "as in TensorRT 8.6"})
    plan = tune(model, data=data, backend=backend, workers=1, progress=lines.append).outcome.winner.plan
    assert any(line.endswith("arises between h and z") for line in lines)
    assert (plan.default, "r" in plan.pinned, plan.pinned & set("hgy")) == ("fp16", True, set())


def test_the_messages_count_inner_nodes(tmp_path):
    lines = []
    Tuned(holding("nested If", "overflow"), tmp_path, progress=lines.append)
    assert any(line.startswith("7 nodes") for line in lines)


@everywhere
@pytest.mark.parametrize("fill", ["-3.4e38", "-inf"])
@pytest.mark.parametrize("masked", [16, 64])
def test_attention_in_a_body_relaxes_the_gate_only_where_a_row_is_wholly_masked(tmp_path, holder, fill, masked):
    steps = "scores = Where(is_hidden, fill, a)  odds = Softmax<axis=-1>(scores)  r = MatMul(odds, w)"
    proto = graph(HOLDERS[holder].replace("STEPS", steps), is_hidden=np.arange(64) < masked, fill=float(fill))
    samples = {str(seed): inputs(seed) for seed in (0, 1)}
    reference = make_reference(load(proto, tmp_path), samples, Profile(), Limits(expect_nan=True))
    runs_it = {"0": True, "1": holder in ("Loop", "Scan")}
    assert [case.has_blind_rows for case in reference.cases[:2]] == [masked == 64 and runs_it[name] for name in "01"]


def test_a_branch_that_runs_only_on_empty_tensors_counts_as_unrun_in_every_command(tmp_path):
    proto = parse(
        """(float[N,64] x, int64 mode) => (float[N,64] y) { flag = Equal(mode, seven)  y = If(flag) <
            then_branch = t () => (float[N,64] a) { m = MatMul(x, w)  big = Mul(m, k)  a = Div(big, k) },
            else_branch = e () => (float[N,64] b) { b = MatMul(x, w) }> }""",
        w=WEIGHT,
        k=3e4,
        seven=np.int64(7),
    )
    tuned = Tuned(
        named(proto), tmp_path, lambda seed: {"x": normal(4 * (seed % 2), 64), "mode": np.array(7 - seed % 2)}
    )
    assert tuned.error({"x": normal(4, 64), "mode": np.array(7)}) < 0.01
    checked, examined = (
        verify(tuned.policy, backend="emulate"),
        diagnose(tuned.model, data=tuned.data, backend="emulate"),
    )
    for notes in (tuned.result.outcome.risks, checked.notes, examined.notes):
        assert "the nodes that read its results are unchecked" in " ".join(notes)


@pytest.mark.parametrize(("opset", "axis", "is_blind"), [(17, 0, False), (17, 1, True), (12, 0, False), (12, 1, True)])
def test_a_wholly_masked_row_lies_along_the_softmaxs_own_axis(tmp_path, opset, axis, is_blind):
    proto = parse(
        f"""({ROWS} x) => ({ROWS} y) {{
            scores = Add(x, bias)  odds = Softmax<axis={axis}>(scores)  y = MatMul(odds, w) }}""",
        opset,
        bias=np.float32(np.arange(8)[:, None] < 2) * np.float32(-1e9),
        w=WEIGHT,
    )
    reference = make_reference(load(proto, tmp_path), {"0": {"x": normal(8, 64)}}, Profile(), Limits())
    assert reference.cases[0].has_blind_rows == is_blind


def test_an_infinite_fill_does_not_hide_the_largest_negative_score(tmp_path):
    proto = parse(
        "(float[4] x) => (float[4] y) { scores = Where(is_hidden, fill, x)  y = Softmax(scores) }",
        is_hidden=np.arange(4) == 0,
        fill=-np.inf,
    )
    findings = findings_for(proto, [{"x": np.float32([1, 2, 3, -4e4])}], tmp_path)
    assert findings.ranges_under(Plan("fp32")).peak["scores"] == 4e4


def test_a_branch_that_did_not_run_has_no_range_even_if_a_reduction_never_gives_minus_infinity(tmp_path, monkeypatch):
    run, lowest = Fp32Runner.run, np.finfo(np.float32).min
    model, samples = load(BRANCHING.model, tmp_path), [BRANCHING.make_inputs(0).copy]
    expected = measure_ranges(model, samples).peak

    def saturating(runner, inputs):
        return {
            name: np.where(one == -np.inf, lowest, one).astype(one.dtype) if one.dtype.kind == "f" else one
            for name, one in run(runner, inputs).items()
        }

    monkeypatch.setattr(Fp32Runner, "run", saturating)
    assert measure_ranges(model, samples).peak == expected
