"""Shrink a model that an engine gets wrong to the fewest nodes that it still gets wrong.

Exposing a tensor breaks the fusion around it and can hide the fault. So each part is built as a model of its own, with
only its ends exposed, and replaces the last one only if its engine really diverges.
"""

from collections.abc import Sequence, Set
from dataclasses import dataclass

from precision_tuner.accuracy.cases import Case
from precision_tuner.accuracy.checks import Check
from precision_tuner.accuracy.fp32 import Fp32Runner
from precision_tuner.accuracy.reference import make_reference
from precision_tuner.formats.limits import Limits
from precision_tuner.formats.plan import Plan
from precision_tuner.graph.extract import extract, read_from_outside, results_of
from precision_tuner.graph.model import Model, Tensors
from precision_tuner.samples.probes import PROBE_GUARDS
from precision_tuner.samples.shapes import Profile
from precision_tuner.system.errors import InputError
from precision_tuner.trials.evaluator import Evaluator
from precision_tuner.trials.trial import Candidate

Span = tuple[Sequence[str], Sequence[str]]  # nodes, and the results to expose


@dataclass(frozen=True)
class Part:
    model: Model
    inputs: Tensors
    check: Check  # which its engine fails


@dataclass(frozen=True)
class Narrowed:
    part: Part
    is_cured_by_exposing: bool


def narrow(evaluator: Evaluator, plan: Plan, case: Case, limits: Limits, suspected: Set[str]) -> Narrowed | None:
    """The `suspected` nodes are tried first. None if the whole model passes when built for this case's shapes alone."""
    return _Narrowing(evaluator, plan, case, limits).run(suspected)


class _Narrowing:
    def __init__(self, evaluator: Evaluator, plan: Plan, case: Case, limits: Limits) -> None:
        self._evaluator, self._model, self._plan, self._inputs = evaluator, evaluator.model, plan, case.inputs
        errors = limits.model_dump(include={"tensor_error", "row_error"})
        self._limits = Limits(**errors, expect_nan=True, waive=tuple(PROBE_GUARDS.values()))
        self._ignored = {name for name in self._model.outputs if limits.of(name).ignore}

    def run(self, suspected: Set[str]) -> Narrowed | None:
        whole = list(self._model.nodes)
        places = [index for index, name in enumerate(whole) if name in suspected]
        starts = [whole[places[0] : places[-1] + 1], whole] if places else [whole]
        parts = (self._diverging([(nodes, results_of(self._model, nodes))])[0] for nodes in starts)
        if (part := next(filter(None, parts), None)) is None:
            return None
        part = self._shrunk(part, from_the_end=True)
        if len(part.model.outputs) > 1:
            part = self._diverging([(list(part.model.nodes), [part.check.output])])[0] or part
        part = self._shrunk(part, from_the_end=False)
        nodes = list(part.model.nodes)
        everything = [name for node in part.model.nodes.values() for name in node.output if self._model.is_float(name)]
        exposed = list(dict.fromkeys([*part.model.outputs, *everything]))
        is_cured = len(exposed) > len(part.model.outputs) and self._outcomes([(nodes, exposed)]) == [True]
        return Narrowed(part, is_cured)

    def _shrunk(self, part: Part, *, from_the_end: bool) -> Part:
        """Bisect, with a cut for each worker at once."""
        nodes, outputs = list(part.model.nodes), part.model.outputs
        too_few, enough = 0, len(nodes)
        while enough - too_few > 1 and not self._evaluator.clock.expired:
            ways = min(self._evaluator.width + 1, enough - too_few)
            counts = [too_few + (enough - too_few) * index // ways for index in range(1, ways)]
            cuts: list[Span] = [
                (nodes[:count], results_of(self._model, nodes[:count])) if from_the_end else (nodes[-count:], outputs)
                for count in counts
            ]
            for count, found in zip(counts, self._diverging(cuts), strict=True):
                if found is not None:
                    part, enough = found, count
                    break
                too_few = count
        return part

    def _diverging(self, cuts: list[Span]) -> list[Part | None]:
        return [outcome if isinstance(outcome, Part) else None for outcome in self._outcomes(cuts)]

    def _outcomes(self, cuts: list[Span]) -> list[Part | bool]:
        """The part where it diverges, True where it passes, and False where it cannot be built or run."""
        parts = [self._submit(*cut) for cut in cuts]
        trials = iter(self._evaluator.collect(None))
        outcomes: list[Part | bool] = []
        for part in parts:
            trial = next(trials) if part else None
            if part is None or trial is None or trial.failure:
                outcomes.append(False)
            else:
                outcomes.append(trial.passes() or Part(*part, trial.worst_case()[1]))
        return outcomes

    def _submit(self, nodes: Sequence[str], outputs: Sequence[str]) -> tuple[Model, Tensors] | None:
        made = {name for node in nodes for name in self._model.nodes[node].output} - self._ignored
        outputs, outside = [name for name in outputs if name in made], read_from_outside(self._model, nodes)
        if not outputs or not self._model.types.keys() >= {*outside, *outputs}:
            return None
        known = dict(self._inputs)
        if computed := [name for name in outside if name not in known]:
            known |= Fp32Runner.with_outputs(self._model, computed).run(self._inputs)
        part = extract(self._model, nodes, outputs, {name: known[name] for name in outside})
        inputs = {name: known[name] for name in part.inputs}
        try:
            reference = make_reference(part, {"": inputs}, Profile(), self._limits)
        except InputError:
            return None
        self._evaluator.submit(Candidate(f"a part of {len(part.nodes)} node(s)", self._plan), reference, part=part)
        return part, inputs
