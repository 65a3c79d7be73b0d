"""Everything that the graph and the samples say about precision, before anything is built."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property

from precision_tuner.accuracy.checks import worst
from precision_tuner.accuracy.fp32 import Fp32Runner
from precision_tuner.accuracy.gate import Gate
from precision_tuner.accuracy.reference import Case
from precision_tuner.analysis.hazards import lost_epsilons, overflow_pins, rescaling, underflow_pins
from precision_tuner.analysis.ranges import Ranges, measure_ranges
from precision_tuner.graph.masks import find_masks, soften_masks
from precision_tuner.graph.model import Model
from precision_tuner.graph.regions import Regions
from precision_tuner.plan import PinGroup, Plan, Precision, Rescaling

# A mask's new fill must be all but invisible in fp32: this share of the gate's limits.
_UNCHANGED = 0.01


@dataclass
class Findings:
    """Each part is worked out on first use, so an fp32-only job measures nothing."""

    model: Model
    gate: Gate
    cases: list[Case]

    @cached_property
    def masks(self) -> frozenset[str]:
        """The mask fills whose replacement leaves the fp32 outputs as they are."""
        by_value = defaultdict(set)
        for name, magnitude in find_masks(self.model, [case.inputs for case in self.cases]).items():
            by_value[magnitude].add(name)  # equal fills may be compared with each other, so they change together
        accepted: frozenset[str] = frozenset()
        for _, names in sorted(by_value.items(), reverse=True):
            if self._is_unchanged_by(accepted | names):
                accepted |= names
        return accepted

    def _is_unchanged_by(self, masks: frozenset[str]) -> bool:
        runner = Fp32Runner(soften_masks(self.model, Plan("fp32", masks=masks)))
        return all(worst(case.check(self.gate, runner.run)).ratio <= _UNCHANGED for case in self.cases)

    @cached_property
    def _ranges(self) -> Ranges:
        softened = soften_masks(self.model, Plan("fp32", masks=self.masks))
        ranges = measure_ranges(softened, (case.inputs for case in self.cases))
        for name in self.masks & self.model.inputs.keys():
            del ranges.peak[name]  # bounded before anything reads it
        return Ranges(
            *({k: v for k, v in part.items() if k in self.model.types} for part in (ranges.peak, ranges.least))
        )

    @cached_property
    def _regions(self) -> Regions:
        return Regions(self.model)

    def required_pins(self, precision: Precision) -> list[PinGroup]:
        """What the precision's range or digits cannot hold."""
        why = f"index arithmetic: {precision} counts exactly only to {2048 if precision == 'fp16' else 256}"
        groups = [PinGroup(self._regions.index_arithmetic, why)]
        if precision == "fp16":
            arguments = (self.model, self._regions, self._ranges)
            groups = [*overflow_pins(*arguments), *underflow_pins(*arguments), *groups]
        return [group for group in groups if group.nodes]

    def rescaling(self, precision: Precision) -> Rescaling | None:
        return rescaling(self.model, self._ranges) if precision == "fp16" else None

    @cached_property
    def families(self) -> dict[str, PinGroup]:
        """Kinds of region that often gather rounding error, cheapest to pin first."""
        regions = self._regions
        families = {
            "norms": PinGroup(regions.norm_nodes, "rounding: normalization statistics"),
            "residuals": PinGroup(regions.residuals, "rounding: the residual stream adds up errors"),
            "head": PinGroup(regions.with_whole_norms(regions.heads), "rounding: the last steps before an output"),
            "softmax": PinGroup(regions.softmaxes, "rounding: Softmax magnifies errors in its scores"),
            "attention": PinGroup(regions.attention_scores, "rounding: attention scores"),
            "edge products": PinGroup(regions.edge_products, "rounding: the first and last matrix products"),
        }
        return {name: group for name, group in families.items() if group.nodes}

    def risks(self, plan: Plan) -> list[str]:
        """What a passing plan leaves exposed to inputs unlike the samples."""
        if not plan.is_half:
            return []
        risks = [
            f"the samples pass without pins for this, but other inputs may not ({group.why})"
            for group in self.required_pins(plan.default)
            if not group.nodes <= plan.pinned.union(dict(plan.rescaled))
        ]
        if plan.default == "fp16" and (exposed := lost_epsilons(self.model, self._ranges) - plan.pinned):
            risks.append(
                f"{len(exposed)} epsilon(s) are zero in fp16. No sample needs them; if inputs can be all zeros,"
                " add such a sample"
            )
        return risks
