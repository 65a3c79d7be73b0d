import subprocess
import sys
import tempfile
import time

import psutil
import pytest
from graphs import FAULTS, HEALTHY, ROUNDING, Example, normal, parse, with_outlier
from scripted import ScriptedBackend

from precision_tuner import MachineError, tune, tuning
from precision_tuner.accuracy.checks import Check
from precision_tuner.backends.protocol import Latency
from precision_tuner.plan import Plan
from precision_tuner.policy import read_policy
from precision_tuner.report.console import print_result
from precision_tuner.search.choice import Goal
from precision_tuner.search.trial import Candidate, Trial

OVERFLOW = FAULTS["layer norm squares an outlier"]


@pytest.fixture
def search(tmp_path, monkeypatch):
    def run(example, backend=None, **options):
        monkeypatch.setattr(tuning, "select_backend", lambda job: backend or ScriptedBackend())
        model, data = example.save(tmp_path)
        return tune(model, data=data, **{"workers": 1} | options)

    return run


def by_label(result):
    return {trial.candidate.label: trial for trial in result.outcome.trials}


@pytest.mark.parametrize(
    ("options", "winner"),
    [
        ({}, "fp16 + range pins"),
        ({"target_latency": "5ms"}, "fp32"),
        ({"target_latency": "1.075ms"}, "fp16 + range pins"),
        ({"target_latency": "1.5ms"}, "fp16 + range pins + edge products"),
        ({"target_latency": "5ms", "objective": "fastest"}, "fp16 + range pins"),
        ({"target_latency": "3.22ms", "latency_statistic": "p99"}, "fp16 + range pins"),
    ],
)
def test_the_goals_decide_the_winner(search, options, winner):
    result = search(OVERFLOW, **options)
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
        (Goal(), [("fast", 1, 0.9), ("exact", 1.1, 0)], "fast"),
        (Goal(), [("as fast", 1, 0.9), ("exact", 1.01, 0)], "exact"),
        (Goal(), [("needless pins", 1, 0.3, 5), ("plain", 1.01, 0.4)], "plain"),
        (Goal(5, objective="accurate"), [("slow", 4, 0.1), ("tied", 2, 0.19), ("worse", 1, 0.21)], "tied"),
        (Goal(5, objective="accurate"), [("late", 5.01, 0), ("in time", 5, 0.9)], "in time"),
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
    assert "Closest: fp16 + range pins, which takes 1.070 ms against a target of 0.1 ms" in capsys.readouterr().out


def test_a_healthy_model_is_built_once_per_precision_and_gets_no_pins(search):
    result = search(HEALTHY, workers=2)
    assert list(by_label(result)) == ["fp32", "tf32", "fp16", "bf16"]
    assert result.outcome.winner.plan == Plan("fp16", allow_tf32=True)
    assert result.policy.evidence.data.held_back == 1


def test_rounding_error_is_cured_by_a_family_of_pins(search):
    result = search(ROUNDING, precisions="tf32,fp16")
    assert result.outcome.winner.candidate.label == "fp16 + norms"


def test_a_held_back_sample_that_rejects_the_winner_joins_the_search(search):
    rare = Example(OVERFLOW.model, lambda seed: {"x": with_outlier(seed, 800 if seed == 3 else 1)})
    result = search(rare, precisions="fp16")
    assert OVERFLOW.culprits <= result.outcome.winner.plan.pinned
    assert result.policy.evidence.data.held_back == 0


def test_the_end_of_the_shape_range_can_reject_a_winner(search):
    proto = parse(
        "(float[N,64] x) => (float[1,64] y) <int64[1] rows = {0}> { total = ReduceSum(x, rows) y = Softsign(total) }"
    )
    summed = Example(proto, lambda seed: {"x": 100 + normal(4, 64, seed=seed)})
    assert not search(summed, precisions="fp16").outcome.winner.plan.pinned
    assert search(summed, precisions="fp16", max_shapes="x:1000x64").outcome.winner.plan.pinned == {"total", "y"}


def test_an_engine_that_fell_back_during_parallel_builds_is_built_again(search):
    result = search(HEALTHY, ScriptedBackend({"fp16": "falls back once"}), precisions="tf32,fp16", workers=2)
    assert result.outcome.winner.latency.median_ms == 1


def test_a_crash_a_hang_and_a_refusal_each_fail_one_trial(search):
    backend = ScriptedBackend({"fp32": "crash", "tf32": "hang", "fp16": "refuse"})
    result = search(HEALTHY, backend, build_time_limit="3s")
    failures = {label: trial.failure for label, trial in by_label(result).items()}
    assert failures["fp32"].startswith("crashed (Segmentation fault")
    assert "time limit" in failures["tf32"]
    assert failures["fp16"] == "no tactic"
    assert result.outcome.winner.candidate.label == "bf16"
    assert not psutil.Process().children()


def test_the_time_limit_gives_the_best_so_far(search):
    result = search(HEALTHY, ScriptedBackend({"fp16": "hang"}), precisions="fp32,fp16,bf16", time_limit="8s")
    assert result.outcome.winner.candidate.label == "fp32"
    assert "not tried" in by_label(result)["bf16"].failure
    assert "time limit" in result.outcome.notes[0]


def test_a_trials_copy_of_the_weights_is_removed_after_it(search, tmp_path, monkeypatch):
    (tmp_path / "tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "tmp"))
    counts = []
    search(ROUNDING, precisions="fp16", progress=lambda _: counts.append(len(list(tmp_path.glob("tmp/*/*.weights")))))
    assert 1 < max(counts) <= 3  # the model's own, and those of one batch
    assert not list((tmp_path / "tmp").iterdir())


def test_when_nothing_builds_the_machine_is_at_fault(search):
    with pytest.raises(MachineError, match="fp32: no tactic"):
        search(HEALTHY, ScriptedBackend({"fp32": "refuse"}), precisions="fp32")


def test_a_missing_precision_is_skipped_with_a_note(search):
    result = search(HEALTHY, ScriptedBackend(lacks={"bf16": "too old"}), precisions="fp16,bf16,best")
    assert list(by_label(result)) == ["fp16"]
    assert result.outcome.notes[0] == "bf16 skipped: too old"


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
