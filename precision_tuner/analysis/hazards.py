"""Turn measured ranges into the pins that fp16 cannot do without."""

import math
from collections.abc import Iterable

from precision_tuner.analysis.ranges import Ranges, divisors
from precision_tuner.graph.model import COMPARISON_OPS, Model
from precision_tuner.graph.regions import Regions
from precision_tuner.graph.rescale import can_rescale
from precision_tuner.plan import PinGroup, Rescaling

FP16_MAX = 65504
_OVERFLOW_RISK = FP16_MAX / 2  # headroom for inputs beyond the samples
_LARGEST_RESCALING = 64  # more would push ordinary weights toward underflow
FP16_LEAST_NORMAL = 2.0**-14
_FP16_LEAST = 2.0**-24
_IMPRECISE = 2.0**-18  # below this, fp16 rounds by more than a percent

# A constant in these only bounds other values, so it may saturate.
_BOUNDS = COMPARISON_OPS | {"Clip", "Max", "Min"}
# A tiny term in these is as good as zero, unless the result is then divided by.
_ADDITIVE = _BOUNDS | {"Add", "Sub"}


def overflow_pins(model: Model, regions: Regions, ranges: Ranges) -> list[PinGroup]:
    """Every node that makes or reads a value near fp16's limit: whole norms in one group, the rest in another."""
    touching = {
        tensor: _nodes_touching(model, tensor, ignoring=_BOUNDS if tensor in model.constants else ())
        for tensor, peak in ranges.peak.items()
        if peak > _OVERFLOW_RISK
    }
    nodes = regions.with_whole_norms(name for names in touching.values() for name in names)
    groups = []
    for part in filter(None, (nodes - regions.norm_nodes, nodes & regions.norm_nodes)):
        involved = [tensor for tensor, names in touching.items() if not part.isdisjoint(names)]
        worst = max(involved, key=lambda tensor: (ranges.peak[tensor], tensor))
        peak = ranges.peak[worst]
        groups.append(_overflowing(part, describe(model, worst), peak))
    if bodies := {name: peak for name, peak in ranges.inside.items() if peak > _OVERFLOW_RISK}:
        groups.append(_overflowing(frozenset(bodies), "a value inside a branch or loop", max(bodies.values())))
    return groups


def _overflowing(nodes: frozenset[str], subject: str, peak: float) -> PinGroup:
    cause = "overflow" if peak > FP16_MAX else "near overflow"
    return PinGroup(nodes, f"{cause}: {subject} reaches {short_number(peak)}, fp16 ends at {FP16_MAX}")


def rescaling(model: Model, ranges: Ranges) -> Rescaling | None:
    """The products of in-range values that can avoid a pin, since only their result overflows."""
    peaks = {
        node.name: peak
        for node in model.float_nodes.values()
        if can_rescale(model, node)
        and _OVERFLOW_RISK < (peak := ranges.peak.get(node.output[0], 0)) <= _LARGEST_RESCALING * _OVERFLOW_RISK
        and all(ranges.peak.get(name, 0) <= _OVERFLOW_RISK for name in node.input)
    }
    if not peaks:
        return None
    peak = max(peaks.values())
    factor = 2 ** math.ceil(math.log2(peak / _OVERFLOW_RISK))
    return Rescaling(
        frozenset(peaks),
        factor,
        f"the result reaches {short_number(peak)}, so it is computed smaller and restored in fp32",
    )


def underflow_pins(model: Model, regions: Regions, ranges: Ranges) -> list[PinGroup]:
    """Tensors that fp16 loses altogether, and small values on their way into a division, root or logarithm."""
    nodes: set[str] = set()
    sizes: dict[str, float] = {}
    for tensor, peak in ranges.peak.items():
        if 0 < peak < FP16_LEAST_NORMAL and any(node.op_type not in _ADDITIVE for node in model.consumers(tensor)):
            nodes |= _nodes_touching(model, tensor, ignoring=_ADDITIVE)
            sizes[tensor] = peak

    def is_small(tensor: str) -> bool:
        return ranges.least.get(tensor, 1) < _IMPRECISE

    for divisor, readers in divisors(model).items():
        if is_small(divisor):
            nodes.update(readers)
            sizes[divisor] = ranges.least[divisor]
            nodes.update(step.name for step in model.upstream([divisor], lambda node: any(map(is_small, node.output))))
    if not nodes:
        return []
    worst = min(sizes, key=lambda tensor: (sizes[tensor], tensor))
    why = f"underflow: {describe(model, worst)} falls to {short_number(sizes[worst])}, where fp16 loses its digits"
    return [PinGroup(regions.with_whole_norms(nodes & model.float_nodes.keys()), why)]


def lost_epsilons(model: Model, ranges: Ranges) -> frozenset[str]:
    """The nodes whose guard against dividing by zero is itself zero in fp16."""
    return frozenset(
        node.name
        for tensor in ranges.least.keys() & model.constants.keys()
        if 0 < ranges.peak[tensor] < _FP16_LEAST / 2
        for node in model.consumers(tensor)
        if node.op_type in _ADDITIVE
    )


def _nodes_touching(model: Model, tensor: str, ignoring: Iterable[str]) -> set[str]:
    nodes = {node.name for node in model.consumers(tensor) if node.op_type not in ignoring}
    if tensor in model.producers:
        nodes.add(model.producers[tensor].name)
    return nodes & model.float_nodes.keys()


def describe(model: Model, tensor: str) -> str:
    if tensor in model.producers:
        return model.producers[tensor].op_type
    return "a weight" if tensor in model.constants else f"input {tensor}"


def short_number(value: float) -> str:
    mantissa, exponent = f"{value:.1e}".split("e")
    return f"{mantissa}e{int(exponent)}"
