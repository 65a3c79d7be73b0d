"""A large machine runs several passes at once, which must change nothing but the time."""

from itertools import count
from threading import Barrier

import pytest
import reports
from graphs import FAULTS, HEALTHY, chain
from scripted import FaultyTensorRT

from precision_tuner import diagnose, diagnosing, runtime, tune

EXAMPLES = [FAULTS["attention scores overflow"], reports.TWO_MASKS, chain(4, culprit=2)]


@pytest.fixture
def cores(monkeypatch):
    return lambda number: monkeypatch.setattr(runtime, "usable_cores", lambda: number)


def test_passes_overlap_keep_their_order_and_read_only_the_samples_in_use(cores):
    cores(64)
    together, samples = Barrier(4, timeout=30), count()
    results = runtime.side_by_side(lambda sample: (together.wait(), sample)[1], samples)
    assert [next(results) for _ in range(6)] == [0, 1, 2, 3, 4, 5]
    assert next(samples) == 8


@pytest.mark.parametrize("example", EXAMPLES)
def test_the_policy_is_the_same(cores, tmp_path, example):
    model, data = example.save(tmp_path, 8)
    plans = []
    for number in (2, 16):
        cores(number)
        plans.append(tune(model, data=data, backend="emulate", precisions="fp16", fresh=True).outcome.winner.plan)
    assert plans[0] == plans[1]
    assert plans[0].pinned or plans[0].masks


@pytest.mark.parametrize("example", EXAMPLES)
def test_the_diagnosis_is_the_same(cores, tmp_path, monkeypatch, example):
    monkeypatch.setattr(diagnosing, "select_backend", lambda job: FaultyTensorRT())
    model, data = example.save(tmp_path, 7)
    findings = []
    for number in (2, 16):
        cores(number)
        findings.append(diagnose(model, data=data, workers=1).findings)
    assert findings[0] == findings[1] != []


def test_a_metric_function_is_never_called_twice_at_once(cores, tmp_path):
    (tmp_path / "checks.py").write_text(
        "import time\n"
        "calls = []\n"
        "def close(reference, actual, inputs):\n"
        "    calls.append(None)\n"
        "    time.sleep(0.02)\n"
        "    assert len(calls) == 1, 'called while busy'\n"
        "    calls.clear()\n"
        "    return float(abs(reference - actual).max() / abs(reference).max()) / 1e-5\n"
    )
    cores(16)
    model, data = HEALTHY.save(tmp_path, 8)
    accuracy = {"outputs": {"y": {"function": f"{tmp_path}/checks.py:close"}}}
    result = tune(model, data=data, backend="emulate", precisions="fp32,fp16", accuracy=accuracy)
    assert result.outcome.winner.ratio() <= 1
