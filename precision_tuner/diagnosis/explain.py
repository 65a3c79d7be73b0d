"""From trials that went wrong to their causes."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from precision_tuner.accuracy.cases import Case, Reference
from precision_tuner.accuracy.checks import Check, worst
from precision_tuner.accuracy.rollout import ROLLOUT_RULES
from precision_tuner.accuracy.stability import UNSTABLE, UNWRITTEN
from precision_tuner.diagnosis.cause import Cause, figures
from precision_tuner.diagnosis.narrow import Part, narrow
from precision_tuner.diagnosis.precision import Emulator, Unexplained, precision_causes
from precision_tuner.formats.precisions import PRECISIONS
from precision_tuner.graph.modules import module_paths
from precision_tuner.lowering.quantization import is_quantized
from precision_tuner.samples.shapes import shapes_of
from precision_tuner.trials.evaluator import Evaluator
from precision_tuner.trials.trial import Trial

_ERRATIC = {UNWRITTEN: "unwritten output", UNSTABLE: "unstable output"}
_ENDS = {"min": "smallest", "max": "largest"}
_REPORT_IT = "Try another TensorRT version, and report it with `tune diagnose --share`."


class Explanation:
    """With an `evaluator`, a fault that precision does not explain is narrowed by building parts of the model."""

    def __init__(self, emulator: Emulator, trials: Iterable[Trial], evaluator: Evaluator | None = None) -> None:
        self._emulator, self._model, self._reference = emulator, emulator.model, emulator.reference
        self._evaluator = evaluator
        self._explained: set[str] = set()  # cases that fail for a reason that no narrower precision changes
        self.part: Part | None = None
        widest_first = sorted(trials, key=lambda trial: PRECISIONS.index(trial.plan.default))
        causes = [cause for trial in widest_first for cause in self._causes(trial)]
        distinct: dict[tuple[str, str | None], Cause] = {}
        for cause in sorted(causes, key=lambda cause: cause.probe):
            distinct.setdefault((cause.cause, cause.node), cause)
        paths = module_paths(self._model.main)
        self.causes = [replace(cause, module=paths.get(cause.node or "")) for cause in distinct.values()]

    def _causes(self, trial: Trial) -> Iterator[Cause]:
        if trial.failure:
            yield from [] if trial.state == "stopped" else [_failure(trial, self._reference)]
            return
        checks = {case: _most_telling(trial.checks[case.name]) for case in self._reference.cases}
        order = sorted(checks, key=lambda case: (_remoteness(case, checks[case]), -checks[case].ratio))
        failing = {case: checks[case] for case in order if not checks[case].passes and case.name not in self._explained}
        end = _only_end(self._reference, [case for case in failing if case.role != "probe"])
        for cause in self._causes_on(trial, failing, end):
            is_at_end = end and not cause.probe
            yield replace(cause, evidence=f"{cause.evidence}. Only the {end} shapes fail") if is_at_end else cause

    def _causes_on(self, trial: Trial, failing: dict[Case, Check], end: str | None) -> Iterator[Cause]:
        for case in list(failing):
            if erratic := [check for check in trial.checks[case.name] if check.rule in _ERRATIC]:
                del failing[case]
                self._explained.add(case.name)
                yield from (self._erratic(trial, case, check) for check in erratic)
        if trial.plan.default == "fp32":
            self._explained.update(case.name for case in failing)
            unexplained: Iterable[Cause | Unexplained] = map(Unexplained, list(failing)[:1])
        else:
            unexplained = precision_causes(self._emulator, trial.plan, failing, self._evaluator)
        for found in unexplained:
            yield found if isinstance(found, Cause) else self._engine_fault(trial, found, failing[found.case], end)

    def _erratic(self, trial: Trial, case: Case, check: Check) -> Cause:
        node = self._model.producers.get(check.output)
        empty = [name for name, array in case.inputs.items() if not array.size]
        evidence = f"in {trial.plan.default}, {check}" + (f", with the input {empty[0]} empty" if empty else "")
        remedy = "Give that input one masked position instead of none. " if empty else ""
        fix = f"Pins will not help: the engine most likely uses memory that it did not write. {remedy}{_REPORT_IT}"
        return Cause(_ERRATIC[check.rule], node.name if node else None, case.name, evidence, fix, case.role == "probe")

    def _engine_fault(self, trial: Trial, fault: Unexplained, check: Check, end: str | None) -> Cause:
        plan, case, is_probe = trial.plan, fault.case, fault.case.role == "probe"
        if plan.default == "fp32":
            name, fix = f"{end} shape" if end else "wrong in fp32", "Precision is not the cause, so pins will not help."
            evidence = f"the engine is wrong even in true fp32, with TF32 off ({check})"
            if is_quantized(self._model):
                evidence += ". The model's Q/DQ nodes can magnify harmless differences"
        else:
            name, fix = "kernel fault", "Pins help only if they change the kernel."
            evidence = f"the {plan.default} engine is far worse than rounding explains ({check})"
        first = next(filter(fault.nodes.__contains__, self._model.nodes), None)
        if first:
            evidence += f". Taps show that it arises among {len(fault.nodes)} node(s), from {first} on"
        if end:
            fix += " Narrow the range of shapes, or build an engine for these shapes alone."
        numbers = figures(error_to_limit=check.ratio)
        if self._evaluator is None or self._reference.plugin_free or self.part or self._evaluator.clock.expired:
            fix = f"{fix} `tune diagnose` narrows it down." if self._evaluator is None else f"{fix} {_REPORT_IT}"
            return Cause(name, first, case.name, evidence, fix, is_probe, numbers)

        self._evaluator.progress(f"narrowing the fault on {case.name}")
        narrowed = narrow(self._evaluator, plan, case, self._reference.gate.limits, fault.nodes)
        if narrowed is None:
            evidence += ". A second engine, built for these shapes alone, did not show it under the default limits"
            return Cause(name, first, case.name, evidence, f"{fix} {_REPORT_IT}", is_probe, numbers)
        self.part, nodes = narrowed.part, narrowed.part.model.nodes
        operators = ", ".join(node.op_type for node in list(nodes.values())[:8]) + ", ..." * (len(nodes) > 8)
        evidence += f". The smallest part found that still diverges has {len(nodes)} node(s): {operators}"
        if narrowed.is_cured_by_exposing:
            evidence += ". It passes with its inner tensors exposed, so a fusion is at fault"
            fix += " Mark those tensors as outputs of the model."
        fix = f"{fix} {_REPORT_IT}"
        return Cause(name, next(iter(nodes)), case.name, evidence, fix, is_probe, numbers, subgraph=(*nodes,))


def _most_telling(checks: list[Check]) -> Check:
    of_one_step = worst(check for check in checks if check.rule not in ROLLOUT_RULES)
    return worst(checks) if of_one_step.passes else of_one_step


def _remoteness(case: Case, check: Check) -> tuple[bool, ...]:
    """The user's own samples come first. A failed rollout does not say which of its steps to look at."""
    return case.role == "probe", check.rule in ROLLOUT_RULES, not case.is_sample


def _failure(trial: Trial, reference: Reference) -> Cause:
    failure, label = str(trial.failure), trial.candidate.label
    case = next((case for case in reference.cases if failure.startswith(case.failure_prefix)), None)
    if case is None:
        fix = f"If it needs longer, raise build_time_limit. {_REPORT_IT}"
        return Cause("build failure", None, None, f"the {label} engine could not be built and run: {failure}", fix)
    end = _only_end(reference, [case])
    evidence = f"the {label} engine does not run: {failure.removeprefix(case.failure_prefix)}"
    fix = f"Narrow the range of shapes. {_REPORT_IT}" if end else _REPORT_IT
    return Cause(f"{end} shape" if end else "run failure", None, case.name, evidence, fix, case.role == "probe")


def _only_end(reference: Reference, failing: list[Case]) -> str | None:
    """Which end of the range all these cases lie at, if the range has others."""
    profile = reference.profile
    for part, word in _ENDS.items():
        if failing and profile.min != profile.max:
            at_end = [case for case in reference.cases if shapes_of(case.inputs) == profile.parts()[part]]
            if set(failing) == {case for case in at_end if case.role != "probe"}:
                return word
    return None
