"""What the ranges of a sample hold against a half-precision plan, each with the change that would cure it."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from precision_tuner.analysis.findings import Findings
from precision_tuner.analysis.hazards import FP16_LEAST_NORMAL, describe, overflow_pins, short_number, underflow_pins
from precision_tuner.diagnosis.effects import harmless_overflows
from precision_tuner.formats.plan import MASK_FILL, Plan, nodes_of
from precision_tuner.formats.precisions import FP16_MAX, NUMBER_TYPES
from precision_tuner.graph.model import PRODUCT_OPS
from precision_tuner.lowering.types import with_inner_pins
from precision_tuner.rewrites.masks import SAFE_MASKS
from precision_tuner.rewrites.rescale import beyond_fp16

# The input in which each of these takes positions. A small error there picks other data.
_COORDINATE_INPUTS = {"Ceil": 0, "Floor": 0, "GridSample": 1, "NonMaxSuppression": 0, "RoiAlign": 1, "Round": 0}
_MUCH_SMALLER = 16  # so that its rounding hardly moves a coordinate


@dataclass(frozen=True)
class Suspect:
    cause: str
    node: str
    evidence: str
    fix: str
    magnitude: float
    pins: frozenset[str] = frozenset()
    masks: frozenset[str] = frozenset()


def cured(plan: Plan, suspects: Iterable[Suspect]) -> Plan:
    for suspect in suspects:
        plan = replace(plan, pinned=plan.pinned | suspect.pins, rewrites=plan.rewrites | SAFE_MASKS.on(suspect.masks))
    return plan


def find_suspects(findings: Findings, plan: Plan, *, shows_in_emulation: bool) -> list[Suspect]:
    """For the one case of `findings`. Only where emulation shows the failure can it clear an overflow."""
    return list(_Survey(findings, plan, shows_in_emulation).suspects()) if plan.is_half else []


class _Survey:
    def __init__(self, findings: Findings, plan: Plan, shows_in_emulation: bool) -> None:
        plan = with_inner_pins(findings.model, replace(plan, pinned=plan.pinned | findings.unrun))
        self._findings, self._plan, self._model = findings, plan, findings.model
        self._shows_in_emulation = shows_in_emulation
        self._ranges = findings.ranges_under(plan)
        self._fills, self._masked = findings.fills, findings.under_huge_fills

    def suspects(self) -> Iterator[Suspect]:
        if self._plan.default == "fp16":
            yield from self._overflow()
        yield from self._masks()
        if self._plan.default == "fp16":
            yield from self._underflow()
        yield from self._index_arithmetic()
        yield from self._coordinates()

    def _pins_for_overflow(self, *, of_masks: bool) -> frozenset[str]:
        ranges = self._ranges.only(lambda name: (name in self._masked) == of_masks)
        groups = overflow_pins(self._model, self._findings.regions, ranges)
        return nodes_of(groups) - beyond_fp16(self._plan)

    def _in_order(self, nodes: frozenset[str]) -> list[str]:
        return list(filter(nodes.__contains__, self._model.nodes))

    def _overflow(self) -> Iterator[Suspect]:
        pins, peaks = self._pins_for_overflow(of_masks=False), self._ranges.peak
        pins -= harmless_overflows(self._findings, self._plan, pins) if self._shows_in_emulation else set()
        for name in self._in_order(pins):
            node = self._model.nodes[name]
            tensors = [tensor for tensor in [*node.input, *node.output] if tensor not in self._masked]
            sizes = [(peaks.get(tensor, 0), describe(self._model, tensor)) for tensor in tensors]
            for peak, subject in sizes:
                if peak > FP16_MAX:
                    evidence = f"{subject} reaches {short_number(peak)}, and fp16 ends at {FP16_MAX}"
                    fix = f"Keep the {len(pins)} node(s) around such values in fp32, as `tune` does."
                    yield Suspect("overflow", name, evidence, fix, peak, pins)
                    return

    def _masks(self) -> Iterator[Suspect]:
        plan, model = self._plan, self._model
        largest = FP16_MAX / 2 if plan.default == "fp16" else NUMBER_TYPES[plan.default].largest
        safe = SAFE_MASKS.targets(plan)
        fills = {name: size for name, size in self._fills.items() if size > largest and name not in safe}
        readers = frozenset(node.name for name in fills for node in model.users(name)) - plan.pinned
        if not readers:
            return
        pins, size = self._pins_for_overflow(of_masks=True), max(fills.values())
        evidence = f"a mask is filled with {short_number(-size)}, which {plan.default} cannot hold or add to"
        fix = f"Keep the {len(pins)} node(s) that carry it in fp32" if pins else f"Use a fill such as {MASK_FILL:g}"
        softened = self._findings.masks.intersection(fills)
        first = self._in_order(readers)[0]
        yield Suspect("mask constant", first, evidence, f"{fix}, as `tune` does.", size, pins, softened)

    def _underflow(self) -> Iterator[Suspect]:
        model, ranges = self._model, self._ranges
        for group in underflow_pins(model, self._findings.regions, ranges):
            pins = group.nodes - self._plan.pinned
            tiny = [
                (name, tensor, size)
                for name in self._in_order(pins)
                for tensor in [*model.nodes[name].input, *model.nodes[name].output]
                if 0 < (size := ranges.least.get(tensor, ranges.peak.get(tensor, 0))) < FP16_LEAST_NORMAL
            ]
            for name, tensor, size in sorted(tiny, key=lambda entry: entry[1] not in model.constants)[:1]:
                is_epsilon = tensor in model.constants and model.nodes[name].op_type in ("Add", "Clip", "Max")
                loss = "fp16 flushes to zero" if size < 2.0**-25 else "keeps few digits in fp16"
                subject = "an epsilon" if is_epsilon else describe(model, tensor)
                evidence = f"{subject} is as small as {short_number(size)}, which {loss}"
                fix = f"Keep the {len(pins)} node(s) around it in fp32, as `tune` does."
                yield Suspect("underflow", name, evidence, fix, size, pins)

    def _index_arithmetic(self) -> Iterator[Suspect]:
        nodes, half = self._model.nodes, self._plan.default
        exact = NUMBER_TYPES[half].exact_up_to
        if not (pins := self._findings.regions.index_arithmetic - self._plan.pinned):
            return
        peaks = {name: self._ranges.peak.get(nodes[name].output[0], 0) for name in self._in_order(pins)}
        name = next((name for name, peak in peaks.items() if peak > exact), next(iter(peaks)))
        kind = "angles" if any(nodes[name].op_type in ("Cos", "Sin") for name in pins) else "positions or lengths"
        peak = max(peaks.values())
        evidence = f"{kind} up to {peak:.5g} are computed in {half}, which counts exactly only to {exact}"
        fix = f"Keep these {len(pins)} node(s) in fp32, as `tune` does."
        yield Suspect("index arithmetic", name, evidence, fix, peak, pins)

    def _coordinates(self) -> Iterator[Suspect]:
        """Positions that depend on the data, from where they grow large to the node that uses them."""
        model, peaks, half = self._model, self._ranges.peak, self._plan.default
        known = self._findings.regions.index_arithmetic
        users = [node for node in model.float_nodes_of(_COORDINATE_INPUTS) if node.name not in known]
        sizes = {node.name: peaks.get(node.input[_COORDINATE_INPUTS[node.op_type]], 0) for node in users}
        steps = {name: self._steps_to(name, size) - self._plan.pinned for name, size in sizes.items() if size}
        if not (pins := frozenset().union(*steps.values())):
            return
        user = max(filter(steps.get, steps), key=sizes.__getitem__)
        size, nodes = sizes[user], self._in_order(steps[user])
        name = next((one for one in nodes if peaks.get(model.nodes[one].output[0], 0) >= size / 2), nodes[0])
        step = 2 ** math.ceil(math.log2(size)) / NUMBER_TYPES[half].exact_up_to
        evidence = (
            f"the coordinates for a {model.nodes[user].op_type} reach {size:.5g}, where {half} has steps of {step:.2g}"
        )
        pins |= steps.keys() - self._plan.pinned
        yield Suspect("index arithmetic", name, evidence, f"Keep these {len(pins)} node(s) in fp32.", size, pins)

    def _steps_to(self, user: str, size: float) -> frozenset[str]:
        node, peaks = self._model.nodes[user], self._ranges.peak
        steps = self._model.upstream(
            [node.input[_COORDINATE_INPUTS[node.op_type]]],
            lambda step: step.op_type not in PRODUCT_OPS and peaks.get(step.output[0], 0) * _MUCH_SMALLER >= size,
        )
        return frozenset(step.name for step in steps if step.name in self._model.nodes)
