"""The candidates that the search may try, as a few parameters."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import combinations, product

from precision_tuner.analysis.findings import Findings
from precision_tuner.graph.model import MOVEMENT_OPS, PRODUCT_OPS
from precision_tuner.graph.retype import nodes_without_half
from precision_tuner.plan import HALF_PRECISIONS, PinGroup, Plan, Precision
from precision_tuner.search.trial import Candidate

MOST_SEEDS = {"fp16": 3, "bf16": 2}  # other precisions have one
_PRODUCT_WORK = 10
_TRUE_FP32_PRODUCT_WORK = 40


@dataclass(frozen=True)
class Point:
    base: Precision
    guarded: bool = False  # with safe masks and the pins that the ranges require
    families: tuple[str, ...] = ()
    allow_tf32: bool = True
    rescale: bool = False  # overflowing products are rescaled instead of pinned

    def distance(self, other: "Point") -> int:
        switches = ("base", "guarded", "allow_tf32", "rescale")
        return sum(getattr(self, name) != getattr(other, name) for name in switches) + len(
            set(self.families) ^ set(other.families)
        )


class Space:
    def __init__(self, findings: Findings, precisions: Sequence[Precision], gaps: Mapping[Precision, PinGroup]) -> None:
        """`gaps` holds the nodes that the back end cannot run in each precision."""
        self.precisions = precisions
        self.halves = [precision for precision in precisions if precision in HALF_PRECISIONS]
        self.families = list(findings.families) if self.halves else []
        self._findings = findings
        self._gaps = gaps
        self._required = {half: findings.required_pins(half) for half in self.halves}
        self._rescalings = {precision: findings.rescaling(precision) for precision in self.halves}
        self._always_fp32 = {half: nodes_without_half(findings.model, half) for half in self.halves}
        self._candidates: dict[Point, Candidate] = {}

    @property
    def seeds(self) -> list[Point]:
        """Always built: each precision as it is, then with what the analysis requires."""
        guarded = [Point(half, True, rescale=rescale) for half in self.halves for rescale in self._rescales(half)]
        return [*map(Point, self.precisions), *guarded]

    def cheapest(self, half: Precision) -> Point:
        return Point(half, True, rescale=self._rescales(half)[0])

    def most_pinned(self, half: Precision) -> Point:
        return Point(half, True, tuple(self.families), allow_tf32=False)

    def ladder(self, half: Precision) -> list[Point]:
        """One more family at each step."""
        steps = [tuple(self.families[: depth + 1]) for depth in range(len(self.families))]
        return [replace(self.cheapest(half), families=step) for step in steps]

    def points(self, half: Precision) -> list[Point]:
        subsets = [subset for size in range(len(self.families) + 1) for subset in combinations(self.families, size)]
        return [Point(half, True, *rest) for rest in product(subsets, (True, False), self._rescales(half))]

    def _rescales(self, half: Precision) -> tuple[bool, ...]:
        return (True, False) if self._rescalings[half] else (False,)

    def candidate(self, point: Point) -> Candidate:
        if point not in self._candidates:
            found = (
                self._half_candidate(point) if point.base in self.halves else Candidate(point.base, Plan(point.base))
            )
            self._candidates[point] = replace(found, work=self._work(found.plan))
        return self._candidates[point]

    def _half_candidate(self, point: Point) -> Candidate:
        rescaling = self._rescalings[point.base] if point.rescale else None
        spared = rescaling.nodes if rescaling else frozenset()
        named = [("", self._gaps[point.base])] if point.base in self._gaps else []
        if point.guarded:
            named += [
                ("range pins", replace(group, nodes=group.nodes - spared)) for group in self._required[point.base]
            ]
        named += [(family, self._findings.families[family]) for family in point.families]

        pinned: frozenset[str] = frozenset()
        groups, parts = [], [str(point.base)]
        for name, group in named:
            if added := group.nodes - pinned:
                pinned |= added
                groups.append(PinGroup(added, group.why))
                parts.append(name)
        masks = self._findings.masks if point.guarded else frozenset()
        if masks and "range pins" not in parts:
            parts.append("safe masks")
        rescaling = replace(rescaling, nodes=spared - pinned) if rescaling and spared - pinned else None
        rescaled = frozenset((name, rescaling.factor) for name in rescaling.nodes) if rescaling else frozenset()
        nodes = self._findings.model.nodes
        allow_tf32 = point.allow_tf32 or not any(nodes[name].op_type in PRODUCT_OPS for name in pinned)
        label = " + ".join(dict.fromkeys(filter(None, parts)))
        label += (", rescaled" if rescaled else "") + ("" if allow_tf32 else ", TF32 off")
        plan = Plan(point.base, pinned, allow_tf32, masks, rescaled=rescaled)
        return Candidate(label, plan, tuple(groups), rescaling)

    def _work(self, plan: Plan) -> float:
        work = 1.0 + len(plan.rescaled)
        for name, node in self._findings.model.float_nodes.items():
            width = 2 if plan.precision_of(name) == "fp32" or name in self._always_fp32[plan.default] else 1
            if node.op_type in PRODUCT_OPS:
                work += _TRUE_FP32_PRODUCT_WORK if width == 2 and not plan.uses_tf32 else _PRODUCT_WORK * width
            elif node.op_type not in MOVEMENT_OPS:
                work += width
        return work
