"""The cases that candidates are scored on: each an input with its fp32 answer."""

import pickle
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import numpy as np

from precision_tuner.accuracy.checks import Check, is_malformed, pooled
from precision_tuner.accuracy.gate import Gate
from precision_tuner.accuracy.rollout import check_rollout
from precision_tuner.accuracy.stability import FILLS, PoisonedRun, check_runs
from precision_tuner.accuracy.transcripts import Transcriber, Transcript
from precision_tuner.graph.decoder import Decoder
from precision_tuner.graph.model import Model, Run, Tensors
from precision_tuner.samples.shapes import Profile
from precision_tuner.system.errors import TunerError, summary

Role = Literal["search", "held back", "range end", "probe"]


@dataclass(frozen=True)
class Case:
    """Its tensors wait in a private file, so that they need not all fit in memory or be sent to each worker."""

    name: str
    role: Role
    file: Path
    has_blind_rows: bool = False  # whether some attention row has nothing but masked positions
    rollout: Path | None = None  # the reference's logits at each step from here
    is_last_step: bool = False  # of a rollout from a sample, whose role it shares
    transcripts: tuple[Transcript, ...] = ()  # in fp32

    @classmethod
    def saved(cls, name: str, role: Role, model: Model, inputs: Tensors, results: Tensors) -> "Case":
        file = model.files.new_file(".case")
        with file.open("wb") as stream:
            for part in (inputs, results):
                pickle.dump(part, stream, pickle.HIGHEST_PROTOCOL)
        return cls(name, role, file)

    def load(self) -> tuple[Tensors, Tensors]:
        """The inputs, and the reference's results."""
        with self.file.open("rb") as stream:
            return pickle.load(stream), pickle.load(stream)

    def check(self, gate: Gate, run: Run) -> list[Check]:
        return self.check_runs(gate, lambda inputs, _: run(inputs), runs=1)

    def check_runs(self, gate: Gate, run: PoisonedRun, runs: int) -> list[Check]:
        on_probe, is_alone = self.role == "probe", self.role == "range end"
        own = replace(gate, on_probe=on_probe, is_alone=is_alone, has_blind_rows=self.has_blind_rows)
        return check_runs(own, *self.load(), run, runs)

    @property
    def pool(self) -> str:
        """Agreement is counted over the search samples, over the held-back ones, and for each made input alone."""
        return self.role if self.role in ("search", "held back") else self.name

    @property
    def is_sample(self) -> bool:
        return self.role in ("search", "held back") and not self.is_last_step

    @property
    def inputs(self) -> Tensors:
        with self.file.open("rb") as stream:
            return pickle.load(stream)

    @property
    def failure_prefix(self) -> str:
        return f"on {self.name}: "


def check_cases(cases: list[Case], check: Callable[[Case], list[Check]]) -> dict[str, list[Check]]:
    pools: dict[str, dict[str, list[Check]]] = {}
    for case in cases:
        pools.setdefault(case.pool, {})[case.name] = check(case)
    checks = {name: found for pool in pools.values() for name, found in pooled(pool).items()}
    return {case.name: checks[case.name] for case in cases}


@dataclass(frozen=True)
class PluginFreeReference:
    """A model without the plugins that ONNX Runtime cannot run, for analysis. The cases hold their results."""

    model: Model
    gate: Gate
    cases: dict[str, Case]


@dataclass(frozen=True)
class Reference:
    gate: Gate
    cases: list[Case]
    timed_case: Case  # at the opt shapes
    source: str  # what computed it
    profile: Profile
    decoder: Decoder | None = None
    plugin_free: PluginFreeReference | None = None
    transcriber: Transcriber | None = None

    def case(self, name: str) -> Case:
        return next(case for case in self.cases if case.name == name)

    def score(self, run: PoisonedRun, runs: int = 1) -> dict[str, list[Check]]:
        def check(case: Case) -> list[Check]:
            try:
                return self._check(case, run, runs)
            except TunerError:
                raise
            except Exception as error:
                raise RuntimeError(case.failure_prefix + summary(error)) from error

        return check_cases(self.cases, check)

    def _check(self, case: Case, run: PoisonedRun, runs: int) -> list[Check]:
        latest: Tensors = {}

        def remembered(inputs: Tensors, fill: int) -> Tensors:
            latest.update(results := run(inputs, fill))
            return results

        def step(inputs: Tensors) -> Tensors:
            return run(inputs, FILLS[0])

        checks = case.check_runs(self.gate, remembered, runs)
        if self.decoder and case.rollout:
            checks += check_rollout(self.decoder, step, case.inputs, np.load(case.rollout), self.gate.limits)
        if self.transcriber and case.transcripts and not is_malformed(checks):
            checks.append(self.transcriber.check(case.transcripts, case.inputs, latest, step))
        return checks
