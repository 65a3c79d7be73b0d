"""What the command line, a job and a policy state holds, key by key. Engines here are scripted."""

from pathlib import Path

import pytest
from editing import edit
from graphs import HEALTHY, WEIGHT, Example, normal, parse

from precision_tuner.formats.policy import read_policy

pytestmark = pytest.mark.usefixtures("inline_workers", "no_study")

POLICY = Path("model.policy.yaml")
COARSE = Example(  # fp16 has steps of 1/16 at the offset, which is an error of about 0.02
    parse(
        "(float[8,64] x) => (float[8,64] y) { h = MatMul(x, w)  up = Add(h, big)  y = Sub(up, big) }",
        w=WEIGHT,
        big=100.0,
    ),
    lambda seed: {"x": normal(8, 64, seed=seed)},
)


def job(keys="", name="job.yaml"):
    Path(name).write_text(f"model: model.onnx\ndata: samples\noutput: {POLICY}\nprecisions: fp16\nworkers: 1\n{keys}")
    return name


@pytest.fixture
def healthy(gpu, run, tmp_path):
    """Tunes with these job keys. The scripted median is 1 ms, and p99 is 3 ms."""
    HEALTHY.save(tmp_path)
    return lambda keys="": run(job(keys, "first.yaml"))


@pytest.mark.parametrize("loose", ["{tensor_error: 0.05}", "{outputs: {y: {tensor_error: 0.05}}}"])
def test_a_limit_holds_even_if_it_equals_the_default(gpu, run, tmp_path, loose):
    COARSE.save(tmp_path)
    assert run(job(f"accuracy: {loose}"))[0] == 0
    assert not read_policy(POLICY).precision.layers
    strict = job("accuracy: {tensor_error: 0.01}")
    for command in ("verify", "build"):
        code, printed = run(f"{command} {POLICY} --job {strict}")
        assert (code, "limit 0.01" in printed) == (1, True)
    assert run(f"{strict} --from {POLICY}")[0] == 0
    assert read_policy(POLICY).precision.layers


def test_a_job_with_one_key_keeps_the_policys_other_limits(healthy, run):
    healthy("accuracy: {row_error: 0.1, outputs: {y: {atol: 0.1}}}")
    edit(POLICY, "atol: 0.1", "atol: 1.0e-07")
    other = job("accuracy: {expect_nan: true}")
    assert run(f"verify {POLICY} --job {other}")[0] == 1
    edit(POLICY, "atol: 1.0e-07", "atol: 0.05")
    assert run(f"{other} --from {POLICY}")[0] == 0
    limits = read_policy(POLICY).gate
    assert (limits.expect_nan, limits.row_error, limits.of("y").atol) == (True, 0.1, 0.05)


@pytest.mark.parametrize(
    ("first", "spelling", "later"),
    [
        ("target_latency: 4ms\nlatency_statistic: p99", "P99", "{}"),
        ("target_latency: 4ms\nlatency_statistic: p99", "p99", "target_latency: 3.5ms"),
        ("target_latency: 4ms", "median", "latency_statistic: p99"),
    ],
)
def test_a_p99_target_is_judged_on_p99(healthy, run, gpu, first, spelling, later):
    healthy(first)
    edit(POLICY, f"target_applies_to: {spelling.lower()}", f"target_applies_to: {spelling}")
    command = f"verify {POLICY} --latency-tolerance 500 --job {job(later.strip('{}'))}"
    gpu.slowdown = 2
    code, printed = run(command)
    assert (code, "the p99 latency is 6 ms" in printed) == (1, True)
    gpu.slowdown = 1
    assert run(f"{command} --promote")[0] == 0
    assert read_policy(POLICY).evidence.latency.target_applies_to == "p99"


def test_starting_from_a_policy_keeps_its_latency_goal(healthy, run, gpu):
    healthy("target_latency: 4ms\nlatency_statistic: p99\nobjective: fastest")
    assert run(f"{job()} --from {POLICY}")[0] == 0
    goal = read_policy(POLICY).evidence.latency
    assert (goal.target_ms, goal.target_applies_to, goal.objective) == (4, "p99", "fastest")
    gpu.slowdown = 2
    assert run(f"{job()} --from {POLICY} --fresh")[0] == 1


@pytest.mark.parametrize(
    ("flags", "shapes"),
    [
        ("--opt-shapes x:6x64", ["1x64", "6x64", "32x64"]),
        ("--opt-shapes x:64x64", ["1x64", "64x64", "64x64"]),
        ("--max-shapes x:16x64", ["1x64", "4x64", "16x64"]),
    ],
)
def test_one_stated_shape_keeps_the_rest_of_a_policys_range(healthy, run, flags, shapes):
    healthy("min_shapes: x:1x64\nmax_shapes: x:32x64")
    assert run(f"{job()} --from {POLICY} {flags}")[0] == 0
    assert list(read_policy(POLICY).evidence.shapes["x"].values()) == shapes


def test_repeated_precisions_add_up(healthy, run):
    assert run(f"{job()} --precisions fp32 --precisions bf16,fp16 --baselines")[0] == 0
    assert read_policy(POLICY).evidence.baselines.keys() >= {"fp32", "fp16"}


@pytest.mark.parametrize(
    ("line", "says"),
    [
        ("model.onnx --data samples --data more", "--data is given twice"),
        ("batch model.onnx --data samples --data more", "--data is given twice"),
        ("diagnose model.onnx --data samples --data more", "--data is given twice"),
        (f"verify {POLICY} --job first.yaml --job other.yaml", "--job is given twice"),
        ("first.yaml --data ''", "--data is empty"),
        (f"verify {POLICY} --data ''", "--data is empty"),
        (f"verify {POLICY} --job ''", "--job is empty"),
        (f"build {POLICY} --data ''", "--data is empty"),
        ("first.yaml --target-latency ''", "--target-latency is empty"),
        ("first.yaml --from ''", "--from is empty"),
        ("first.yaml --atol 1e999", "--atol"),
        ("first.yaml --rtol y:1e999", "--rtol"),
    ],
)
def test_a_value_that_would_be_dropped_or_unreadable_is_refused(healthy, run, line, says):
    healthy()
    before = POLICY.read_bytes()
    code, printed = run(line)
    assert (code, says in printed, POLICY.read_bytes()) == (2, True, before)


def test_tune_yml_is_the_default_job_unless_tune_yaml_lies_beside_it(healthy, run):
    job("accuracy: {tensor_error: 0.007}", "tune.yml")
    assert run("")[0] == 0
    assert read_policy(POLICY).gate.tensor_error == 0.007
    job(name="tune.yaml")
    assert run("")[0] == 2


def test_a_policy_records_only_the_limits_that_were_applied(healthy, run):
    assert run(f"{job()} --atol 0.1")[0] == 0
    evidence = read_policy(POLICY).evidence
    assert not evidence.limits
    assert "tensor" not in evidence.metrics["y"]


def test_a_tolerance_does_not_lift_a_tighter_limit_from_the_job(healthy, run):
    healthy()
    assert run(f"verify {POLICY} --atol 1 --job {job('accuracy: {tensor_error: 0.00001}')}")[0] == 1


def test_a_build_must_meet_its_jobs_target_and_notes_the_policys(healthy, run, gpu):
    healthy("target_latency: 1.5ms")
    gpu.slowdown = 2
    assert run(f"build {POLICY} --job first.yaml")[0] == 1
    assert not Path("model.engine").exists()
    code, printed = run(f"build {POLICY}")
    assert (code, "over the target of 1.5 ms" in printed) == (0, True)
