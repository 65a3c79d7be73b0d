"""Everything that the graph and the samples say about precision, before anything is built."""

from collections import defaultdict
from dataclasses import dataclass, field, replace
from functools import cached_property

from precision_tuner.accuracy.cases import Case, Reference
from precision_tuner.accuracy.checks import worst
from precision_tuner.accuracy.fp32 import Fp32Runner
from precision_tuner.accuracy.gate import Gate
from precision_tuner.analysis.costs import Costs
from precision_tuner.analysis.hazards import lost_epsilons, overflow_pins, rescaling, underflow_pins
from precision_tuner.analysis.ranges import Ranges, measure_ranges
from precision_tuner.errors import InputError
from precision_tuner.graph.accumulate import matrix_products
from precision_tuner.graph.angles import late_sines
from precision_tuner.graph.loops import open_ended_loops
from precision_tuner.graph.masks import carried_by_masks, find_masks, soften_masks
from precision_tuner.graph.model import Model
from precision_tuner.graph.norms import spelled_norms
from precision_tuner.graph.operators import half_on_request
from precision_tuner.graph.quantize import quantized_products
from precision_tuner.graph.regions import Regions
from precision_tuner.graph.rewrite import rewritten
from precision_tuner.plan import PinGroup, Plan, Precision, Rescaling

EXACT_UP_TO = {"fp16": 2048, "bf16": 256}
# A rewrite must be all but invisible in fp32: this share of the gate's limits.
_UNCHANGED = 0.01


@dataclass(frozen=True)
class Guards:
    """A half precision with safe masks, and with what its range and digits require."""

    plan: Plan
    groups: list[PinGroup]
    rescaling: Rescaling | None


@dataclass
class Findings:
    """Each part is worked out on first use, so an fp32-only job measures nothing."""

    model: Model
    gate: Gate
    cases: list[Case]
    _required: dict[tuple[Precision, frozenset[str]], list[PinGroup]] = field(default_factory=dict)

    @classmethod
    def of(cls, model: Model, reference: Reference, cases: list[Case]) -> "Findings":
        if (cut := reference.cut) is not None:
            return cls(cut.model, cut.gate, [cut.cases[case.name] for case in cases])
        return cls(model, reference.gate, list(cases))

    @cached_property
    def fills(self) -> dict[str, float]:
        """All that look like mask fills, each with its magnitude."""
        return find_masks(self.model, [case.inputs for case in self.cases])

    @cached_property
    def under_huge_fills(self) -> set[str]:
        """The tensors that carry a fill which cannot be replaced."""
        return carried_by_masks(self.model, self.fills.keys() - self.masks)

    @cached_property
    def masks(self) -> frozenset[str]:
        """The mask fills whose replacement leaves the fp32 outputs as they are."""
        by_value = defaultdict(set)
        for name, magnitude in self.fills.items():
            by_value[magnitude].add(name)  # equal fills may be compared with each other, so they change together
        accepted: frozenset[str] = frozenset()
        for _, names in sorted(by_value.items(), reverse=True):
            if self._is_unchanged_by(Plan("fp32", masks=accepted | names), self.cases):
                accepted |= names
        return accepted

    @cached_property
    def fusable(self) -> frozenset[str]:
        """The nodes of the spelled-out layer norms, if fusing them leaves the fp32 outputs as they are."""
        nodes = frozenset(name for norm in spelled_norms(self.model) for name in norm.nodes)
        return nodes if nodes and self._is_unchanged_by(Plan("fp32", fused=nodes), self.cases[:1]) else frozenset()

    @cached_property
    def accumulable(self) -> frozenset[str]:
        nodes = frozenset(matrix_products(self.model))
        is_exact = nodes and self._is_unchanged_by(Plan("fp32", accumulated=nodes), self.cases[:1])
        return nodes if is_exact else frozenset()

    @cached_property
    def rescaling(self) -> Rescaling | None:
        """For fp16."""
        found = rescaling(self.model, self._ranges)
        is_exact = found and self._is_unchanged_by(Plan("fp32", rescaled=found.factors), self.cases[:1])
        return found if is_exact else None

    def _is_unchanged_by(self, rewrites: Plan, cases: list[Case]) -> bool:
        try:
            runner = Fp32Runner(rewritten(self.model, rewrites)[0])
        except InputError:
            return False
        return all(worst(case.check(self.gate.strict, runner.run)).ratio <= _UNCHANGED for case in cases)

    @cached_property
    def _ranges(self) -> Ranges:
        softened = soften_masks(self.model, Plan("fp32", masks=self.masks))
        ranges = measure_ranges(softened, (case.inputs for case in self.cases), self.under_huge_fills)
        bounded = self.masks & self.model.inputs.keys()  # before anything reads them
        return ranges.only(lambda name: name in self.model.types and name not in bounded)

    def ranges_outside(self, fused: frozenset[str]) -> Ranges:
        """A fused norm keeps its inner values and its epsilon in fp32."""
        model = self.model
        norms = [norm for norm in spelled_norms(model) if norm.nodes <= fused]
        inner = {name for norm in norms for name in norm.inner_tensors}
        affine = {name for norm in norms for name in (norm.scale, norm.bias)}
        inner.update(
            name
            for name in model.constants.keys() - affine
            if all(reader.name in fused for reader in model.consumers(name))
        )
        return self._ranges.only(lambda name: name not in inner)

    @cached_property
    def regions(self) -> Regions:
        return Regions(self.model)

    @cached_property
    def costs(self) -> Costs:
        return Costs(self.model, self.regions, self._ranges.shapes)

    def required_pins(self, precision: Precision, fused: frozenset[str] = frozenset()) -> list[PinGroup]:
        """What the precision's range or digits cannot hold."""
        if (precision, fused) not in self._required:
            why = f"index arithmetic: {precision} counts exactly only to {EXACT_UP_TO[precision]}"
            groups = [PinGroup(self.regions.index_arithmetic, why)]
            groups.append(PinGroup(open_ended_loops(self.model), "floats decide when this loop ends"))
            if precision == "bf16":
                why = "a Cast after their DequantizeLinear would keep these out of INT8"
                groups.append(PinGroup(quantized_products(self.model), why))
            if precision == "fp16":
                arguments = (self.model, self.regions, self.ranges_outside(fused))
                groups = [*overflow_pins(*arguments), *underflow_pins(*arguments), *groups]
            self._required[precision, fused] = [group for group in groups if group.nodes]
        return self._required[precision, fused]

    def guards(self, precision: Precision, *, rewrites: bool = True) -> Guards:
        fused = self.fusable if rewrites else frozenset()
        rescaled = self.rescaling if rewrites and precision == "fp16" else None
        spared = rescaled.nodes if rescaled else frozenset()
        groups = [replace(group, nodes=group.nodes - spared) for group in self.required_pins(precision, fused)]
        pinned = frozenset().union(*(group.nodes for group in groups))
        factors = rescaled.factors if rescaled else frozenset()
        also_half = half_on_request(self.model) - pinned if rewrites else frozenset()
        plan = Plan(precision, pinned, True, self.masks, rescaled=factors, fused=fused, also_half=also_half)
        return Guards(
            replace(plan, early_sines=self._early_sines(pinned) if rewrites else frozenset()), groups, rescaled
        )

    def _early_sines(self, pinned: frozenset[str]) -> frozenset[str]:
        """The pinned ones whose readers may round them."""
        model = self.model
        return frozenset(
            name
            for name in late_sines(model) & pinned
            if not any(reader.name in pinned for reader in model.consumers(model.nodes[name].output[0]))
        )

    def risks(self, plan: Plan) -> list[str]:
        """What a passing plan leaves exposed to inputs unlike the samples."""
        if not plan.is_half:
            return []
        risks = [
            f"the samples pass without pins for this, but other inputs may not ({group.why})"
            for group in self.required_pins(plan.default, plan.fused)
            if not group.nodes <= plan.beyond_fp16
        ]
        if all(name in plan.pinned for region in self.regions.partition for name in region.nodes):
            risks.append("every node that computes is pinned, so this is no faster than fp32 or TF32")
        if plan.default == "fp16" and (exposed := lost_epsilons(self.model, self._ranges) - plan.pinned - plan.fused):
            risks.append(
                f"{len(exposed)} epsilon(s) are zero in fp16. No sample needs them; if inputs can be all zeros,"
                " add such a sample"
            )
        return risks
