"""The candidates that the search may try, as a few parameters."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations

from precision_tuner.analysis.findings import Findings
from precision_tuner.graph.model import MOVEMENT_OPS, PRODUCT_OPS
from precision_tuner.plan import HALF_PRECISIONS, PinGroup, Plan, Precision
from precision_tuner.search.trial import Candidate

_PRODUCT_WORK = 10
_TRUE_FP32_PRODUCT_WORK = 40


@dataclass(frozen=True)
class Point:
    base: Precision
    guarded: bool = False  # with safe masks and the pins that the ranges require
    families: tuple[str, ...] = ()
    allow_tf32: bool = True

    def distance(self, other: "Point") -> int:
        flags = (self.base != other.base, self.guarded != other.guarded, self.allow_tf32 != other.allow_tf32)
        return sum(flags) + len(set(self.families) ^ set(other.families))


class Space:
    def __init__(self, findings: Findings, precisions: Sequence[Precision], gaps: Mapping[Precision, PinGroup]) -> None:
        """`gaps` holds the nodes that the back end cannot run in each precision."""
        self.precisions = precisions
        self.halves = [precision for precision in precisions if precision in HALF_PRECISIONS]
        self.families = list(findings.families) if self.halves else []
        self._findings = findings
        self._gaps = gaps
        self._required = {precision: findings.required_pins(precision) for precision in self.halves}

    @property
    def seeds(self) -> list[Point]:
        """Always built: every precision as it is, and each half precision with what the analysis requires."""
        return [*map(Point, self.precisions), *(Point(half, guarded=True) for half in self.halves)]

    @property
    def ladder(self) -> list[Point]:
        """One more family at each step."""
        depths = range(1, len(self.families) + 1)
        return [Point(half, True, tuple(self.families[:depth])) for depth in depths for half in self.halves]

    @cached_property
    def candidates(self) -> dict[Point, Candidate]:
        subsets = [subset for size in range(len(self.families) + 1) for subset in combinations(self.families, size)]
        rest = [Point(half, True, subset, tf32) for subset in subsets for half in self.halves for tf32 in (True, False)]
        return {point: self._candidate(point) for point in dict.fromkeys([*self.seeds, *rest])}

    def _candidate(self, point: Point) -> Candidate:
        if point.base not in HALF_PRECISIONS:
            return Candidate(point.base, Plan(point.base), work=self._work(Plan(point.base)))
        named = [("", self._gaps[point.base])] if point.base in self._gaps else []
        if point.guarded:
            named += [("range pins", group) for group in self._required[point.base]]
        named += [(family, self._findings.families[family]) for family in point.families]

        pinned: frozenset[str] = frozenset()
        groups, parts = [], [str(point.base)]
        for name, group in named:
            if added := group.nodes - pinned:
                pinned |= added
                groups.append(PinGroup(added, group.why))
                parts.append(name)
        masks = self._findings.masks if point.guarded else frozenset()
        if masks and not pinned:
            parts.append("safe masks")
        nodes = self._findings.model.nodes
        allow_tf32 = point.allow_tf32 or not any(nodes[name].op_type in PRODUCT_OPS for name in pinned)
        plan = Plan(point.base, pinned, allow_tf32, masks)
        label = " + ".join(dict.fromkeys(filter(None, parts))) + ("" if allow_tf32 else ", TF32 off")
        return Candidate(label, plan, tuple(groups), self._work(plan))

    def _work(self, plan: Plan) -> float:
        work = 1.0
        for name, node in self._findings.model.float_nodes.items():
            width = 2 if plan.precision_of(name) == "fp32" else 1
            if node.op_type in PRODUCT_OPS:
                work += _TRUE_FP32_PRODUCT_WORK if width == 2 and not plan.uses_tf32 else _PRODUCT_WORK * width
            elif node.op_type not in MOVEMENT_OPS:
                work += width
        return work
