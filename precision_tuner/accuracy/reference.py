"""The cases that candidates are scored on: each an input with its fp32 answer."""

import pickle
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import numpy as np

from precision_tuner.accuracy.checks import Check, pooled, worst
from precision_tuner.accuracy.fp32 import Fp32Runner
from precision_tuner.accuracy.gate import Gate
from precision_tuner.accuracy.padding import find_padded_axes
from precision_tuner.errors import InputError, summary
from precision_tuner.graph.editor import with_outputs
from precision_tuner.graph.model import Model, Tensors
from precision_tuner.limits import Limits
from precision_tuner.samples.shapes import Profile, Shapes, format_shape, resized, shapes_of

_HOLD_BACK_EVERY = 4
Role = Literal["search", "held back", "range end"]


@dataclass(frozen=True)
class Case:
    """Its tensors wait in a private file, so that they need not all fit in memory or be sent to each worker."""

    name: str
    role: Role
    file: Path
    periods: frozenset[int] = frozenset()  # the lengths at which a made input repeats its sample

    def load(self) -> tuple[Tensors, Tensors]:
        """The inputs, and the reference's results."""
        return pickle.loads(self.file.read_bytes())

    def check(self, gate: Gate, run: Callable[[Tensors], Tensors]) -> list[Check]:
        inputs, expected = self.load()
        return replace(gate, periods=self.periods).check(inputs, expected, run(inputs))

    @property
    def pool(self) -> str:
        """Agreement is counted over the search samples, over the held-back ones, and for each range end alone."""
        return self.name if self.role == "range end" else self.role

    @property
    def inputs(self) -> Tensors:
        return self.load()[0]


def check_cases(cases: list[Case], check: Callable[[Case], list[Check]]) -> dict[str, list[Check]]:
    pools: dict[str, dict[str, list[Check]]] = {}
    for case in cases:
        pools.setdefault(case.pool, {})[case.name] = check(case)
    checks = {name: found for pool in pools.values() for name, found in pooled(pool).items()}
    return {case.name: checks[case.name] for case in cases}


@dataclass(frozen=True)
class Reference:
    gate: Gate
    cases: list[Case]
    timed_case: Case  # at the opt shapes
    provider: str

    def case(self, name: str) -> Case:
        return next(case for case in self.cases if case.name == name)


def make_reference(model: Model, samples: dict[str, Tensors], profile: Profile, limits: Limits) -> Reference:
    gate = Gate.for_model(model, limits)
    runner = Fp32Runner(with_outputs(model, gate.inner_tensors))

    def make_case(name: str, role: Role, inputs: Tensors, remedy: str) -> Case:
        try:
            results = runner.run(inputs)
        except Exception as error:
            shapes = ", ".join(f"{key}:{format_shape(shape)}" for key, shape in shapes_of(inputs).items())
            raise InputError(f"The model fails in fp32 on {name} ({shapes}): {summary(error)} {remedy}") from error
        for output in gate.outputs:
            if not limits.expect_nan and results[output].dtype.kind == "f" and np.isnan(results[output]).any():
                raise InputError(
                    f"Output {output!r} holds NaN even in fp32 on {name}, so precision is not the cause. {remedy}"
                    " If NaN is right there, set `accuracy: {expect_nan: true}` in a job file."
                )
        case = Case(name, role, model.files.new_file(".case"))
        case.file.write_bytes(pickle.dumps((inputs, results)))
        return case

    cases = []
    by_shapes: dict[Hashable, Case] = {}
    for position, (name, inputs) in enumerate(samples.items(), 1):
        role: Role = "search" if position % _HOLD_BACK_EVERY else "held back"
        cases.append(make_case(f"sample {name}", role, inputs, "Give --data valid inputs, or correct --opt-shapes."))
        by_shapes.setdefault(_key(shapes_of(inputs)), cases[-1])

    if not any(case.load()[1][output].size for case in cases for output in gate.outputs):
        raise InputError("Every output is empty on every sample, so nothing could be compared. Give other samples.")

    searched = [inputs for inputs, case in zip(samples.values(), cases, strict=True) if case.role == "search"]
    largest = max(searched, key=lambda sample: sum(array.size for array in sample.values()))
    for part, shapes in profile.parts().items():
        if _key(shapes) not in by_shapes:
            remedy = f"Set --{part}-shapes to shapes that the model takes, or add a sample of these shapes."
            case = make_case(f"the {part} shapes", "range end", resized(largest, shapes), remedy)
            sizes = [pair for name, shape in shapes.items() for pair in zip(largest[name].shape, shape, strict=True)]
            cases.append(replace(case, periods=frozenset(old for old, new in sizes if 0 < old < new)))
            by_shapes[_key(shapes)] = cases[-1]

    gate = replace(gate, padded_axes=find_padded_axes(runner.run, samples.values(), model.outputs))
    _require_usable_metrics(gate, cases)
    return Reference(gate, cases, by_shapes[_key(profile.opt)], runner.provider)


def _require_usable_metrics(gate: Gate, cases: list[Case]) -> None:
    """Try the job's metrics on the reference itself, before any build is spent on them."""
    if not gate.limits.outputs:
        return
    for name in gate.outputs:
        if (threshold := gate.limits.of(name).mask_threshold) is not None:
            sides = {side for case in cases for side in np.unique(case.load()[1][name] > threshold)}
            if len(sides) < 2:
                raise InputError(
                    f"accuracy.outputs: all values of {name!r} lie on one side of mask_threshold {threshold:g}, so"
                    " almost any engine would pass. Correct it."
                )
    checks = check_cases(cases, lambda case: case.check(gate, lambda _: case.load()[1]))
    for case in cases:
        if (check := worst(checks[case.name])).ratio > 1:
            raise InputError(
                f"accuracy.outputs: even the fp32 result fails on {case.name} ({check}). Correct the metric."
            )
        if case.role == "search" and (empty := [check for check in checks[case.name] if check.items == 0]):
            raise InputError(
                f"accuracy.outputs: the samples give {empty[0].output!r} nothing to match, so any engine would pass."
                " Give samples with detections, or lower min_score."
            )


def _key(shapes: Shapes) -> Hashable:
    return frozenset(shapes.items())
