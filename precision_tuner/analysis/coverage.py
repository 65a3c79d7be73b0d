"""Which cases run each body of an If, Loop or Scan. Nothing is known about one that none runs."""

from collections.abc import Iterator
from functools import cached_property

import onnx_graphsurgeon as gs
from onnx import TensorProto

from precision_tuner.accuracy.cases import Case
from precision_tuner.accuracy.fp32 import Fp32Runner
from precision_tuner.formats.plan import PinGroup, Plan
from precision_tuner.graph.flat import flat
from precision_tuner.graph.gauges import Gauges
from precision_tuner.graph.model import Body, Model
from precision_tuner.graph.sessions import side_by_side
from precision_tuner.graph.surgery import Surgery
from precision_tuner.lowering.types import with_inner_pins


class Coverage:
    """A run with empty results does not count. Nor does a probe, whose values say little, if there is another case."""

    def __init__(self, model: Model, cases: list[Case]) -> None:
        self._model = flat(model)
        self._cases = [case for case in cases if case.role != "probe"] or cases
        self._nodes: dict[Body, set[str]] = {}
        for name in filter(self._model.float_nodes.__contains__, self._model.body_of):
            self._nodes.setdefault(self._model.body_of[name], set()).add(name)

    @cached_property
    def _runs(self) -> dict[Body, list[Case]]:
        if not self._nodes:
            return {}
        surgery = Surgery(self._model, short_names=True)
        add, gauges = surgery.add, Gauges(surgery)
        marks: dict[Body, str] = {}

        def is_computed(result: gs.Tensor) -> bool:
            return self._model.is_float(result.name) and result.name not in self._model.constants

        def filled(case: Case) -> set[Body]:
            readings = gauges.read(runner.run(case.inputs))
            return {body for body, mark in marks.items() if readings.get(mark)}

        for body in self._nodes:
            graph = surgery.nodes[body.holder].attrs[body.role]
            sizes = [add("Cast", add("Size", one), to=TensorProto.FLOAT) for one in graph.outputs if is_computed(one)]
            marks[body] = gauges.highest(add("Max", *sizes) if sizes else surgery.constant("ran", 1), graph)
        runner = Fp32Runner(gauges.finish(), fold=False)
        seen = dict(zip(self._cases, side_by_side(filled, self._cases), strict=True))
        return {body: [case for case in seen if body in seen[case]] for body in marks}

    @property
    def cases_by_body(self) -> list[list[Case]]:
        """For each body that runs, the cases that run it."""
        return list(filter(None, self._runs.values()))

    def completed(self, cases: list[Case]) -> list[Case]:
        """With one more for each body that none of them runs."""
        chosen = list(cases)
        for running in self.cases_by_body:
            chosen += running[:1] if set(running).isdisjoint(chosen) else []
        return chosen

    @property
    def pins(self) -> list[PinGroup]:
        """For the bodies that never run. They are no guard, since other samples may have run them for a policy."""
        why = "no sample runs {}, so its ranges are unknown"
        return [PinGroup(frozenset(self._nodes[body]), why.format(body)) for body in self._unrun]

    @property
    def _unrun(self) -> list[Body]:
        return [body for body, cases in self._runs.items() if not cases]

    def cautions(self, plan: Plan) -> Iterator[str]:
        """What a plan leaves unchecked, or leaves in fp32 as a whole."""
        if plan.default == "fp32":
            return
        model, pinned = self._model, with_inner_pins(self._model, plan).pinned
        for body in self._unrun:
            if model.body_of.get(body.holder) not in self._unrun:
                state = "stays in fp32" if plan.is_half and self._nodes[body] <= pinned else f"is in {plan.default}"
                remedy = "so it and the nodes that read its results are unchecked; add samples that run it"
                yield f"no sample runs {body}, which {state}, {remedy}"
        whole = pinned - plan.pinned if plan.is_half else frozenset()
        for holder in dict.fromkeys(body.holder for body, nodes in self._nodes.items() if not whole.isdisjoint(nodes)):
            if holder not in whole:
                yield f"everything inside the {model.nodes[holder].op_type} {holder} stays in fp32"
