"""The benchmark scripts, as far as they run without a GPU."""

import subprocess
import sys
from pathlib import Path
from runpy import run_path

import pytest

BENCHMARKS = Path(__file__).parents[1] / "benchmarks"


def test_the_scripts_load():
    """But for those that need PyTorch or ModelOpt."""
    names = {path.stem for path in BENCHMARKS.glob("*.py")} - {"autocast", "data", "make_models"}
    command = [sys.executable, "-c", f"import {', '.join(names)}"]
    assert subprocess.run(command, cwd=BENCHMARKS, check=False).returncode == 0


@pytest.mark.parametrize(
    ("fresh", "last_rows"),
    [
        (0.9, ["| b | 2.00 | 1.50 | fp32 | 8.00 |", "| Geometric mean |  |  |  | 4.00 |"]),
        (1.1, ["| a | 2.00 | 1.50 | fp32 | 2.00 |", "| b |  | 1.50 | fp32 |  |"]),
    ],
)
def test_only_engines_that_pass_count_toward_a_speed_up(fresh, last_rows):
    tables = run_path(str(BENCHMARKS / "tables.py"))
    results = [
        tables["Result"](model, *fields)
        for model, fp32_ms, on_fresh in (("a", 4, None), ("b", 16, fresh))
        for fields in [
            ("fp16", 40, 1, {"search": 3}),
            ("fp32", 20, fp32_ms, {"search": 0}),
            ("autocast", 9),
            (tables["REBUILD"], 50, 2, {"search": 0.5}),
            (tables["TUNER"], 60, 2, {"search": 0.5}, on_fresh),
        ]
    ]
    assert list(tables["ratio_table"](results))[-2:] == last_rows
    assert [line.split(" | ")[3] for line in list(tables["engine_table"](results))[2:5]] == [
        "fails",
        "passes",
        "no engine",
    ]
