"""`tune diagnose`. Engines here are scripted, with injected faults, and say nothing about TensorRT."""

import json

import field_faults
import numpy as np
import onnx
import pytest
from graphs import BRANCHING, FAULTS, HEALTHY, WEIGHT, Example, chain, evaluate, normal, parse, relative_error
from kinds import SHAPE_INPUT
from scripted import FaultyTensorRT

from precision_tuner import InputError, MachineError, diagnose, export, tune, verify
from precision_tuner.cli.console import print_result
from precision_tuner.cli.verdicts import diagnosis_lines

pytestmark = pytest.mark.usefixtures("inline_workers", "no_study")

MISFUSED = "fuses MatMul, Add and Sqrt wrongly"


@pytest.fixture
def gpu():
    return FaultyTensorRT()


def found(result):
    return [(finding.cause, finding.node, finding.sample) for finding in result.findings if not finding.probe]


def emulated(example, folder, **options):
    model, data = example.save(folder)
    return diagnose(model, data=data, backend="emulate", **options)


@pytest.mark.parametrize(
    ("example", "precision", "cause", "node"),
    [
        (FAULTS["layer norm squares an outlier"], "fp16", "overflow", "square"),
        (field_faults.HALF_MODEL_WITH_ITS_OWN_CASTS, "fp16", "overflow", "square"),
        (FAULTS["residual passes 65504 through the model's own Cast"], "fp16", "overflow", "stream"),
        (FAULTS["attention scores overflow"], "fp16", "overflow", "scores"),
        (field_faults.TWO_MASKS, "fp16", "mask constant", "causal"),
        (field_faults.MASK_MULTIPLIER, "fp16", "mask constant", "penalty"),
        (FAULTS["additive mask input with a fully padded row"], "fp16", "mask constant", "masked"),
        (FAULTS["additive mask input with a fully padded row"], "bf16", "mask constant", "masked"),
        (FAULTS["epsilon flushes to zero"], "fp16", "underflow", "guarded"),
        (FAULTS["weights flush to zero and are divided by"], "fp16", "underflow", "small"),
        (FAULTS["weights overflow"], "fp16", "overflow", "big"),
        (FAULTS["sum of squares overflows"], "fp16", "overflow", "total"),
        (field_faults.ROTARY, "bf16", "index arithmetic", "real"),
        (FAULTS["length arithmetic loses digits"], "bf16", "index arithmetic", "real"),
        (field_faults.BOX_OVERLAP, "fp16", "overflow", "area"),
        (FAULTS["convolutions grow the signal"], "fp16", "overflow", "third"),
        (field_faults.CANCELLING, "tf32", "tf32", "y"),
        (BRANCHING, "fp16", "overflow", "node_of_big"),
        (chain(4, culprit=2), "fp16", "rounding", "up2"),
    ],
)
def test_each_fault_is_named_with_its_first_node_and_then_cured(tmp_path, example, precision, cause, node):
    assert [entry[:2] for entry in found(emulated(example, tmp_path, precision=precision))] == [(cause, node)]
    precisions = "tf32,fp32" if precision == "tf32" else precision
    policy = tune(tmp_path / "model.onnx", data=tmp_path / "samples", backend="emulate", precisions=precisions).policy
    assert policy.precision.default == precision
    assert policy.precision.split_factors == ([node] if precision == "tf32" else None)
    typed = export(tmp_path / "model.policy.yaml").path
    for sample in example.samples(2) if precision != "tf32" else []:  # in true half precision, by ONNX's own evaluator
        actual = evaluate(typed, sample)
        for name, expected in evaluate(example.model, sample).items():
            assert relative_error(actual[name], expected) < 0.02


def test_a_healthy_model_has_no_findings_and_exits_0(cli, tmp_path):
    HEALTHY.save(tmp_path)
    run = cli("diagnose", "--data", "samples", "--json")
    assert (run.returncode, json.loads(run.stdout)["findings"]) == (0, [])


def test_each_fault_comes_with_its_own_sample(cli, tmp_path):
    proto = parse(
        """(float[8,64] x, int64[16] length) => (float[8,64] y, int64[16] frames) {
            square = Mul(x, x)  y = Sqrt(square)  real = Cast<to=1>(length)  frames = Cast<to=7>(real) }"""
    )

    def inputs(seed):
        x = normal(8, 64, seed=seed, scale=300 if seed == 1 else 1)
        return {"x": x, "length": np.arange(16) + (9000 if seed == 2 else 0)}

    Example(proto, inputs).save(tmp_path)
    run = cli("diagnose", "--data", "samples", "--json")
    findings = [(entry["cause"], entry["node"], entry["sample"]) for entry in json.loads(run.stdout)["findings"]]
    assert run.returncode == 1
    assert findings == [("overflow", "square", "sample 1.npz"), ("index arithmetic", "real", "sample 2.npz")]


def test_a_fault_that_hides_behind_an_overflow_is_found_too(tmp_path):
    proto = parse(
        """(float[8,64] x) => (float[8,64] y) {
            big = Mul(x, gain)  soft = Softsign(big)  h = MatMul(soft, w)  up = Add(h, offset)
            y = Sub(up, offset) }""",
        gain=np.full(64, 1e6, np.float32),
        w=WEIGHT,
        offset=3000.0,
    )
    result = emulated(Example(proto, lambda seed: {"x": normal(8, 64, seed=seed)}), tmp_path)
    assert [entry[:2] for entry in found(result)] == [("overflow", "big"), ("rounding", "up")]


def test_an_embedding_model_with_external_weights_is_judged_on_its_pooled_embeddings(tmp_path):
    model, data = field_faults.EMBEDDER.save(tmp_path)
    onnx.save(onnx.load(model), model, save_as_external_data=True, location="weights.bin")
    options = {"data": data, "backend": "emulate", "accuracy": {"outputs": {"hidden": {"pooled_cosine": 0.999}}}}
    assert [entry[:2] for entry in found(diagnose(model, **options))] == [("overflow", "square")]
    result = tune(model, precisions="fp16", **options)
    assert "square" in result.outcome.winner.plan.pinned
    assert result.policy.evidence.shapes["input_ids"] == {"min": "1x128", "opt": "8x128", "max": "8x128"}
    assert any("pooled" in rule for rule in result.policy.evidence.metrics["hidden"])


@pytest.mark.parametrize(
    ("example", "probe"),
    [(field_faults.UNIT_LENGTH, "the zeros probe"), (field_faults.MEAN_POOLING, "the padded row probe")],
)
def test_a_probe_finds_what_the_samples_miss_and_is_reported_apart(tmp_path, example, probe):
    result = emulated(example, tmp_path)
    (finding,) = result.findings
    assert (finding.cause, finding.node, finding.sample, finding.probe) == ("underflow", "guarded", probe, True)
    assert "an epsilon" in finding.evidence
    text = "\n".join(diagnosis_lines(result))
    assert "passes on your samples" in text
    assert "Faults on probes" in text


def test_a_sample_of_zeros_then_earns_the_pins(tmp_path):
    model, data = field_faults.UNIT_LENGTH.save(tmp_path)
    np.savez(data / "zeros.npz", x=np.zeros((8, 64), np.float32))
    assert "guarded" in tune(model, data=data, backend="emulate", precisions="fp16").outcome.winner.plan.pinned
    assert found(diagnose(model, data=data, backend="emulate")) == [("underflow", "guarded", "sample zeros.npz")]


@pytest.mark.processes
def test_an_engine_that_is_wrong_in_fp32_is_narrowed_and_can_be_shared(gpu, tmp_path):
    gpu.fault = MISFUSED
    model, data = field_faults.SPEECH.save(tmp_path)
    (data / "0.npz").rename(data / "secret.npz")
    result = diagnose(
        model, backend=gpu, data=data, workers=2, share=tmp_path / "share.json", subgraph=tmp_path / "part.onnx"
    )
    (finding,) = result.findings
    assert (finding.cause, finding.subgraph) == ("wrong in fp32", ("secret_d", "secret_e", "secret_f"))
    assert "pins will not help" in finding.fix
    assert "a fusion is at fault" in finding.evidence

    text = (tmp_path / "share.json").read_text()
    assert [word for word in ("secret", "9.06", str(tmp_path), "model.onnx") if word in text] == []
    (shared,) = json.loads(text)["findings"]
    assert [node["operator"] for node in shared["subgraph"]] == ["MatMul", "Add", "Sqrt"]
    assert json.loads(text)["versions"]["tensorrt"] == "8.6.0"
    assert list(evaluate(tmp_path / "part.onnx", dict(np.load(tmp_path / "part.npz")))) == ["secret_f"]


def test_an_upgrade_that_breaks_fp32_fails_verify_and_tune_explains_it(gpu, tmp_path, capsys):
    model, data = field_faults.SPEECH.save(tmp_path)
    policy = tune(model, backend=gpu, data=data, precisions="fp32").written[0]
    gpu.fault, gpu.version = MISFUSED, "10.0.1"
    checked = verify(policy, backend=gpu)
    assert (checked.passed, [cause.cause for cause in checked.causes]) == (False, ["wrong in fp32"])
    assert "tensorrt: 8.6.0 then, 10.0.1 now" in checked.changes

    result = tune(model, backend=gpu, data=data, precisions="fp32", workers=1)
    print_result(result)
    assert (result.policy, result.findings[0].node) == (None, "secret_d")
    assert "3 node(s): MatMul, Add, Sqrt" in capsys.readouterr().out


def test_a_half_precision_kernel_fault_is_not_blamed_on_rounding(gpu, tmp_path):
    gpu.fault, gpu.only = MISFUSED, ("fp16",)
    model, data = field_faults.SPEECH.save(tmp_path)
    (finding,) = diagnose(model, backend=gpu, data=data, workers=1).findings
    assert (finding.cause, finding.subgraph) == ("kernel fault", ("secret_d", "secret_e", "secret_f"))


def test_tf32_is_named_when_only_true_fp32_passes(gpu, tmp_path):
    model, data = field_faults.CANCELLING.save(tmp_path)
    result = diagnose(model, backend=gpu, data=data, precision="tf32", workers=1)
    assert [entry[:2] for entry in found(result)] == [("tf32", "y")]
    assert "the fp32 engine passes" in result.notes


def test_a_half_decoder_that_is_unstable_on_an_empty_cache(gpu, tmp_path):
    gpu.fault, gpu.only = "unstable when an input is empty", ("fp16",)
    model, data = field_faults.decoder("float16", outlier=9).save(tmp_path)
    (data / "0.npz").unlink()  # no sample has an empty cache
    options = {"data": data, "workers": 1}
    assert diagnose(model, backend=gpu, **options).findings == []

    options["min_shapes"] = "past.0.key:1x1x0x64"
    (finding,) = diagnose(model, backend=gpu, **options).findings
    assert (finding.cause, finding.sample) == ("unstable output", "the min shapes")
    assert "past.0.key empty. Only the smallest shapes fail" in finding.evidence
    assert tune(model, backend=gpu, precisions="fp16,tf32", **options).policy.precision.default == "tf32"


def test_a_half_decoder_that_overflows_is_tuned_from_an_empty_cache_up(tmp_path):
    assert [entry[:2] for entry in found(emulated(field_faults.decoder("float16"), tmp_path))] == [
        ("overflow", "square")
    ]
    policy = tune(tmp_path / "model.onnx", data=tmp_path / "samples", backend="emulate", precisions="fp16").policy
    assert policy.evidence.shapes["past.0.key"]["min"] == "1x1x0x64"


@pytest.mark.processes
def test_a_build_that_never_ends_is_a_finding(gpu, tmp_path):
    gpu.faults = {"fp16": "hang"}
    model, data = HEALTHY.save(tmp_path)
    (finding,) = diagnose(model, backend=gpu, data=data, build_time_limit="2s", workers=1).findings
    assert finding.cause == "build failure"
    assert "time limit" in finding.evidence


def test_an_unwritten_value_fails_even_where_the_first_fill_is_the_right_answer(gpu, tmp_path):
    gpu.fault = "leaves the last value unwritten"
    proto = parse("(float[8] x) => (int32[8] y) { y = Cast<to=6>(x) }")
    model, data = Example(proto, lambda seed: {"x": np.full(8, -1, np.float32)}).save(tmp_path)
    result = tune(model, backend=gpu, data=data, precisions="fp32")
    assert (result.policy, found(result)) == (None, [("unwritten output", "y", "sample 0.npz")])
    assert "1 of 8 values" in result.findings[0].evidence


@pytest.mark.parametrize(
    ("fault", "cause", "sample"),
    [
        ("wrong at batch 1", "smallest shape", "the min shapes"),
        ("stops at batch 16", "largest shape", "the max shapes"),
    ],
)
def test_a_fault_at_one_end_of_the_range(gpu, tmp_path, fault, cause, sample):
    gpu.fault = fault
    model, data = HEALTHY.save(tmp_path)
    result = diagnose(
        model, backend=gpu, data=data, precision="fp32", workers=1, min_shapes="x:1x64", max_shapes="x:16x64"
    )
    assert [(finding.cause, finding.sample) for finding in result.findings] == [(cause, sample)]


def test_a_decoder_that_breaks_as_it_grows_needs_a_rollout_to_show_it(tmp_path):
    assert found(emulated(field_faults.GROWING, tmp_path)) == []
    result = emulated(field_faults.GROWING, tmp_path, rollout=24)
    assert [entry[:2] for entry in found(result)] == [("overflow", "total")]

    options = {"data": tmp_path / "samples", "backend": "emulate", "precisions": "fp16", "rollout": 24}
    tuned = tune(tmp_path / "model.onnx", **options)
    assert tuned.policy.evidence.shapes["input_ids"]["max"] == "1x24"
    assert tuned.policy.evidence.metrics["logits"]["rollout_mismatch"] == 0
    plain = next(trial for trial in tuned.outcome.trials if not trial.plan.pinned)
    assert "rollout agreement is" in str(plain.worst_case(["sample 0.npz"])[1])
    assert verify(tuned.written[0], backend="emulate").checks["sample 0.npz"][-1].items == 3 * 24


def test_a_rollout_runs_on_the_engines_own_cache(gpu, tmp_path):
    model, data = Example(field_faults.decoder(outlier=9).model, field_faults.prompt).save(tmp_path)
    options = {"data": data, "precisions": "fp32", "rollout": 8}
    options["accuracy"] = {"outputs": {"present.0.key": {"ignore": True}}}
    shapes = tune(model, backend=gpu, **options).policy.evidence.shapes
    assert (shapes["past.0.key"]["min"], shapes["past.0.key"]["max"]) == ("1x1x0x64", "1x1x12x64")
    assert (shapes["input_ids"]["opt"], shapes["attention_mask"]["max"]) == ("1x1", "1x18")

    gpu.fault = "corrupts its own cache"
    result = tune(model, backend=gpu, **options)
    assert result.policy is None
    assert {
        check.rule for checks in result.outcome.trials[0].checks.values() for check in checks if check.ratio > 1
    } == {"rollout_mismatch"}


def test_a_fault_that_only_the_rollout_shows_is_not_blamed_on_rounding(gpu, tmp_path):
    gpu.fault, gpu.only = "corrupts its own cache", ("fp16",)
    model, data = Example(field_faults.decoder(outlier=9).model, field_faults.prompt).save(tmp_path)
    accuracy = {"outputs": {"present.0.key": {"ignore": True}}}
    result = diagnose(model, backend=gpu, data=data, rollout=8, accuracy=accuracy, workers=1)
    assert [finding.cause for finding in result.findings] == ["drift"]


def test_a_rollout_flag_keeps_the_limits_of_the_policy_that_it_starts_from(tmp_path):
    model, data = Example(field_faults.decoder(outlier=9).model, field_faults.prompt).save(tmp_path)
    options = {"data": data, "backend": "emulate", "precisions": "fp32,fp16"}
    strict = tune(model, accuracy={"tensor_error": 1e-5}, rollout=2, **options).written[0]
    gate = tune(model, start_from=strict, rollout=2, **options).policy.gate
    assert (gate.tensor_error, gate.rollout.steps) == (1e-5, 2)


def test_an_engine_that_is_grossly_wrong_on_a_probe_alone(gpu, tmp_path):
    gpu.fault = "wrong on zeros"
    model, data = HEALTHY.save(tmp_path)
    result = diagnose(model, backend=gpu, data=data, precision="fp32", workers=1)
    assert [(finding.cause, finding.probe) for finding in result.findings] == [("wrong in fp32", True)]
    assert result.passes_on_samples


def test_an_overflow_on_one_sample_does_not_hide_a_kernel_fault_on_the_others(gpu, tmp_path):
    gpu.fault, gpu.only = "always wrong", ("fp16",)
    proto = parse("(float[4,64] x) => (float[4,64] y) { square = Mul(x, x)  y = Sqrt(square) }")
    model, data = Example(proto, lambda seed: {"x": normal(4, 64, scale=1 if seed else 400)}).save(tmp_path)
    assert [finding.cause for finding in diagnose(model, backend=gpu, data=data, workers=1).findings] == [
        "overflow",
        "kernel fault",
    ]


def test_both_ends_of_a_shape_inputs_values_are_run(gpu, tmp_path):
    gpu.fault = "wrong at size 24x32"  # which no sample has
    model, data = SHAPE_INPUT.save(tmp_path)
    result = tune(model, backend=gpu, data=data, precisions="fp32")
    assert (result.policy, result.findings[0].sample) == (None, "the max shapes")


def test_an_overflow_in_a_branch_that_returns_integers(tmp_path):
    proto = parse(
        """(float[8,64] x, bool flag) => (int64[8] y) { y = If(flag) <
            then_branch = a () => (int64[8] o) { square = Mul(x, x)  o = ArgMax<axis=1, keepdims=0>(square) },
            else_branch = b () => (int64[8] o) { o = ArgMin<axis=1, keepdims=0>(x) }> }"""
    )
    example = Example(proto, lambda seed: {"x": normal(8, 64, seed=seed, scale=400), "flag": np.array(True)})
    assert [entry[:2] for entry in found(emulated(example, tmp_path))] == [("overflow", "node_of_square")]


@pytest.mark.processes
def test_a_loop_that_fp16_would_never_end_stays_in_fp32(tmp_path):
    proto = parse(
        """(float[4] x) => (float[4] y) <bool yes = {1}> {
            count, y = Loop("", yes, zero, x) <body = b (int64 i, bool go, float c, float[4] s)
                => (bool on, float n, float[4] o) { n = Add(c, one)  on = Less(n, end)  o = Neg(s) }> }""",
        zero=0.0,
        one=1.0,
        end=3000.0,
    )
    assert (
        "floats decide when loop count ends" in emulated(Example(proto, lambda _: {"x": normal(4)}), tmp_path).notes[-1]
    )
    result = tune(tmp_path / "model.onnx", data=tmp_path / "samples", backend="emulate", precisions="fp16")
    assert not result.outcome.winner.plan.also_half


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"rollout": 8}, InputError, "needs an input of token ids"),
        ({"rollout": 1}, InputError, "--rollout"),
        ({"precision": "int8"}, InputError, "expected fp16"),
        ({"precision": "fp32"}, MachineError, "Only an engine"),
        ({"subgraph": "model.onnx"}, InputError, "would overwrite the input"),
        ({"share": "notes.json"}, InputError, "exists"),
    ],
)
def test_bad_requests(tmp_path, monkeypatch, options, error, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "notes.json").write_text("{}")
    with pytest.raises(error, match=message):
        emulated(HEALTHY, tmp_path, **options)


def emulated_findings(tmp_path, proto, inputs):
    model, data = Example(proto, inputs).save(tmp_path)
    return [cause for cause in diagnose(model, data=data, backend="emulate").findings if not cause.probe]


@pytest.mark.parametrize("order", [("soft", "sharp"), ("sharp", "soft")])
def test_an_overflow_that_a_later_node_absorbs_is_not_blamed(tmp_path, order):
    parts = {
        "soft": "big = Exp(x)  more = Add(big, one)  gate = Tanh(more)",
        "sharp": "up = Mul(x, gain)  down = Div(up, gain)",
    }
    text = (
        f"(float[8,64] x) => (float[8,64] y) {{ {' '.join(map(parts.get, order))}  r = Relu(down)  y = Add(r, gate) }}"
    )
    proto = parse(text, one=1.0, gain=1e4)
    (cause,) = emulated_findings(tmp_path, proto, lambda seed: {"x": normal(8, 64, seed=seed, scale=6)})
    assert (cause.cause, cause.node, set(cause.pins)) == ("overflow", "up", {"up", "down"})


def test_an_offset_that_a_later_node_removes_is_blamed_where_it_is_added(tmp_path):
    proto = parse(
        """(float[16,64] x) => (float[16,64] y) {
            h = MatMul(x, w)  up = Add(h, offset)  down = Sub(up, offset)  r = Relu(down)  y = MatMul(r, w) }""",
        w=WEIGHT,
        offset=3000.0,
    )
    (cause,) = emulated_findings(tmp_path, proto, lambda seed: {"x": normal(16, 64, seed=seed)})
    assert (cause.cause, cause.node) == ("rounding", "up")


def test_coordinates_that_lose_their_digits_are_index_arithmetic_with_pins(tmp_path):
    proto = parse(
        """(float[1,1,1,3000] x, float[1,1,3000,2] shift) => (float[1,1,1,3000] y) {
            small = Mul(shift, step)  grid = Add(places, small)  y = GridSample<align_corners=1>(x, grid) }""",
        step=1e-3,
        places=np.stack([np.linspace(-1, 1, 3000), np.zeros(3000)], axis=-1)[None, None].astype(np.float32),
    )
    (cause,) = emulated_findings(
        tmp_path, proto, lambda seed: {"x": normal(1, 1, 1, 3000, seed=seed), "shift": normal(1, 1, 3000, 2, seed=seed)}
    )
    assert (cause.cause, cause.node, set(cause.pins)) == ("index arithmetic", "grid", {"grid", "y"})
