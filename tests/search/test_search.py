import os
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import replace

import numpy as np
import psutil
import pytest
from graphs import FAULTS, HEALTHY, ROUNDING, WEIGHT, Example, chain, normal, parse, with_outlier
from scripted import ScriptedBackend

from precision_tuner import MachineError, tune
from precision_tuner.accuracy.checks import Check
from precision_tuner.backends.pool import Pool
from precision_tuner.backends.protocol import Latency
from precision_tuner.cli.console import print_result
from precision_tuner.formats.plan import PinGroup, Plan
from precision_tuner.formats.policy import read_policy
from precision_tuner.rewrites.fp32_sums import FP32_SUMS
from precision_tuner.search.choice import Goal
from precision_tuner.search.objectives import ACCURATE
from precision_tuner.trials.trial import Candidate, Trial

pytestmark = pytest.mark.usefixtures("inline_workers", "no_study")

OVERFLOW = FAULTS["residual passes 65504 through the model's own Cast"]


@pytest.fixture
def search(tmp_path):
    def run(example, backend=None, count=4, **options):
        model, data = example.save(tmp_path, count)
        return tune(model, data=data, backend=backend or ScriptedBackend(), **{"workers": 1} | options)

    return run


def by_label(result):
    return {trial.candidate.label: trial for trial in result.outcome.trials}


@pytest.mark.parametrize(
    ("options", "winner"),
    [
        ({}, "fp16 + range pins"),
        ({"target_latency": "5ms"}, "fp32"),
        ({"target_latency": "1.075ms"}, "fp16 + range pins"),
        ({"target_latency": "5ms", "objective": "fastest"}, "fp16 + range pins"),
        ({"target_latency": "3.22ms", "latency_statistic": "p99"}, "fp16 + range pins"),
    ],
)
def test_the_goals_decide_the_winner(search, options, winner):
    result = search(OVERFLOW, baselines=True, **options)
    assert result.outcome.winner.candidate.label == winner
    assert by_label(result)["fp16"].ratio() > 1
    assert read_policy(result.written[0]) == result.policy


def trial(label, milliseconds, ratio, pins=0):
    plan = Plan("fp16", frozenset(map(str, range(pins))))
    checks = {"case": [Check("y", "tensor", ratio, 1)]}
    return Trial(Candidate(label, plan), checks=checks, latency=Latency(milliseconds, milliseconds, True))


@pytest.mark.parametrize(
    ("goal", "trials", "winner"),
    [
        (Goal(), [("wrong", 1, 1.01), ("right", 9, 1.0)], "right"),
        (Goal(), [("fast", 1, 0.7), ("exact", 1.1, 0)], "fast"),
        (Goal(), [("barely right", 1, 0.9), ("with a margin", 1.08, 0.6)], "with a margin"),
        (Goal(), [("barely right", 1, 0.9), ("much slower", 1.2, 0.6)], "barely right"),
        (Goal(), [("as fast", 1, 0.9), ("exact", 1.01, 0)], "exact"),
        (Goal(), [("needless pins", 1, 0.3, 5), ("plain", 1.01, 0.4)], "plain"),
        (Goal(5, objective=ACCURATE), [("slow", 4, 0.1), ("tied", 2, 0.19), ("worse", 1, 0.21)], "tied"),
        (Goal(5, objective=ACCURATE), [("late", 5.01, 0), ("in time", 5, 0.9)], "in time"),
        (Goal(), [("nan", 1, float("nan"))], None),
    ],
)
def test_the_choice_rule(goal, trials, winner):
    chosen = goal.choose([trial(*row) for row in trials])
    assert (chosen and chosen.candidate.label) == winner


def test_an_impossible_target_shows_the_closest_and_keeps_the_old_policy(search, capsys):
    path = search(OVERFLOW).written[0]
    before = path.read_bytes()
    result = search(OVERFLOW, target_latency="0.1ms")
    print_result(result)
    assert result.policy is None
    assert path.read_bytes() == before
    assert "Closest: fp16 + range pins, which takes 1.060 ms against a target of 0.1 ms" in capsys.readouterr().out


def test_a_healthy_model_is_built_once_and_gets_no_pins(search):
    result = search(HEALTHY, workers=2)
    assert list(by_label(result)) == ["fp16"]
    assert result.outcome.winner.plan == Plan("fp16", allow_tf32=True)
    assert result.policy.evidence.data.held_back == 1


def test_rounding_error_is_cured_by_pins_on_its_cause_alone(search):
    example = chain(12, culprit=7)
    result = search(example, precisions="tf32,fp16", workers=2)
    assert result.outcome.winner.plan.pinned == {"t7", *example.culprits}
    assert result.policy.precision.layers[0].why.startswith("rounding: these elementwise steps cause")
    assert len(result.outcome.trials) <= 4


def test_a_target_with_room_to_spare_is_spent_on_accuracy(search):
    fastest = search(chain(4, culprit=2), precisions="fp16").outcome.winner
    accurate = search(chain(4, culprit=2), precisions="fp16", target_latency="1.9ms").outcome.winner
    assert accurate.ratio() < fastest.ratio() / 2


def test_engines_correct_an_emulation_that_sees_no_fault(search):
    example = chain(6, culprit=None)
    result = search(example, ScriptedBackend(broken="x3"), precisions="tf32,fp16", accuracy={"tensor_error": 1.5e-3})
    assert by_label(result)["fp16"].ratio() > 1
    assert result.outcome.winner.plan.default == "fp16"
    assert "x3" in result.outcome.winner.plan.pinned


@pytest.mark.parametrize(("workers", "usual", "most"), [(1, 8, 8), (2, 20, 25)])
def test_a_fault_that_no_pin_cures_ends_the_search_well_before_its_limit(search, workers, usual, most):
    """With two workers, the count varies with the order in which their builds end."""
    options = {"precisions": "fp32,fp16", "accuracy": {"tensor_error": 1e-3}, "max_trials": 50, "workers": workers}
    outcomes = [search(chain(3, culprit=None), ScriptedBackend({"fp16": "wrong"}), **options).outcome for _ in range(3)]
    assert {outcome.winner.candidate.label for outcome in outcomes} == {"fp32"}
    _, median, largest = sorted(len(outcome.trials) for outcome in outcomes)
    assert median <= usual
    assert largest <= most


def test_a_pin_that_sends_the_engine_back_to_fp32_is_named_and_dropped(search):
    proto = parse(
        """(float[64,64] x) => (float[64,64] y) {
            a = MatMul(x, w)  b = Relu(a)  c = MatMul(b, w)  low = Sub(c, three)
            p = Sigmoid(low)  y = Transpose(p) }""",
        w=WEIGHT,
        three=3.0,
    )
    example = Example(proto, lambda seed: {"x": normal(64, 64, seed=seed)})
    result = search(example, ScriptedBackend(cliff="y"), precisions="tf32,fp16")
    assert result.outcome.winner.plan.pinned == {"p"}
    assert result.outcome.winner.latency.median_ms < 1.1
    assert "its pins sent a whole fused region back to fp32" in result.outcome.notes[0]


def test_a_pin_that_the_range_needs_is_not_dropped_for_speed(search):
    proto = parse(
        """(float[64,64] x) => (float[64,64] y) {
            big = Mul(x, gain)  turned = Transpose(big)  small = Div(turned, gain)  y = MatMul(small, w) }""",
        gain=np.full(64, 1e4, np.float32),
        w=WEIGHT,
    )
    example = Example(proto, lambda seed: {"x": np.clip(normal(64, 64, seed=seed, scale=2), -5, 5)})
    assert (
        search(example, ScriptedBackend(cliff="turned"), precisions="tf32,fp16").outcome.winner.latency.median_ms == 2
    )


def test_fp32_sums_are_tried_only_where_they_cost_less_than_pins(search):
    proto = parse("(float[64,4096] x) => (float[64,64] y) { y = MatMul(x, w) }", w=normal(4096, 64, scale=0.02))
    long_sum = Example(proto, lambda seed: {"x": normal(64, 4096, seed=seed)})
    for lowering, is_tried in [("typed-graph", True), ("builder-constraints", False)]:
        backend = ScriptedBackend(lowering=lowering, sums_in_half=True)
        trials = search(long_sum, backend, precisions="fp16", accuracy={"tensor_error": 1e-3}).outcome.trials
        assert any(FP32_SUMS.targets(trial.plan) for trial in trials) == is_tried


@pytest.mark.processes
def test_a_failure_starts_further_builds_while_a_slow_one_is_still_running(search):
    messages = []

    def interrupt_after_the_first_rung(message):
        messages.append(message)
        if sum("rounding pins" in seen for seen in messages) == 1 and "rounding pins" in message:
            os.kill(os.getpid(), signal.SIGINT)

    backend = ScriptedBackend({"fp32": "hang"}, broken="x3")
    options = {"precisions": "fp32,fp16", "accuracy": {"tensor_error": 1.5e-3}, "build_time_limit": "60s", "workers": 2}
    with pytest.raises(KeyboardInterrupt):
        search(chain(6, culprit=None), backend, progress=interrupt_after_the_first_rung, **options)
    assert "fp32: stopped: interrupted" in messages


@pytest.mark.processes
def test_builds_that_cannot_win_are_stopped():
    passing = trial("passing", 1, 0.5, pins=1)
    assert Goal().outdoes(passing, Plan("fp16", frozenset("01")))
    assert not Goal().outdoes(passing, Plan("fp16"))
    unguarded = replace(passing.candidate, missing_guards=(PinGroup(frozenset("1"), "headroom"),))
    assert not Goal().outdoes(replace(passing, candidate=unguarded), Plan("fp16", frozenset("01")))


@pytest.mark.processes
def test_plain_fp16_that_lacks_a_guard_stops_no_build_and_does_not_win(search):
    near_overflow = Example(OVERFLOW.model, lambda seed: dict.fromkeys("ab", with_outlier(seed, 100)))
    result = search(near_overflow, precisions="fp16", baselines=True)
    assert by_label(result)["fp16"].ratio() <= 1
    assert by_label(result)["fp16"].verdict.startswith("lacks a guard against other inputs (near overflow")
    assert result.outcome.winner.candidate.label == "fp16 + range pins"
    assert not result.policy.evidence.baselines["fp16"].passes


@pytest.mark.processes
def test_true_fp32_within_the_target_ends_the_search(search):
    result = search(HEALTHY, ScriptedBackend({"fp16": "hang"}), precisions="fp32,fp16", target_latency="5ms", workers=2)
    assert by_label(result)["fp16"].failure == "stopped: it cannot beat fp32"
    assert result.outcome.winner.latency.median_ms == 4


def test_a_sample_with_a_rounding_fault_of_its_own_is_ranked_once_it_joins_the_search(search):
    rare = Example(ROUNDING.model, lambda seed: {"x": 500 * (seed == 3) + normal(2, 32, 64, seed=seed)})
    result = search(rare, precisions="tf32,fp16")
    pinned = result.outcome.winner.plan.pinned
    assert result.policy.evidence.data.held_back == 0
    assert ROUNDING.culprits <= pinned
    assert not ROUNDING.innocent & pinned


def test_held_back_samples_that_share_a_count_of_agreement_join_the_search_together(search):
    proto = parse("(float[8,64] x) => (float[8,64] y, float[8,64] z) { y = Neg(x) m = ReduceMean(x) z = Sub(x, m) }")
    rare = Example(proto, lambda seed: {"x": normal(8, 64, seed=seed) + 500 * (seed == 3)})
    result = search(rare, count=8, precisions="fp16", accuracy={"outputs": {"y": {"top1_agreement": 0.5}}})
    assert result.policy.evidence.data.held_back == 0


def test_movement_that_rounds_is_pinned_when_nothing_else_helps(search):
    proto = parse(
        """(float[64,64] x) => (float[64,64] y) {
            turned = Transpose(x)  less = Sub(turned, offset)  h = MatMul(less, w)  y = MatMul(h, w) }""",
        offset=500.0,
        w=WEIGHT,
    )
    result = search(Example(proto, lambda seed: {"x": 500 + normal(64, 64, seed=seed)}), precisions="tf32,fp16")
    assert result.outcome.winner.plan.pinned == {"turned", "less"}


def test_an_emulated_run_that_breaks_does_not_end_the_search(search):
    proto = parse(
        """(float[64] x) => (float[64,64] y) {
            scaled = Mul(x, size)  whole = Floor(scaled)  index = Cast<to=7>(whole)  y = Gather(table, index) }""",
        size=64.0,
        table=WEIGHT,
    )
    lookup = Example(proto, lambda seed: {"x": np.linspace(0.001, 0.99999, 64, dtype=np.float32)})
    assert search(lookup, precisions="tf32,fp16").outcome.winner.ratio() <= 1


@pytest.mark.parametrize("opset", [9, 12])
def test_an_old_opset_is_raised_for_emulating_bf16_and_for_calibration(search, opset):
    proto = parse("(float[8,64] x) => (float[8,64] y) { c = Cast<to=1>(x) y = MatMul(c, w) }", opset, w=WEIGHT)
    example = Example(proto, lambda seed: {"x": normal(8, 64, seed=seed)})
    result = search(example, precisions="best", accuracy={"tensor_error": 0.05})
    assert not any(trial.failure for trial in result.outcome.trials)
    assert any(trial.plan.quantized for trial in result.outcome.trials)


def interrupt_at(moment):
    def progress(message):
        if message == moment:
            os.kill(os.getpid(), signal.SIGINT)

    return progress


@pytest.mark.processes
def test_ctrl_c_writes_the_best_so_far_but_never_over_an_earlier_policy(search, tmp_path):
    written = []
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt) as interrupt:
            backend = ScriptedBackend({"fp16": "refuse", "bf16": "hang"})
            search(HEALTHY, backend, fresh=True, progress=interrupt_at("bf16: building"))
        written.append(interrupt.value.result.written[0].name)
        assert read_policy(tmp_path / written[-1]).precision.default == "fp32"
    assert written == ["model.policy.yaml", "model.interrupted.policy.yaml"]
    assert not psutil.Process().children()


@pytest.mark.processes
def test_ctrl_c_while_the_workers_end_keeps_the_policy(search, tmp_path, monkeypatch):
    close = Pool.close
    monkeypatch.setattr(Pool, "close", lambda pool: (close(pool), signal.raise_signal(signal.SIGINT)))
    with pytest.raises(KeyboardInterrupt):
        search(HEALTHY)
    assert read_policy(tmp_path / "model.policy.yaml").precision.default == "fp16"


@pytest.mark.processes
def test_ctrl_c_before_any_engine_writes_nothing(search, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        search(HEALTHY, ScriptedBackend({"fp16": "hang"}), progress=interrupt_at("fp16: building"))
    assert not list(tmp_path.glob("*.yaml"))


def test_an_overflow_on_a_held_back_sample_is_guarded_against_at_once(search):
    rare = Example(OVERFLOW.model, lambda seed: dict.fromkeys("ab", with_outlier(seed, 40000 if seed == 3 else 1)))
    result = search(rare, precisions="fp16")
    assert OVERFLOW.culprits <= result.outcome.winner.plan.pinned
    assert len(result.outcome.trials) == 1


def test_the_end_of_the_shape_range_can_reject_a_winner(search):
    proto = parse(
        "(float[N,64] x) => (float[1,64] y) <int64[1] rows = {0}> { total = ReduceSum(x, rows) y = Sqrt(total) }"
    )
    summed = Example(proto, lambda seed: {"x": 100 + normal(4, 64, seed=seed, scale=20)})
    assert not search(summed, precisions="fp16").outcome.winner.plan.pinned
    assert search(summed, precisions="fp16", max_shapes="x:1000x64").outcome.winner.plan.pinned == {"total", "y"}


@pytest.mark.processes
def test_an_engine_that_fell_back_during_parallel_builds_is_built_again(search):
    result = search(HEALTHY, ScriptedBackend({"fp16": "falls back once"}), precisions="tf32,fp16", workers=2)
    assert result.outcome.winner.latency.median_ms == 1


@pytest.mark.processes
def test_a_crash_a_hang_and_a_refusal_each_fail_one_trial(search):
    backend = ScriptedBackend({"fp32": "crash", "tf32": "hang", "fp16": "refuse"})
    result = search(HEALTHY, backend, build_time_limit="3s", baselines=True)
    failures = {label: trial.failure for label, trial in by_label(result).items()}
    assert failures["fp32"].startswith("crashed (Segmentation fault")
    assert "time limit" in failures["tf32"]
    assert failures["fp16"] == "no tactic"
    assert result.outcome.winner.candidate.label == "bf16"
    assert not psutil.Process().children()


@pytest.mark.processes
def test_the_time_limit_gives_the_best_so_far(search):
    result = search(HEALTHY, ScriptedBackend({"fp16": "hang"}), time_limit="8s", workers=2)
    assert result.outcome.winner.candidate.label == "fp32"
    assert "time limit" in by_label(result)["fp16"].failure
    assert "time limit" in result.outcome.notes[0]


def test_a_trials_copy_of_the_weights_is_removed_after_it(search, tmp_path, monkeypatch):
    (tmp_path / "tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "tmp"))
    counts = []
    search(ROUNDING, precisions="fp16", progress=lambda _: counts.append(len(list(tmp_path.glob("tmp/*/*.weights")))))
    assert 1 < max(counts) <= 3  # the model's own, and those of one batch
    assert not list((tmp_path / "tmp").iterdir())


@pytest.mark.processes
def test_when_nothing_builds_the_machine_is_at_fault(search):
    with pytest.raises(MachineError, match="fp32: no tactic"):
        search(HEALTHY, ScriptedBackend({"fp32": "refuse"}), precisions="fp32")


def test_a_missing_precision_is_skipped_with_a_note(search):
    result = search(HEALTHY, ScriptedBackend(lacks={"bf16": "too old"}), precisions="fp16,bf16")
    assert list(by_label(result)) == ["fp16"]
    assert result.outcome.notes[0] == "bf16 skipped: too old"


@pytest.mark.processes
def test_a_busy_worker_does_not_outlive_a_killed_parent(tmp_path):
    script = """if True:
        from precision_tuner.backends.emulate import EmulateBackend
        from precision_tuner.backends.worker import Worker
        from test_search import hang
        worker = Worker(EmulateBackend())
        worker.environment()
        print(flush=True)
        worker.call(600, hang)
    """
    with subprocess.Popen(
        [sys.executable, "-c", f"import sys; sys.path[:] = {sys.path}\n{script}"], stdout=subprocess.PIPE
    ) as parent:
        parent.stdout.readline()
        (worker,) = psutil.Process(parent.pid).children()
        parent.kill()
    _, alive = psutil.wait_procs([worker], timeout=20)
    assert all(process.status() == psutil.STATUS_ZOMBIE for process in alive)


def hang(backend):
    time.sleep(600)


def test_a_plain_build_that_must_overflow_is_not_started(search):
    result = search(
        FAULTS["attention scores overflow"], ScriptedBackend({"plain": "hang"}), precisions="fp16", workers=2
    )
    assert result.policy.precision.layers
    assert list(by_label(result)) == ["fp16 + range pins"]


def test_tf32_is_turned_off_where_it_fails_under_pins_and_the_moves_before_them_are_pinned(tmp_path):
    proto = parse(
        """(float[64,64] x) => (float[64,64] y) {
            turned = Transpose(x)  big = MatMul(turned, front)  h = Sub(big, level)
            small = Div(h, gain)  wave = Sin(small)  a = MatMul(wave, w)  r = Relu(a)  y = MatMul(r, w) }""",
        gain=1000.0,
        front=(np.eye(64) * 1000).astype(np.float32),
        level=3e5,
        w=WEIGHT,
    )
    model, data = Example(proto, lambda seed: {"x": 300 + normal(64, 64, seed=seed)}).save(tmp_path)
    plan = tune(model, data=data, backend="emulate").outcome.winner.plan
    assert (plan.default, plan.allow_tf32) == ("fp16", False)
    assert {"turned", "big", "h"} <= plan.pinned
    assert plan.pinned.isdisjoint("ay")


def test_a_pinned_chain_reaches_an_operator_that_has_no_half_form(tmp_path):
    proto = parse(
        """(float[8,4] x, float[1,1,8] scores) => (int64[N,3] y, float[8,4] z)
        <int64[1] first = {0}, int64[1] most = {8}> {
            z = MatMul(x, w)  far = Add(x, offset)  boxes = Unsqueeze(far, first)
            y = NonMaxSuppression(boxes, scores, most, overlap) }""",
        w=WEIGHT[:4, :4],
        offset=20000.0,
        overlap=np.array([0.5], np.float32),
    )

    def boxes(seed):
        corners = np.repeat(np.arange(4.0) * 40 + seed, 2)[:, None] + np.tile([[0], [1]], (4, 2))
        scores = np.linspace(0.9, 0.2, 8, dtype=np.float32)[None, None]
        return {"x": np.hstack([corners, corners + 6]).astype(np.float32), "scores": scores}

    model, data = Example(proto, boxes).save(tmp_path)
    plan = tune(model, data=data, backend="emulate").outcome.winner.plan
    assert plan.default == "fp16"
    assert {"far", "boxes"} <= plan.pinned
    assert "z" not in plan.pinned
