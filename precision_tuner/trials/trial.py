"""A candidate, and what became of it."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from precision_tuner.accuracy.checks import Check, worst
from precision_tuner.backends.protocol import EngineLayers, Latency
from precision_tuner.formats.plan import PinGroup, Plan

WARM_START = "the earlier policy"
Tried = tuple[dict[str, Any], str]  # a candidate's parameters, and its plan's fingerprint


@dataclass(frozen=True)
class Candidate:
    label: str
    plan: Plan
    groups: tuple[PinGroup, ...] = ()  # the nodes outside the default precision, each in one group
    work: float = 0.0  # a guess at its relative cost, which orders drafts and is never reported
    is_edited: bool = False  # by the user, so it wins if it can
    pinned_products: int = 0
    missing_guards: tuple[PinGroup, ...] = ()  # with any, it is only a baseline
    parameters: dict[str, Any] = field(default_factory=dict, compare=False)  # its point in the search space


@dataclass
class Trial:
    candidate: Candidate
    built: Path | None = None
    failure: str | None = None  # why it could not be built or run
    model_at_fault: bool = False
    stopped: bool = False  # by the search, so the failure says nothing about the candidate
    checks: dict[str, list[Check]] = field(default_factory=dict)  # by case
    layers: EngineLayers | None = None
    latency: Latency | None = None
    latency_under_load: Latency | None = None  # beside other builds, so only an upper bound
    gpu_was_busy: bool = False
    was_loaded: bool = False  # and not built
    is_recalled: bool = False  # from an earlier run, and not scored in this one

    @property
    def plan(self) -> Plan:
        return self.candidate.plan

    @property
    def is_plain(self) -> bool:
        """Its label says so even where the back end forced pins on it."""
        plan = self.plan
        return self.candidate.label == plan.default or plan == Plan(plan.default, allow_tf32=plan.is_half)

    @property
    def built_engine(self) -> Path | None:
        """The built file, if it is an engine."""
        return self.built if self.built and self.built.suffix == ".engine" else None

    @property
    def engine(self) -> Path | None:
        """One that might be shipped."""
        return self.built_engine if self.built_engine and self.qualifies() else None

    def qualifies(self, cases: Iterable[str] | None = None) -> bool:
        """Whether it passes the gate on the given cases, or on all, and has every guard."""
        return self.ratio(cases) <= 1 and not self.candidate.missing_guards

    @property
    def verdict(self) -> str:
        if self.ratio() > 1:
            return self.failure or "fails on {}: {}".format(*self.worst_case())
        return f"lacks a guard ({missing[0].why})" if (missing := self.candidate.missing_guards) else "passes"

    def worst_case(self, cases: Iterable[str] | None = None) -> tuple[str, Check]:
        """The worst check on the given cases, or on all."""
        found = {case: worst(self.checks[case]) for case in (self.checks if cases is None else cases)}
        return max(found.items(), key=lambda entry: entry[1].ratio)

    def ratio(self, cases: Iterable[str] | None = None) -> float:
        """The worst ratio of error to limit: at most 1 passes."""
        return math.inf if self.failure else self.worst_case(cases)[1].ratio
