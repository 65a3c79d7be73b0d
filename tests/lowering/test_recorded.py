"""Plans and lowered graphs stay as recorded. After a change that is meant, run `recording.py` and review the diff."""

import json
import os
from pathlib import Path

import pytest
from recording import BENCHMARK_RECORD, SMALL_GRAPHS, SMALL_RECORD, record_benchmark, record_small


@pytest.mark.parametrize("name", SMALL_GRAPHS)
def test_a_small_graph_is_planned_and_lowered_as_recorded(tmp_path, name):
    assert record_small(name, tmp_path) == json.loads(SMALL_RECORD.read_text())[name]


@pytest.mark.skipif("BENCHMARK_MODELS" not in os.environ, reason="set BENCHMARK_MODELS to make_models.py's folder")
def test_the_benchmark_models_are_planned_and_lowered_as_recorded():
    recorded, folder = json.loads(BENCHMARK_RECORD.read_text()), Path(os.environ["BENCHMARK_MODELS"])
    assert {name: record_benchmark(folder / f"{name}.onnx") for name in recorded} == recorded
