"""Why a plan goes wrong on some samples, as far as ranges and emulation can tell."""

from collections.abc import Iterator
from dataclasses import dataclass

from precision_tuner.accuracy.gate import Gate
from precision_tuner.accuracy.reference import Case
from precision_tuner.analysis.findings import Findings
from precision_tuner.analysis.hazards import FP16_MAX, short_number
from precision_tuner.analysis.sensitivity import Sensitivity
from precision_tuner.graph.model import PRODUCT_OPS, Model
from precision_tuner.plan import Plan


@dataclass(frozen=True)
class Cause:
    cause: str
    node: str  # the first or worst one
    sample: str
    evidence: str
    fix: str

    def __str__(self) -> str:
        return f"{self.cause} at node {self.node}, on {self.sample}: {self.evidence}. {self.fix}"


def likely_causes(model: Model, gate: Gate, case: Case, plan: Plan, *, sums_in_half: bool) -> list[Cause]:
    """For a case that the plan fails, the likeliest first."""
    if not plan.is_half:
        return []
    findings = Findings(model, gate, [case])
    found = [Cause(cause, node, case.name, evidence, fix) for cause, node, evidence, fix in _hazards(findings, plan)]
    is_certain = any(cause.cause == "overflow" for cause in found)
    return found if is_certain else [*found, *_rounding(findings, plan, sums_in_half)]


def _hazards(findings: Findings, plan: Plan) -> Iterator[tuple[str, str, str, str]]:
    model, pin = findings.model, "Keep it in fp32, as `tune` does."
    safe = plan.beyond_fp16
    if plan.default == "fp16":
        peaks = findings.ranges_outside(plan.fused).peak
        needed = {name for group in findings.required_pins("fp16", plan.fused) for name in group.nodes} - safe
        for name in filter(needed.__contains__, model.nodes):
            node = model.nodes[name]
            if (peak := max(peaks.get(tensor, 0) for tensor in [*node.input, *node.output])) > FP16_MAX:
                yield "overflow", name, f"{node.op_type} reaches {short_number(peak)}, fp16 ends at {FP16_MAX}", pin
                break
        for mask in sorted(findings.masks - plan.masks)[:1]:
            evidence = f"the mask value in {mask} is beyond fp16"
            yield "mask constant", model.consumers(mask)[0].name, evidence, "Use a fill such as -16000, as `tune` does."
    for group in findings.required_pins(plan.default, plan.fused):
        cause, _, evidence = group.why.partition(": ")
        if "overflow" not in cause and (exposed := group.nodes - safe):
            yield cause, next(filter(exposed.__contains__, model.nodes)), evidence, pin


def _rounding(findings: Findings, plan: Plan, sums_in_half: bool) -> list[Cause]:
    model = findings.model
    regions = findings.regions.within(plan.in_int8 or model.nodes.keys() - plan.pinned)
    sensitivity = Sensitivity(findings, plan, regions, sums_in_half, lambda: False)
    if not regions or sensitivity.ratio == 0:
        return []
    culprit = max(sensitivity.ranking, key=lambda culprit: culprit.share)
    names = list(filter(culprit.nodes.__contains__, model.nodes))
    node = next((name for name in names if model.nodes[name].op_type in PRODUCT_OPS), names[0])
    evidence = f"its group of {len(names)} node(s) causes {culprit.share:.0%} of the squared error in emulation"
    cause = "quantization" if plan.in_int8 else "rounding"
    return [Cause(cause, node, findings.cases[0].name, evidence, "Run `tune` to find the cheapest pins.")]
