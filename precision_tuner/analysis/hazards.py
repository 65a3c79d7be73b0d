"""Turn measured ranges into the pins that fp16 cannot do without."""

import math
from collections.abc import Iterable, Set

from precision_tuner.analysis.ranges import Ranges, divisors
from precision_tuner.formats.plan import Edit, PinGroup
from precision_tuner.formats.precisions import FP16_MAX
from precision_tuner.graph.model import COMPARISON_OPS, LINK, Model
from precision_tuner.graph.regions import Regions
from precision_tuner.rewrites.rescale import RESCALE

_OVERFLOW_RISK = FP16_MAX / 2  # headroom for inputs beyond the samples
_LARGEST_RESCALING = 64  # more would push ordinary weights toward underflow
FP16_LEAST_NORMAL = 2.0**-14
_IMPRECISE = 2.0**-18  # below this, fp16 rounds by more than a percent

# A constant in these only bounds other values, so it may saturate.
_BOUNDS = COMPARISON_OPS | {"Clip", "Max", "Min"}
# A tiny term in these is as good as zero, unless the result is then divided by.
_ADDITIVE = _BOUNDS | {"Add", "Sub"}


def overflow_pins(model: Model, regions: Regions, ranges: Ranges, *, headroom: bool = True) -> list[PinGroup]:
    """Every node that makes or reads a value near fp16's limit: whole norms in one group, the rest in another."""
    limit = _OVERFLOW_RISK if headroom else FP16_MAX
    large = [tensor for tensor, peak in ranges.peak.items() if peak > limit]
    touching = {one: nodes_touching(model, one, ignoring=_BOUNDS if one in model.constants else ()) for one in large}
    nodes = regions.with_whole_norms(name for names in touching.values() for name in names)
    groups = []
    for part in filter(None, (nodes - regions.norm_nodes, nodes & regions.norm_nodes)):
        involved = [tensor for tensor, names in touching.items() if not part.isdisjoint(names)]
        worst = max(involved, key=lambda tensor: (ranges.peak[tensor], model.origins(tensor) == [tensor], tensor))
        peak = ranges.peak[worst]
        groups.append(_overflowing(part, describe(model, worst), peak))
    return groups


def _overflowing(nodes: frozenset[str], subject: str, peak: float) -> PinGroup:
    why = f"{subject} reaches {short_number(peak)}, fp16 ends at {FP16_MAX}"
    if peak > FP16_MAX:
        return PinGroup(nodes, f"overflow: {why}", guard="overflow")
    return PinGroup(nodes, f"near overflow: {why}", guard="headroom")


def reach_of(ranges: Ranges, tensor: str) -> float:
    """What a tensor's type must hold: twice its peak, or what louder inputs give."""
    return max(FP16_MAX / _OVERFLOW_RISK * ranges.peak.get(tensor, 0), ranges.loud.get(tensor, 0))


def rescaling(model: Model, ranges: Ranges) -> frozenset[Edit]:
    """For the products of in-range values that can avoid a pin, since only their result overflows."""
    results = {
        node.name: node.output[0]
        for node in map(model.nodes.__getitem__, RESCALE.find(model))
        if FP16_MAX < reach_of(ranges, node.output[0]) <= _LARGEST_RESCALING * FP16_MAX
        and all(reach_of(ranges, name) <= FP16_MAX for name in node.input)
    }
    if not results:
        return frozenset()
    peak = max(ranges.peak[result] for result in results.values())
    factor = 2 ** math.ceil(math.log2(max(reach_of(ranges, result) for result in results.values()) / FP16_MAX))
    why = f"the result reaches {short_number(peak)}, so it is computed smaller and restored in fp32"
    return RESCALE.on(results, factor, why)


def underflow_pins(model: Model, regions: Regions, ranges: Ranges, taken: Set[str] = frozenset()) -> list[PinGroup]:
    """Tensors that fp16 loses altogether, and small values on their way into a division, root or logarithm."""
    nodes: set[str] = set()
    sizes: dict[str, float] = {}
    peaks = {tensor: min(peak, ranges.loud.get(tensor) or peak) for tensor, peak in ranges.peak.items()}
    tiny = {tensor for tensor, peak in peaks.items() if 0 < peak < FP16_LEAST_NORMAL}
    for tensor in tiny:
        readers = [one for one in model.consumers(tensor) if one.op_type not in _ADDITIVE or one.output[0] in tiny]
        if readers or tensor in model.outputs:
            nodes |= nodes_touching(model, tensor, ignoring=_ADDITIVE) | {reader.name for reader in readers}
            sizes[tensor] = peaks[tensor]

    def is_small(tensor: str) -> bool:
        return ranges.least.get(tensor, 1) < _IMPRECISE

    for divisor, dividing in divisors(model).items():
        if is_small(divisor):
            nodes.update(dividing)
            sizes[divisor] = ranges.least[divisor]
            nodes.update(step.name for step in model.upstream([divisor], lambda node: any(map(is_small, node.output))))
    if not nodes:
        return []
    worst = min(sizes, key=lambda tensor: (nodes_touching(model, tensor) <= taken, sizes[tensor], tensor))
    why = f"underflow: {describe(model, worst)} falls to {short_number(sizes[worst])}, where fp16 loses its digits"
    return [PinGroup(regions.with_whole_norms(nodes & model.float_nodes.keys()), why, guard="underflow")]


def nodes_touching(model: Model, tensor: str, ignoring: Iterable[str] = ()) -> set[str]:
    nodes = {node.name for node in model.users(tensor) if node.op_type not in ignoring}
    if tensor in model.producers:
        nodes.add(model.producers[tensor].name)
    return nodes & model.float_nodes.keys()


def describe(model: Model, tensor: str) -> str:
    if (node := model.producers.get(tensor)) is not None:
        return "a value that a branch or loop hands on" if node.op_type == LINK else node.op_type
    return "a weight" if tensor in model.constants else f"input {tensor}"


def short_number(value: float) -> str:
    mantissa, exponent = f"{value:.1e}".split("e")
    return f"{mantissa}e{int(exponent)}"
