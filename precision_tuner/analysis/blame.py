"""Where an engine's error arises: measured for each segment, and divided within a segment by emulation."""

import math
from dataclasses import dataclass, replace

from precision_tuner.analysis.segments import Segment
from precision_tuner.analysis.sensitivity import NEGLIGIBLE, Culprit, Sensitivity
from precision_tuner.analysis.taps import SegmentErrors, squared_errors
from precision_tuner.formats.plan import nodes_of

UNEXPLAINED = "unexplained"  # the kind of a segment whose error rounding does not account for
SURPRISE = 4  # engines often have twice the error that emulation predicts, but not this many times
_MOST_REFINED = 4
_MOST_CHANGE_BY_TAPS = 3
_LEAST_RATIO, _LARGEST_RATIO = 1e-2, 30.0  # beyond these, an error no longer grows in step with its causes


@dataclass(frozen=True)
class Blame:
    error: float  # of all segments together, as a multiple of the limit
    ranking: list[Culprit]  # most error per cost first


def is_like_the_untapped(tapped_ratio: float, ratio: float) -> bool:
    """Whether taps left an engine's error much as it was, so that what they show holds for the one without them."""
    smaller, larger = sorted(map(bounded, (tapped_ratio, ratio)))
    return larger <= _MOST_CHANGE_BY_TAPS * smaller


def bounded(ratio: float) -> float:
    return min(max(ratio, _LEAST_RATIO), _LARGEST_RATIO)


def assign_blame(
    sensitivity: Sensitivity, pinned: frozenset[str], segments: list[Segment], errors: SegmentErrors, ratio: float
) -> Blame:
    """For an engine that has the pins `pinned`, these errors, and this `ratio` to the limits of the job."""
    regions = sensitivity.regions
    cases = [case for case in sensitivity.findings.cases if case.name in errors]
    squares = squared_errors(errors)
    if not (total := sum(squares)):
        return Blame(0, [])
    allowed = min(len(errors), total / max(1, ratio) ** 2) if math.isfinite(ratio) else len(errors)  # squared error
    left, unrefined = nodes_of(regions) - pinned, total
    culprits: list[Culprit] = []
    for count, (square, segment) in enumerate(sorted(zip(squares, segments, strict=True), key=lambda pair: -pair[0])):
        may_recur = culprits and culprits[-1].kind == UNEXPLAINED  # as a faulty kernel does in every block
        if square <= NEGLIGIBLE * allowed or (count >= _MOST_REFINED and not may_recur):
            break
        own, left, unrefined = left & segment.nodes, left - segment.nodes, unrefined - square
        if not own:
            continue  # it has all its pins, so its error stays
        inside = [index for index, region in enumerate(regions) if not region.nodes.isdisjoint(own)]
        emulated, ranking = sensitivity.rank(inside, cases, math.sqrt(square / allowed))
        if square > SURPRISE**2 * emulated:
            ranking = [Culprit(UNEXPLAINED, own, 1)]
        culprits += _spread(ranking, own, square / total)
    if unrefined > NEGLIGIBLE * allowed:
        culprits += _spread(sensitivity.ranking, left, unrefined / total)
    return Blame(math.sqrt(total / len(errors)), sensitivity.by_merit(culprits))


def _spread(ranking: list[Culprit], nodes: frozenset[str], share: float) -> list[Culprit]:
    """Divide a share among these nodes as the emulated ranking does."""
    parts = [
        Culprit(one.kind, kept, one.share * len(kept) / len(one.nodes))
        for one in ranking
        if (kept := one.nodes & nodes)
    ]
    whole = sum(part.share for part in parts)
    return [replace(part, share=share * part.share / whole) for part in parts if whole]
