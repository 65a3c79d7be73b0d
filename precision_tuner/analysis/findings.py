"""Everything that the graph and the samples say about precision, before anything is built."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

from precision_tuner.accuracy.cases import Case, Reference
from precision_tuner.accuracy.checks import worst
from precision_tuner.accuracy.fp32 import Fp32Runner
from precision_tuner.accuracy.gate import Gate
from precision_tuner.analysis.boundary import unfit_for_fp16
from precision_tuner.analysis.costs import Costs
from precision_tuner.analysis.coverage import Coverage
from precision_tuner.analysis.exposure import (
    absorbed_epsilon_pins,
    chunking_pins,
    epsilon_pins,
    equalising_pins,
    headroom_pins,
)
from precision_tuner.analysis.hazards import overflow_pins, reach_of, rescaling, underflow_pins
from precision_tuner.analysis.ids import id_pins
from precision_tuner.analysis.key_offsets import helped_by_centring, with_centred, with_large_scores
from precision_tuner.analysis.ranges import Ranges, measure_ranges
from precision_tuner.analysis.saturation import saturation_pins
from precision_tuner.formats.plan import RANGE_GUARDS, Edit, Guard, PinGroup, Plan, nodes_of
from precision_tuner.formats.precisions import FP16_MAX, NUMBER_TYPES, Precision
from precision_tuner.graph.flat import flat
from precision_tuner.graph.loops import open_ended_loops
from precision_tuner.graph.masks import carried_by_masks, find_masks, infinite_fills
from precision_tuner.graph.model import MOVEMENT_OPS, Model, Tensors
from precision_tuner.graph.regions import Regions
from precision_tuner.graph.sessions import side_by_side
from precision_tuner.lowering.operators import half_on_request
from precision_tuner.lowering.quantization import quantized_products
from precision_tuner.lowering.types import nodes_without_half, with_inner_pins
from precision_tuner.rewrites.boundary import HALF_IO
from precision_tuner.rewrites.centred_keys import CENTRE_KEYS
from precision_tuner.rewrites.chunked_kernels import CHUNK_KERNELS
from precision_tuner.rewrites.early_sines import EARLY_SINES
from precision_tuner.rewrites.equalise import EQUALISE
from precision_tuner.rewrites.fused_norms import FUSE_NORMS, decomposed_norms
from precision_tuner.rewrites.masks import SAFE_MASKS
from precision_tuner.rewrites.rescale import RESCALE
from precision_tuner.rewrites.rewrite import Rewrite
from precision_tuner.rewrites.split_factors import SPLIT_FACTORS
from precision_tuner.rewrites.table import REWRITES, rewritten
from precision_tuner.samples.probes import louder, loudness
from precision_tuner.system.errors import InputError

# A rewrite must be all but invisible in fp32: this share of the gate's limits.
_UNCHANGED = 0.01
_UNCHANGED_BY_CENTRING = 0.1  # it also removes fp32's own rounding of large scores


@dataclass(frozen=True)
class Guards:
    """A half precision with safe masks, and with what its range and digits require."""

    plan: Plan
    groups: list[PinGroup]


@dataclass
class Findings:
    """Each part is worked out on first use, so an fp32-only job measures nothing."""

    model: Model  # in its flat view
    gate: Gate
    cases: list[Case]  # those that steer the search
    all_cases: list[Case]  # for the ranges, where no case may hide a fault
    waived: Collection[Guard]
    _required: dict[Hashable, list[PinGroup]] = field(default_factory=dict)
    _exact: dict[Rewrite, frozenset[Edit]] = field(default_factory=dict)
    _chunking: dict[str, PinGroup | None] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.model = flat(self.model)

    @classmethod
    def of(cls, model: Model, reference: Reference, cases: list[Case], waived: Collection[Guard] = ()) -> "Findings":
        """`waived` are guards beside those that the job waives."""
        waived, plugin_free = {*waived, *reference.gate.limits.waive}, reference.plugin_free
        if plugin_free is None:
            return cls(model, reference.gate, cases, reference.cases, waived)
        own, every = ([plugin_free.cases[case.name] for case in part] for part in (cases, reference.cases))
        return cls(plugin_free.model, plugin_free.gate, own, every, waived)

    @classmethod
    def of_one(cls, model: Model, reference: Reference, case: Case) -> "Findings":
        """What that case shows, and no other input."""
        return cls.of(model, replace(reference, cases=[case]), [case], ["headroom"])

    def steered_by(self, cases: list[Case]) -> "Findings":
        """All that is worked out so far still holds, unless one of these cases changes with the masks."""
        own = [case for case in self.all_cases if case.name in {one.name for one in cases}]
        if self.masks and not self._is_unchanged_by(SAFE_MASKS.on(self.masks), [*set(own) - set(self.cases)]):
            return Findings(self.model, self.gate, own, self.all_cases, self.waived)
        steered = copy(self)
        steered.cases = own
        return steered

    @cached_property
    def coverage(self) -> Coverage:
        return Coverage(self.model, self.all_cases)

    @cached_property
    def unrun(self) -> frozenset[str]:
        """The nodes that no sample runs. No rewrite may touch them, since it could not be checked."""
        return nodes_of(self.coverage.pins)

    @cached_property
    def fills(self) -> dict[str, float]:
        """All that look like mask fills, each with its magnitude."""
        return find_masks(self.model, [case.inputs for case in self.all_cases])

    @cached_property
    def under_huge_fills(self) -> set[str]:
        """The tensors that carry a fill which cannot be replaced."""
        return carried_by_masks(self.model, self.fills.keys() - self.masks)

    @cached_property
    def masks(self) -> frozenset[str]:
        """The mask fills that no output shows, and whose replacement leaves the fp32 outputs as they are."""
        by_value = defaultdict(set)
        for name, magnitude in self.fills.items():
            carrying = carried_by_masks(self.model, [name])
            readers = (reader.name for tensor in carrying for reader in self.model.consumers(tensor))
            if carrying.isdisjoint(self.model.outputs) and self.unrun.isdisjoint(readers):
                by_value[magnitude].add(name)  # equal fills may be compared with each other, so they change together
        probes = [case for case in self.all_cases if case.role == "probe"]
        cases = list(dict.fromkeys([*self.coverage.completed(self.cases), *probes]))
        accepted: frozenset[str] = frozenset()
        for _, names in sorted(by_value.items(), reverse=True):
            if self._is_unchanged_by(SAFE_MASKS.on(accepted | names), cases + self._loud_cases):
                accepted |= names
        return accepted

    def wherever_exact(self, rewrite: Rewrite) -> frozenset[Edit]:
        """Edits for all that a rewrite finds, or none if they change the fp32 outputs."""
        if rewrite not in self._exact:
            edits = rescaling(self.model, self._ranges) if rewrite is RESCALE else rewrite.on(rewrite.find(self.model))
            self._exact[rewrite] = self._if_exact(frozenset(edit for edit in edits if edit.target not in self.unrun))
        return self._exact[rewrite]

    def _if_exact(self, edits: frozenset[Edit], within: float = _UNCHANGED) -> frozenset[Edit]:
        is_exact = edits and self._is_unchanged_by(edits, self.coverage.completed(self.cases[:1]), within)
        return edits if is_exact else frozenset()

    @cached_property
    def fusable(self) -> frozenset[str]:
        return frozenset(edit.target for edit in self.wherever_exact(FUSE_NORMS))

    def _is_unchanged_by(self, edits: frozenset[Edit], cases: list[Case], within: float = _UNCHANGED) -> bool:
        try:
            runner = Fp32Runner(rewritten(self.model, Plan("fp32", rewrites=edits))[0])
        except InputError:
            return False
        gate = self.gate.for_rewrites
        return all(side_by_side(lambda case: worst(case.check(gate, runner.run)).ratio <= within, cases))

    @cached_property
    def _ranges(self) -> Ranges:
        return self._measured(frozenset())

    @cached_property
    def _centring(self) -> tuple[frozenset[str], Ranges]:
        """The key projections that gain from being centred, and the ranges once they are."""
        large = with_large_scores(self.model, self._ranges)
        if not (edits := self._if_exact(CENTRE_KEYS.on(large), _UNCHANGED_BY_CENTRING)):
            return frozenset(), self._ranges
        centred = self._measured(edits)
        return frozenset(helped_by_centring(self.model, large, self._ranges, centred)), centred

    def _measured(self, edits: frozenset[Edit]) -> Ranges:
        softened = rewritten(self.model, Plan("fp32", rewrites=SAFE_MASKS.on(self.masks) | edits))[0]
        loaders = [partial(getattr, case, "inputs") for case in self.all_cases]
        infinite = carried_by_masks(self.model, infinite_fills(self.model, [case.inputs for case in self.all_cases]))
        ranges = measure_ranges(softened, loaders, self.under_huge_fills | infinite, self._loudest_made_louder)
        bounded = self.masks & self.model.inputs.keys()  # before anything reads them
        return ranges.only(lambda name: name in self.model.types and name not in bounded)

    @cached_property
    def _loud_cases(self) -> list[Case]:
        """Those for which fp32 has an answer. Louder scores may sink below a fill that was made smaller."""
        cases = []
        for _, inputs in self._loudest_made_louder:
            with suppress(Exception):
                results = Fp32Runner.with_outputs(self.model, self.gate.inner_tensors).run(inputs)
                cases.append(Case.saved("the louder input", "range end", self.model, inputs, results))
        return cases

    @cached_property
    def _loudest_made_louder(self) -> list[tuple[int, Tensors]]:
        """The loudest case of all and the loudest that runs each body, by position."""
        if "headroom" in self.waived:
            return []
        levels = {case: loudness(self.model, case.inputs) for case in self.all_cases}
        groups = [self.all_cases, *self.coverage.cases_by_body]
        loudest = dict.fromkeys(max(cases, key=levels.__getitem__) for cases in groups)
        return [(self.all_cases.index(case), loud) for case in loudest if (loud := louder(self.model, case.inputs))]

    def ranges_under(self, plan: Plan) -> Ranges:
        """Of what its rewrites leave to half precision. A fused norm keeps its inner values and its epsilon in fp32."""
        model, fused, ranges = self.model, FUSE_NORMS.targets(plan), self._ranges
        if centred := CENTRE_KEYS.targets(plan):
            ranges = with_centred(model, centred & self._centring[0], ranges, self._centring[1])
        norms = [norm for norm in decomposed_norms(model) if norm.nodes <= fused]
        inner = {name for norm in norms for name in norm.inner_tensors}
        affine = {name for norm in norms for name in (norm.scale, norm.bias)}
        others = model.constants.keys() - affine
        inner.update(name for name in others if all(reader.name in fused for reader in model.consumers(name)))
        return ranges.only(lambda name: name not in inner)

    @cached_property
    def regions(self) -> Regions:
        return Regions(self.model)

    @cached_property
    def costs(self) -> Costs:
        return Costs(self.model, self.regions, self._ranges.shapes)

    def required_pins(self, plan: Plan) -> list[PinGroup]:
        """The guards: what its default precision's range or digits cannot hold. A node stands in one group only."""
        if (key := (plan.default, FUSE_NORMS.targets(plan), CENTRE_KEYS.targets(plan))) not in self._required:
            groups, taken = [], set[str]()
            for group in self._all_pins(plan, taken):
                if group.guard not in self.waived and (added := group.nodes - taken):
                    groups.append(replace(group, nodes=added))
                    taken |= added
            self._required[key] = groups
        return self._required[key]

    def _all_pins(self, plan: Plan, taken: set[str]) -> Iterator[PinGroup]:
        """`taken` grows meanwhile, so that each reason is about nodes that no earlier group has."""
        model, regions, ranges, precision = self.model, self.regions, self.ranges_under(plan), plan.default
        yield from self.coverage.pins
        if precision == "fp16":
            yield from overflow_pins(model, regions, ranges, headroom="headroom" not in self.waived)
            yield from headroom_pins(model, regions, ranges, taken)
            yield from epsilon_pins(model, regions, FUSE_NORMS.targets(plan), taken)
            yield from underflow_pins(model, regions, ranges, taken)
        why = f"index arithmetic: {precision} counts exactly only to {NUMBER_TYPES[precision].exact_up_to}"
        yield PinGroup(regions.index_arithmetic, why, guard="indices")
        yield id_pins(model, precision)
        yield from absorbed_epsilon_pins(model, regions)
        yield from saturation_pins(model, ranges, self.gate.unread(model.outputs))
        yield PinGroup(open_ended_loops(model), "floats decide when this loop ends", guard="indices")
        if precision == "bf16":
            yield PinGroup(quantized_products(model), "a Cast after their DequantizeLinear would keep them out of INT8")

    def guards(self, precision: Precision, *, rewrites: bool = True) -> Guards:
        """Safe masks are no choice. Other `rewrites` spare pins, and are left out where an engine gets them wrong."""
        used = [one for one in REWRITES if rewrites and (one.is_automatic or (one, precision) == (RESCALE, "fp16"))]
        edits = SAFE_MASKS.on(self.masks) | CENTRE_KEYS.on(self._centring[0] if rewrites else ())
        plan = Plan(precision, rewrites=edits.union(*map(self.wherever_exact, used)))
        groups = [replace(group, nodes=group.nodes - RESCALE.targets(plan)) for group in self.required_pins(plan)]
        plan = replace(plan, pinned=nodes_of(groups), allow_tf32=True)
        if not rewrites:
            return Guards(plan, groups)
        model, pinned = self.model, plan.pinned
        sines = EARLY_SINES.on(  # the pinned ones whose readers may round them
            name
            for name in pinned.intersection(EARLY_SINES.find(model))
            if not any(reader.name in pinned for reader in model.consumers(model.nodes[name].output[0]))
        )
        return Guards(replace(plan, rewrites=plan.rewrites | sines, also_half=half_on_request(model) - pinned), groups)

    def missing_guards(self, plan: Plan) -> list[PinGroup]:
        """What a plan leaves exposed. It cannot win with any, however well it does on the samples."""
        missing = list(self.unfit_for_fp16(HALF_IO.targets(plan)).values())
        if not plan.is_half:
            return missing
        missing += filter(None, map(self.exposed_by_equalising, plan.edits(EQUALISE.key).values()))
        in_fp16 = CHUNK_KERNELS.targets(plan) - plan.pinned if plan.default == "fp16" else ()
        missing += filter(None, map(self.exposed_by_chunking, sorted(in_fp16)))
        plan = with_inner_pins(self.model, plan)
        for group in self.required_pins(plan):
            exposed = group.nodes - (plan.pinned - SPLIT_FACTORS.targets(plan))  # whose parts are in half precision
            exposed -= self._in_range(plan) if group.guard in RANGE_GUARDS else self._seen_by_the_gate
            if group.guard and exposed and (exposed := exposed - nodes_without_half(self.model, plan.default)):
                missing.append(replace(group, nodes=exposed))
        return missing

    def unfit_for_fp16(self, ends: frozenset[str]) -> dict[str, PinGroup]:
        """Among these inputs and outputs."""
        if not ends:
            return {}
        masked = {*self.fills, *carried_by_masks(self.model, self.fills)}
        unfit = unfit_for_fp16(self.model, sorted(ends), self._ranges, masked, self.guards("fp16").groups)
        return {name: group for name, group in unfit.items() if group.guard not in self.waived}

    def exposed_by_equalising(self, edit: Edit) -> PinGroup | None:
        return equalising_pins(self.model, self._ranges, edit)

    def exposed_by_chunking(self, conv: str) -> PinGroup | None:
        if conv not in self._chunking:
            self._chunking[conv] = chunking_pins(self.model, self._ranges, conv)
        return self._chunking[conv]

    def _in_range(self, plan: Plan) -> frozenset[str]:
        """The nodes that bf16 or enough rescaling spares a pin."""
        limit = FP16_MAX * (2 if "headroom" in self.waived else 1)  # `reach_of` includes some
        reach = {name: reach_of(self._ranges, self.model.nodes[name].output[0]) for name in RESCALE.targets(plan)}
        return plan.in_bf16 | {name for name, by in plan.edits(RESCALE.key).items() if reach[name] <= by.amount * limit}

    @cached_property
    def _seen_by_the_gate(self) -> frozenset[str]:
        """Where digits lost by moving values, or by arithmetic that no input changes, show on the samples."""
        moving = (name for name, node in self.model.nodes.items() if node.op_type in MOVEMENT_OPS)
        return self.regions.invariant.union(moving) - id_pins(self.model, "bf16").nodes
