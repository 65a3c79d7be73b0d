"""Ids that are held as floats stay exact, although the samples have only small ones."""

import numpy as np
import pytest
from graphs import Example, evaluate, findings_for, normal, parse, relative_error

from precision_tuner import export, tune
from precision_tuner.formats.plan import Plan

pytestmark = pytest.mark.usefixtures("inline_workers", "no_study")


def looking_up(steps):
    proto = parse(
        f"(float[8] ids) => (float[8,16] y) {{ {steps}  rows = Gather(table, whole)  y = Tanh(rows) }}",
        table=normal(5000, 16),
        one=1.0,
    )
    return Example(proto, lambda seed: {"ids": np.arange(8, dtype=np.float32) + 8 * seed + 1})


def choosing(classes, steps="y = Cast<to=1>(best)", width=1):
    proto = parse(
        f"(float[8,{classes}] x) => (float[8,{width}] y) {{ best = ArgMax<axis=1>(x)  {steps} }}",
        extra=normal(8, 1),
    )
    return Example(proto, lambda seed: {"x": np.eye(8, classes, 3 * seed, np.float32)})


HIGH_IDS, HIGH_CLASSES = {"ids": np.arange(4001, 4009, dtype=np.float32)}, {"x": np.eye(8, 5000, 4001, np.float32)}
CASES = {
    "ids that are cast": (looking_up("whole = Cast<to=7>(ids)"), HIGH_IDS),
    "ids that are shifted first": (looking_up("shifted = Sub(ids, one)  whole = Cast<to=7>(shifted)"), HIGH_IDS),
    "a class": (choosing(5000), HIGH_CLASSES),
    "a class beside other columns": (choosing(5000, "f = Cast<to=1>(best)  y = Concat<axis=1>(f, f)", 2), HIGH_CLASSES),
}


@pytest.mark.parametrize("half_io", [False, True])
@pytest.mark.parametrize("kind", CASES)
def test_the_exported_graph_is_right_on_large_ids(tmp_path, kind, half_io):
    example, large = CASES[kind]
    model, data = example.save(tmp_path)
    result = tune(model, data=data, backend="emulate", precisions="fp16", half_io=half_io)
    fed = {
        name: np.float16(values) if name in (result.policy.precision.half_io or ()) else values
        for name, values in large.items()
    }
    actual, expected = evaluate(export(result.written[0]).path, fed)["y"], evaluate(example.model, large)["y"]
    assert relative_error(actual, expected) <= (1e-3 if "ids" in large else 0)


def test_a_choice_among_few_classes_needs_a_pin_only_where_the_type_cannot_count_them(tmp_path):
    findings = findings_for(choosing(1000).model, choosing(1000).samples(), tmp_path)
    assert [bool(findings.missing_guards(Plan(half))) for half in ("fp16", "bf16")] == [False, True]
