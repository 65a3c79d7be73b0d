"""Which regions cause the rounding error, from one session whose rounding is switched region by region."""

import math
from collections.abc import Callable, Iterable, Sequence, Set
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeVar

import numpy as np

from precision_tuner.accuracy.cases import Case, check_cases
from precision_tuner.accuracy.checks import Check, worst
from precision_tuner.accuracy.fp32 import Fp32Runner
from precision_tuner.accuracy.graded import LARGEST_ERROR, Grader
from precision_tuner.analysis.findings import Findings
from precision_tuner.formats.plan import Plan, nodes_of
from precision_tuner.graph.extract import with_outputs
from precision_tuner.graph.model import Tensors
from precision_tuner.graph.regions import Region
from precision_tuner.graph.sessions import side_by_side
from precision_tuner.lowering.switched import SwitchedGraph, switched_graph
from precision_tuner.rewrites.fp32_sums import FP32_SUMS
from precision_tuner.rewrites.rescale import RESCALE
from precision_tuner.rewrites.scale_folding import with_scales_folded
from precision_tuner.rewrites.split_factors import CONV_SHARE, SPLIT_FACTORS
from precision_tuner.system.errors import InputError

_MOST_SPLITS = 16
_MOST_SPLITS_OF_A_PART = 4
NEGLIGIBLE = 0.05  # of the squared error that the gate allows
_TERMS_PER_ROUNDING = 32  # tensor cores round a partial sum every 16 terms, and it is on average half grown

Score = TypeVar("Score")
Group = tuple[int, ...]  # positions among the regions
_Pass = tuple[Case, Group]
_Session = tuple[SwitchedGraph, Fp32Runner]


@dataclass(frozen=True)
class Culprit:
    """Regions of one kind, and their share of the squared error."""

    kind: str
    nodes: frozenset[str]
    share: float


def by_kind(culprits: Iterable[Culprit]) -> list[Culprit]:
    """Those of each kind as one."""
    kinds: dict[str, list[Culprit]] = {}
    for culprit in culprits:
        kinds.setdefault(culprit.kind, []).append(culprit)
    return [Culprit(kind, nodes_of(ones), sum(one.share for one in ones)) for kind, ones in kinds.items()]


@dataclass
class Sensitivity:
    """Errors from separate regions are taken to be independent, so their squares add up."""

    findings: Findings
    plan: Plan
    regions: list[Region]
    sums_in_half: bool  # whether the back end may sum an fp16 product in fp16
    out_of_time: Callable[[], bool] = lambda: False
    on_ranking: Callable[[], None] = lambda: None

    @property
    def drifts(self) -> bool:
        """Whether products are summed in half precision. Tensor cores always sum bf16 in fp32."""
        return self.sums_in_half and self.plan.default == "fp16"

    @property
    def ratio(self) -> float:
        """Of error to limit, with every region rounded."""
        return self._all_rounded[0]

    @cached_property
    def ratio_with_fp32_sums(self) -> float:
        return self._round_all(drift=False)[0]

    @property
    def ranking(self) -> list[Culprit]:
        return self._ranked[1]

    @property
    def ranked_ratio(self) -> float:
        """What the ranking's shares are of. A wrong shape or a NaN has no ratio, so its graded error stands in."""
        return self.ratio if self.ratio < LARGEST_ERROR else self._ranked[0]

    @cached_property
    def _ranked(self) -> tuple[float, list[Culprit]]:
        self.on_ranking()
        # A few rows of one sample can decide a half-precision error, so two samples are averaged.
        cases = self._all_rounded[1][: 1 if self.plan.quantized else 2]
        total, ranking = self.rank(range(len(self.regions)), cases, self.ratio)
        return math.sqrt(total / len(cases)), ranking

    def rank(self, among: Sequence[int], cases: list[Case], ratio: float) -> tuple[float, list[Culprit]]:
        """The squared error of some regions, summed over the cases, and its culprits in the order of their merit.

        Each kind is measured, and then only the worst groups are halved, for as long as they matter at that `ratio`.
        """
        kinds: dict[str, list[int]] = {}
        for index in among:
            kinds.setdefault(self.regions[index].kind, []).append(index)

        def squared_errors(groups: list[Group]) -> dict[Group, float]:
            passes = [(case, group) for group in groups for case in cases]
            errors = np.array(self._emulate_all(passes, self._grader.error, drift=True)).reshape(len(groups), -1)
            return dict(zip(groups, np.square(errors).sum(axis=1).tolist(), strict=True))

        squares = squared_errors(list(map(tuple, kinds.values()))) if kinds else {}
        allowed = sum(squares.values()) / max(1, min(ratio, LARGEST_ERROR)) ** 2
        for _ in range(_MOST_SPLITS if len(among) == len(self.regions) else _MOST_SPLITS_OF_A_PART):
            group = max((group for group in squares if len(group) > 1), key=squares.__getitem__, default=None)
            if group is None or squares[group] <= NEGLIGIBLE * allowed or self.out_of_time():
                break
            del squares[group]
            squares |= squared_errors([group[: len(group) // 2], group[len(group) // 2 :]])
        total = sum(squares.values())
        culprits = []
        for group, square in squares.items():
            regions = [self.regions[index] for index in group]
            culprits.append(Culprit(regions[0].kind, nodes_of(regions), square / total if total else 1 / len(squares)))
        return total, self.by_merit(culprits)

    def left_by_tf32(self, culprits: Iterable[Culprit], split: Set[str] = frozenset()) -> float:
        """The share of the squared error that pins on these leave, since TF32 still rounds the factors of products.

        An fp16 product rounds two factors, its result and, with drift, its partial sums. bf16's errors dwarf TF32's.
        In TF32 itself, it is what splitting them leaves.
        """
        terms, nodes, left = self.findings.costs.terms, self.findings.model.nodes, 0.0
        if self.plan.default == "tf32":
            split_convs = (one for one in culprits if any(nodes[name].op_type == "Conv" for name in one.nodes & split))
            return sum(one.share for one in split_convs) * CONV_SHARE**2
        for culprit in culprits if self.plan.default == "fp16" else ():
            if lengths := [terms[name] for name in culprit.nodes - split if name in terms]:
                left += culprit.share * 2 / (3 + self.drifts * max(lengths) / _TERMS_PER_ROUNDING)
        return left

    @cached_property
    def worth_splitting(self) -> frozenset[str]:
        """The products whose factors would each cause a notable error in TF32, and that need no guard.

        A split convolution is hardly faster than one in true fp32, so beside half precision, TF32 goes off for those.
        """
        model, found = self.findings.model, frozenset[str]()
        products = frozenset(name for name in SPLIT_FACTORS.find(model) if model.nodes[name].op_type != "Conv")
        products -= RESCALE.targets(self.plan)  # a pin replaces that guard, and a split would undo the pin's
        for culprit in self.ranking if self.drifts else ():
            if self.left_by_tf32([culprit]) * self.ranked_ratio**2 > NEGLIGIBLE * len(own := culprit.nodes & products):
                found |= own
        return found

    def error_with(self, nodes: Set[str]) -> float:
        """On the first case, with only the regions that lie among these nodes rounded."""
        group = tuple(index for index, region in enumerate(self.regions) if region.nodes <= nodes)
        return self._emulate_all([(self.findings.cases[0], group)], self._grader.error, drift=True)[0]

    def by_merit(self, culprits: list[Culprit]) -> list[Culprit]:
        """Most error per cost first."""
        cost = self.findings.costs.of_splits if self.plan == Plan("tf32") else self.findings.costs.of_nodes
        return sorted(culprits, key=lambda culprit: -culprit.share / (1 + cost(culprit.nodes)))

    @cached_property
    def _all_rounded(self) -> tuple[float, list[Case]]:
        return self._round_all(drift=True)

    def _round_all(self, *, drift: bool) -> tuple[float, list[Case]]:
        """The gate's worst ratio, and the cases with the largest errors first."""
        cases, everything = self.findings.cases, tuple(range(len(self.regions)))

        def score(case: Case, results: Tensors) -> tuple[float, list[Check]]:
            return self._grader.error(case, results), case.check(self.findings.gate, lambda _: results)

        passes = [(case, everything) for case in cases]
        scores = dict(zip(cases, self._emulate_all(passes, score, drift=drift), strict=True))
        ratio = max(worst(checks).ratio for checks in check_cases(cases, lambda case: scores[case][1]).values())
        return ratio, sorted(cases, key=lambda case: -scores[case][0])

    def _emulate_all(self, passes: list[_Pass], score: Callable[[Case, Tensors], Score], *, drift: bool) -> list[Score]:
        session = self._session

        def emulate(case: Case, rounded: Group) -> Score:
            results: Tensors = {}
            if session is not None:
                graph, runner = session
                switches = np.isin(np.arange(len(self.regions)), rounded)
                with suppress(Exception):  # rounding can break a run, as with an index that leaves its table
                    results = runner.run(case.inputs | {graph.switches: switches, graph.drift: np.array(drift, "f")})
            return score(case, results)

        return side_by_side(lambda arguments: emulate(*arguments), passes)

    @cached_property
    def _session(self) -> _Session | None:
        """None for a model that cannot take this precision's opset, which its build reports."""
        terms = self.findings.costs.terms if self.drifts else {}
        drifts = {name: math.sqrt(1 + count / _TERMS_PER_ROUNDING) - 1 for name, count in terms.items()}
        # The pins behind fp32 sums would keep their products from rounding at all.
        plan = replace(self.plan, rewrites=self.plan.rewrites - FP32_SUMS.on(FP32_SUMS.targets(self.plan)))
        try:
            model, scores = self.findings.model, self._grader.scores
            model = with_outputs(model, scores) if scores else model
            if plan == Plan("tf32"):  # so that the same weights are rounded as in an engine
                model = with_scales_folded(model)
            graph = switched_graph(model, plan, self.regions, drifts)
            return graph, Fp32Runner(graph.model, fold=False)
        except InputError:
            return None

    @cached_property
    def _grader(self) -> Grader:
        return Grader.of(self.findings.model, self.findings.gate)
