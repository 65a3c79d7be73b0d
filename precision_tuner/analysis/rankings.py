"""The sensitivity of a model in each precision, worked out once for each set of cases."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from functools import cached_property

from precision_tuner.accuracy.cases import Case
from precision_tuner.analysis.calibration import calibrate
from precision_tuner.analysis.findings import Findings
from precision_tuner.analysis.sensitivity import Sensitivity
from precision_tuner.formats.precisions import Precision
from precision_tuner.graph.model import Model
from precision_tuner.graph.regions import Region
from precision_tuner.lowering.int8 import int8_inputs, int8_layers
from precision_tuner.rewrites.centred_keys import CENTRE_KEYS
from precision_tuner.rewrites.rescale import beyond_fp16


@dataclass
class Rankings:
    model: Model
    calibration_cases: list[Case]
    sums_in_half: bool  # whether the back end may sum an fp16 product in fp16
    out_of_time: Callable[[], bool]
    never_int8: frozenset[str] = frozenset()
    _known: dict[Hashable, Sensitivity] = field(default_factory=dict)

    def in_half(self, findings: Findings, precision: Precision) -> Sensitivity:
        if (key := (precision, *findings.cases)) not in self._known:
            plan = replace(findings.guards(precision).plan, allow_tf32=False)  # an engine shows what TF32 adds
            regions = findings.regions.within(self.model.nodes.keys() - plan.pinned)
            self._known[key] = Sensitivity(findings, plan, regions, self.sums_in_half, self.out_of_time)
        return self._known[key]

    def in_int8(self, findings: Findings) -> Sensitivity:
        """Of the layers that need no pin or rescaling, and whose inputs could be calibrated."""
        if (key := ("int8", *findings.cases)) not in self._known:
            plan = findings.guards("fp16").plan
            in_float = beyond_fp16(plan) | CENTRE_KEYS.targets(plan) | self.never_int8
            regions = [
                Region("layers", frozenset(layer))
                for layer in int8_layers(self.model)
                if in_float.isdisjoint(layer) and self._int8_ranges.keys() >= set(layer.values())
            ]
            nodes = frozenset(name for region in regions for name in region.nodes)
            plan = replace(plan, default="fp32", allow_tf32=False, in_int8=nodes, int8_ranges=self.int8_ranges(nodes))
            self._known[key] = Sensitivity(findings, plan, regions, self.sums_in_half, self.out_of_time)
        return self._known[key]

    def int8_ranges(self, nodes: frozenset[str]) -> frozenset[tuple[str, float]]:
        tensors = {tensor for name, tensor in int8_inputs(self.model).items() if name in nodes}
        return frozenset((tensor, self._int8_ranges[tensor]) for tensor in tensors)

    @cached_property
    def _int8_ranges(self) -> dict[str, float]:
        return calibrate(self.model, dict.fromkeys(int8_inputs(self.model).values()), self.calibration_cases)
