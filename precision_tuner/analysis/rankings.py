"""The sensitivity of a model in each precision, worked out once for each set of cases."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from functools import partial

from precision_tuner.accuracy.cases import Case
from precision_tuner.analysis.calibration import fp8_ranges, int8_ranges, with_one_shortcut_each, without_a_sign
from precision_tuner.analysis.channels import balancing, equalising, measure_channels
from precision_tuner.analysis.findings import Findings
from precision_tuner.analysis.sensitivity import Sensitivity
from precision_tuner.formats.plan import Edit, Plan, nodes_of
from precision_tuner.formats.precisions import ByteType, Precision
from precision_tuner.graph.model import PRODUCT_OPS, Model
from precision_tuner.graph.regions import Region
from precision_tuner.lowering.quantization import (
    quantizable_inputs,
    quantizable_layers,
    quantizable_tensors,
    quantized_only_in,
)
from precision_tuner.rewrites.balanced import BALANCED
from precision_tuner.rewrites.centred_keys import CENTRE_KEYS
from precision_tuner.rewrites.equalise import EQUALISE, nodes_around
from precision_tuner.rewrites.rescale import beyond_fp16
from precision_tuner.rewrites.split_factors import SPLIT_FACTORS
from precision_tuner.rewrites.table import rewritten

SPLITTABLE = "products with constant weights"


@dataclass
class Rankings:
    model: Model
    calibration_cases: list[Case]
    sums_in_half: bool  # whether the back end may sum an fp16 product in fp16
    out_of_time: Callable[[], bool]
    never_int8: frozenset[str] = frozenset()
    progress: Callable[[str], None] = lambda _: None
    _known: dict[Hashable, Sensitivity] = field(default_factory=dict)
    _calibrated: dict[ByteType, tuple[frozenset[Edit], dict[str, float]]] = field(default_factory=dict)

    def of(self, findings: Findings, name: Precision | ByteType) -> Sensitivity:
        if (key := (name, *findings.cases)) not in self._known:
            match name:
                case "int8" | "fp8":
                    plan, regions = self._quantized(findings, name)
                case "tf32":
                    plan, regions = Plan("tf32"), self._products()
                case _:
                    plan, regions = self._in_half(findings, name)
            announce = partial(self.progress, f"ranking {len(regions)} regions by their error in {name}")
            self._known[key] = Sensitivity(findings, plan, regions, self.sums_in_half, self.out_of_time, announce)
        return self._known[key]

    def _in_half(self, findings: Findings, precision: Precision) -> tuple[Plan, list[Region]]:
        plan = replace(findings.guards(precision).plan, allow_tf32=False)  # an engine shows what TF32 adds
        return plan, findings.regions.within(self.model.nodes.keys() - plan.pinned)

    def _products(self) -> list[Region]:
        """TF32 rounds nothing else."""
        splittable, products = set(SPLIT_FACTORS.find(self.model)), self.model.float_nodes_of(PRODUCT_OPS)
        return [Region(SPLITTABLE if one.name in splittable else "products", frozenset({one.name})) for one in products]

    def _quantized(self, findings: Findings, byte_type: ByteType) -> tuple[Plan, list[Region]]:
        """The layers that need no pin or rewrite, and whose inputs could be calibrated."""
        plan = findings.guards("fp16").plan
        in_float = beyond_fp16(plan) | CENTRE_KEYS.targets(plan) | self.never_int8
        edits, ranges = self._calibration(byte_type, findings)
        ranges = with_one_shortcut_each(self.model, ranges, in_float)
        by_input: dict[str, set[str]] = {}  # layers that read one activation share its rounding and its conversion
        for layer in quantizable_layers(self.model, ranges):
            if in_float.isdisjoint(layer) and ranges.keys() >= set(layer.values()):
                by_input.setdefault(next(iter(layer.values())), set()).update(layer)
        regions = [Region("layers", frozenset(nodes)) for nodes in by_input.values()]
        plan = replace(plan, default="fp32", allow_tf32=False, quantized_ranges=frozenset(ranges.items()))
        plan = replace(plan, byte_type=byte_type, rewrites=plan.rewrites | edits)
        return quantized_only_in(plan, nodes_of(regions), self.model), regions

    def _calibration(self, byte_type: ByteType, findings: Findings) -> tuple[frozenset[Edit], dict[str, float]]:
        """The ranges are those after the edits."""
        if byte_type not in self._calibrated:
            model, cases = self.model, self.calibration_cases
            self.progress(f"calibrating {byte_type.upper()} on {len(cases)} input(s)")
            if byte_type == "fp8":
                self._calibrated[byte_type] = frozenset(), fp8_ranges(model, quantizable_inputs(model).values(), cases)
            else:
                edits = self._by_channel(findings)
                even = rewritten(model, Plan("fp32", rewrites=edits))[0]
                ranges = int8_ranges(even, quantizable_tensors(model), cases)
                self._calibrated[byte_type] = edits | without_a_sign(even, ranges), ranges
        return self._calibrated[byte_type]

    def _by_channel(self, findings: Findings) -> frozenset[Edit]:
        model, in_float = self.model, beyond_fp16(findings.guards("fp16").plan)
        measured = measure_channels(model, BALANCED.find(model), self.calibration_cases)
        free = [name for name in EQUALISE.find(model) if in_float.isdisjoint(nodes_around(model, name))]
        wanted = (equalising(name, measured[name]) for name in free if name in measured)
        even = {edit.target: edit for edit in wanted if edit and not findings.exposed_by_equalising(edit)}
        return frozenset([*even.values(), *(balancing(name, one, even.get(name)) for name, one in measured.items())])
