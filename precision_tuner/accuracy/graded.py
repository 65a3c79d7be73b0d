"""One number for how wrong some results are, which grows smoothly with their error. It steers, and never judges."""

import math
from dataclasses import dataclass, replace

from precision_tuner.accuracy.cases import Case
from precision_tuner.accuracy.gate import Gate
from precision_tuner.graph.model import Model, Tensors

LARGEST_ERROR = 1e3  # times the limit, which also stands for NaN


@dataclass(frozen=True)
class Grader:
    gate: Gate
    scores: list[str]  # the floats behind integer and boolean outputs, which the results must hold too

    @classmethod
    def of(cls, model: Model, gate: Gate) -> "Grader":
        tensors = (name for decision in gate.decisions.values() for name in decision.tensors)
        scores = [name for name in dict.fromkeys(tensors) if name in model.producers]
        outputs = [name for name in gate.outputs if name not in gate.decisions]
        return cls(replace(gate.strict, outputs=list(dict.fromkeys([*outputs, *scores])), selections=[]), scores)

    def error(self, case: Case, results: Tensors) -> float:
        """The worst row is what fails, but it is one noisy draw, so it is blended with the whole tensor's error."""
        if not results:
            return LARGEST_ERROR
        checks = case.check(self.gate, lambda _: results)
        whole = max((check.ratio for check in checks if check.rule in ("tensor", "gross")), default=0)
        graded = max((check.ratio for check in checks if check.limit), default=0)
        wrong_values = sum(check.error for check in checks if not check.limit)
        return math.sqrt(min(whole, LARGEST_ERROR) * min(graded, LARGEST_ERROR) + wrong_values)
