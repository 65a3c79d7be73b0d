"""The configurations that may cure a failure, given where its error arises."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from precision_tuner.analysis.blame import UNEXPLAINED
from precision_tuner.analysis.sensitivity import Culprit, by_kind
from precision_tuner.formats.plan import Plan, nodes_of
from precision_tuner.graph.regions import ATTENTION
from precision_tuner.search.configuration import Configuration, Pins
from precision_tuner.search.forecast import Measurement
from precision_tuner.search.space import Space

_MEASURED = "rounding: these {kind} cause {share:.1%} of the squared error that was measured on an engine"
_NOT_ROUNDING = "engine fault: {share:.1%} of an engine's squared error arose here, far more than rounding explains"
_HALVED = "found by halving: candidates without these pins fail, for a reason that no ranking shows"
_UNFUSED = "engine fault: it goes away when these results are outputs, so a fusion across them is suspected"
_PARTS = (2, 4, 8, 16)


def measured_ladder(root: Configuration, measurement: Measurement) -> list[Configuration]:
    """The measured engine's pins with the switches of `root`, and with ever more of those that it lacks."""
    base, ranking = measurement.base, measurement.ranking
    foot = replace(root, depth=base.depth, pin_attention=base.pin_attention)
    orders = [ranking, [culprit for culprit in ranking if culprit.kind != ATTENTION]]
    rungs = [order[:count] for order in orders for count in range(len(order) + 1)]
    return [replace(foot, pins=(*base.pins, *_pins_for(culprits))) for culprits in rungs]


def _pins_for(culprits: Sequence[Culprit]) -> Iterator[Pins]:
    for culprit in by_kind(culprits):
        is_unexplained = culprit.kind == UNEXPLAINED
        why = (_NOT_ROUNDING if is_unexplained else _MEASURED).format(kind=culprit.kind, share=culprit.share)
        yield Pins(tuple(sorted(culprit.nodes)), why, is_unexplained)


def unfused(space: Space, tapped: Configuration) -> Configuration:
    """For an engine that passes only with its taps: a change of type at each tap may keep the fusion apart as well."""
    producers = space.findings.model.main.producers
    nodes = sorted(producers[tap].name for tap in space.candidate(tapped).plan.taps)
    return replace(
        tapped, taps=False, halved=True, pins=(*tapped.pins, Pins(tuple(nodes), _UNFUSED, is_unexplained=True))
    )


def halvings(space: Space, config: Configuration, passing: Plan) -> Iterator[Configuration]:
    """Each half, then each quarter and so on is dropped from the pins of a passing plan that no forecast vouches for.

    `config` gives the other pins and the switches.
    """
    nodes = {name for one in config.pins if one.is_unexplained for name in one.nodes}
    foot = replace(config, pins=tuple(one for one in config.pins if not one.is_unexplained), halved=True)
    if not nodes:
        foot = replace(foot, depth=0, pins=())
        nodes = {name for name in space.findings.model.nodes if passing.precision_of(name) == "fp32"}
        nodes -= space.candidate(foot).plan.pinned
    pieces = space.pieces(nodes)
    for parts in _PARTS if len(pieces) > 1 else ():
        for dropped in np.array_split(range(len(pieces)), min(parts, len(pieces))):
            kept = nodes_of([*pieces[: dropped[0]], *pieces[dropped[-1] + 1 :]])
            yield replace(foot, pins=(*foot.pins, Pins(tuple(sorted(kept)), _HALVED, is_unexplained=True)))
