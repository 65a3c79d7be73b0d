"""Which inputs and outputs fp16 cannot hold."""

from collections.abc import Collection, Iterable

from precision_tuner.analysis.hazards import FP16_LEAST_NORMAL, nodes_touching, reach_of, short_number
from precision_tuner.analysis.ranges import Ranges
from precision_tuner.formats.plan import PinGroup
from precision_tuner.formats.precisions import FP16_MAX
from precision_tuner.graph.model import Model


def unfit_for_fp16(
    model: Model, tensors: Iterable[str], ranges: Ranges, masked: Collection[str], guards: list[PinGroup]
) -> dict[str, PinGroup]:
    """Each with the guard that it would break. `masked` are the tensors that carry a mask fill."""
    unfit = {}
    for tensor in tensors:
        nodes, peak = frozenset(nodes_touching(model, tensor) or [tensor]), ranges.peak.get(tensor, 0)
        needing_digits = (one for one in guards if one.guard not in ("overflow", "headroom") and one.nodes & nodes)
        if tensor in masked:
            unfit[tensor] = PinGroup(nodes, f"{tensor} carries a mask fill, which fp16 cannot hold", guard="overflow")
        elif reach_of(ranges, tensor) > FP16_MAX:
            why = f"{tensor} reaches {short_number(peak)}, which leaves fp16 too little room"
            unfit[tensor] = PinGroup(nodes, why, guard="headroom")
        elif 0 < peak < FP16_LEAST_NORMAL:
            unfit[tensor] = PinGroup(nodes, f"{tensor} is too small for fp16", guard="underflow")
        elif group := next(needing_digits, None):
            unfit[tensor] = PinGroup(nodes, f"{tensor} needs fp32's digits, for {group.why}", guard=group.guard)
    return unfit
