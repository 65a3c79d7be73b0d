"""Faults of precision, confirmed by emulating the plan with each suspect in turn as the only one left."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from precision_tuner.accuracy.cases import Case, Reference
from precision_tuner.accuracy.checks import Check, worst
from precision_tuner.accuracy.rollout import ROLLOUT_RULES
from precision_tuner.analysis.blame import UNEXPLAINED
from precision_tuner.analysis.findings import Findings
from precision_tuner.analysis.sensitivity import Sensitivity
from precision_tuner.backends.emulate import EmulatedRunner
from precision_tuner.backends.protocol import Backend
from precision_tuner.diagnosis.cause import Cause, figures
from precision_tuner.diagnosis.effects import Guilty, guilty_of_rounding, worst_node
from precision_tuner.diagnosis.measured import measured_culprit
from precision_tuner.diagnosis.suspects import Suspect, cured, find_suspects
from precision_tuner.formats.plan import Plan
from precision_tuner.graph.model import Model, has_products
from precision_tuner.graph.modules import patterns_in
from precision_tuner.lowering.emulated import emulated_graph
from precision_tuner.lowering.types import with_inner_pins
from precision_tuner.trials.evaluator import Evaluator

_MOST_CASES = 4  # of the user's, and as many probes
_CLEARLY_WORSE = 2
_TO_WHOLE_NUMBERS = ("Ceil", "Floor", "NonMaxSuppression", "NonZero", "Round")
_SURPRISE = 10  # an engine's error over the emulated one


@dataclass
class Emulator:
    """Keeps one plan loaded."""

    model: Model
    reference: Reference
    backend: Backend  # the one whose results are explained
    progress: Callable[[str], None] = lambda _: None
    _checks: dict[tuple[Plan, str], Check] = field(default_factory=dict)
    _loaded: tuple[Plan, EmulatedRunner, Model] | None = None

    def worst_check(self, plan: Plan, case: Case) -> Check:
        if (plan, case.name) not in self._checks:
            findings = Findings.of_one(self.model, self.reference, case)
            self._checks[plan, case.name] = worst(findings.cases[0].check(findings.gate, self.runner(plan).run))
        return self._checks[plan, case.name]

    def fails_rollout(self, plan: Plan, case: Case) -> bool:
        if self.reference.plugin_free:
            return False
        return not worst(replace(self.reference, cases=[case]).score(self.runner(plan).run)[case.name]).passes

    def runner(self, plan: Plan) -> EmulatedRunner:
        if self._loaded is None or self._loaded[0] != plan:
            self.unload()
            source = self.reference.plugin_free.model if self.reference.plugin_free else self.model
            graph = emulated_graph(Model(source.proto, source.files.subset()), plan)
            self._loaded = plan, EmulatedRunner(graph.path), graph
        return self._loaded[1]

    def unload(self) -> None:
        if self._loaded is not None:
            files, self._loaded = self._loaded[2].files, None
            files.clear()


class Unexplained(NamedTuple):
    """A failure that precision does not account for."""

    case: Case
    nodes: frozenset[str] = frozenset()  # the segment in which it arises, if that was measured


def precision_causes(
    emulator: Emulator, plan: Plan, failing: dict[Case, Check], evaluator: Evaluator | None
) -> Iterator[Cause | Unexplained]:
    """For the cases that an engine or the emulation fails, worst first.

    Each cause is cured before the next case is looked at, so none is reported twice. With an `evaluator`, an error
    that no suspect accounts for is measured on an engine.
    """
    current, rounding_ratio = plan, 0.0
    examined = {False: 0, True: 0}
    on_engine = [case for case, seen in failing.items() if emulator.backend.uses_gpu and seen.rule not in ROLLOUT_RULES]
    only_on_engine = {case for case in on_engine if emulator.worst_check(plan, case).passes}
    for case, seen in failing.items():
        is_probe = case.role == "probe"
        if examined[is_probe] == _MOST_CASES or not (
            not any(examined.values())
            or (case in only_on_engine and not rounding_ratio)
            or emulator.worst_check(current, case).ratio > max(1, 4 * rounding_ratio)
        ):
            continue
        examined[is_probe] += 1
        emulator.progress(f"looking for the cause on {case.name}")
        findings = Findings.of_one(emulator.model, emulator.reference, case)
        before = emulator.worst_check(current, case)
        suspects = find_suspects(findings, current, shows_in_emulation=not before.passes)
        guilty = _guilty(emulator, current, case, suspects, before)
        yield from (_as_cause(findings.model, suspect, case, effect, seen) for suspect, effect in guilty)
        cleared = cured(current, suspects if guilty else [])
        current, left = cured(current, (suspect for suspect, _ in guilty)), emulator.worst_check(cleared, case)
        if rounding_ratio or (guilty and left.passes):
            continue
        remaining = left if guilty or (not before.passes and current != plan) else seen
        if not is_probe or not remaining.passes:
            rounding_ratio = max(left.ratio, 1)
            yield _rounding(emulator, findings, cleared, case, remaining, evaluator if cleared == plan else None)
    emulator.unload()


def _as_cause(model: Model, suspect: Suspect, case: Case, effect: Check | None, seen: Check) -> Cause:
    evidence = suspect.evidence + (f". With only this fault emulated, the check fails for {effect}" if effect else "")
    numbers = figures(magnitude=suspect.magnitude, error_to_limit=(effect or seen).ratio)
    pins = patterns_in(model, suspect.pins & model.float_nodes.keys(), model.float_nodes)
    return Cause(suspect.cause, suspect.node, case.name, evidence, suspect.fix, case.role == "probe", numbers, (*pins,))


def _guilty(
    emulator: Emulator, plan: Plan, case: Case, suspects: list[Suspect], before: Check
) -> list[tuple[Suspect, Check | None]]:
    """Each with its effect alone, where emulation shows one."""
    certain = [(suspect, None) for suspect in suspects if suspect.cause == "overflow"]
    if before.passes:  # only the engine fails; emulation saturates constants and sums in fp32
        return list(certain)
    floor = emulator.worst_check(cured(plan, suspects), case).ratio
    if math.isinf(floor) or (floor > 1 and before.ratio <= _CLEARLY_WORSE * floor):
        return list(certain)
    alone = [(one, emulator.worst_check(cured(plan, set(suspects) - {one}), case)) for one in suspects]
    limit = 1 if floor <= 1 else _CLEARLY_WORSE * floor
    # Where the pins of one cure another too, none shows alone.
    return [(suspect, effect) for suspect, effect in alone if effect.ratio > limit] or [(suspects[0], None)]


def _rounding(
    emulator: Emulator, findings: Findings, plan: Plan, case: Case, seen: Check, evaluator: Evaluator | None
) -> Cause | Unexplained:
    """`evaluator` is given only if `seen` comes from an engine of this very plan."""
    nodes = findings.model.nodes
    products = {name for name, node in nodes.items() if has_products(node)}
    unpinned = nodes.keys() - with_inner_pins(findings.model, plan).pinned
    rounded = plan.quantized or (unpinned if plan.is_half else products)
    if seen.rule in ROLLOUT_RULES and emulator.backend.uses_gpu and not emulator.fails_rollout(plan, case):
        evidence = f"single steps pass and emulation does not show it, but the engine gives {seen}"
        fix = "Its cache or a shape between the tested ones may be wrong. Add such steps as samples, and try again."
        fix = fix if emulator.reference.decoder else "Run `tune` to find the cheapest pins."
        return Cause("drift", None, case.name, evidence, fix)
    emulator.unload()
    regions = findings.regions.within(rounded)
    sensitivity = Sensitivity(findings, plan, regions, emulator.backend.sums_in_half)
    measured = None
    if evaluator and regions and plan.is_half and not plan.quantized and seen.rule not in ROLLOUT_RULES:
        measured = measured_culprit(evaluator, emulator.reference, sensitivity, case, seen)
    if measured and measured.kind == UNEXPLAINED:
        return Unexplained(case, measured.nodes)
    if emulator.backend.uses_gpu and not (regions and _is_within_reach(sensitivity, seen)):
        return Unexplained(case)
    if not regions:
        return Cause("rounding", None, case.name, f"moving values in {plan.default} gives {seen}", "Use fp32.")
    if measured:
        guilty: Guilty | None = Guilty(
            worst_node(sensitivity, measured.nodes, measured.share), measured.nodes, measured.share
        )
    else:
        guilty = guilty_of_rounding(sensitivity)
    share, source = "no few nodes cause it", "on the engine" if measured else "in emulation"
    if guilty:
        share = f"its group of {len(guilty.nodes)} node(s) causes {guilty.share:.0%} of the squared error {source}"
    if plan.is_half:
        cause = "quantization" if plan.quantized else "rounding"
        flips = [name for name, one in nodes.items() if one.op_type in _TO_WHOLE_NUMBERS and seen.rule == "shape"]
        effect = f"change a count, as at node {flips[-1]}, which gives" if flips else "add up, which gives"
        evidence, fix = f"small errors {effect} {seen}; {share}", "Run `tune` to find the cheapest pins."
    else:
        cause = "tf32"
        evidence = f"TensorRT's default fp32 rounds the factors of products to 10 bits, which gives {seen}; {share}"
        fix = (
            "Turn TF32 off (trtexec --noTF32), or run `tune`, which can keep more digits in just the products at fault."
        )
    numbers = figures(error_to_limit=seen.ratio, share=guilty.share if guilty else 0)
    return Cause(cause, guilty.node if guilty else None, case.name, evidence, fix, case.role == "probe", numbers)


def _is_within_reach(sensitivity: Sensitivity, seen: Check) -> bool:
    """Of what emulated rounding gives."""
    is_graded = (seen.limit > 0 and seen.items is None and seen.score is None) or seen.rule == "finite"
    return not is_graded or seen.ratio <= _SURPRISE * max(sensitivity.ratio, 0.2)
