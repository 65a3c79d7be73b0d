"""The table of objectives."""

from dataclasses import dataclass

from precision_tuner.formats.job import ObjectiveName

ACCURACY_TIE = 2.0
LATENCY_TIE = 1.03  # rebuilding one policy moves its latency about this much
_MEMORY_TIE = 1.01


@dataclass(frozen=True)
class Objective:
    name: ObjectiveName
    criteria: dict[str, float]  # in order, each with the factor within which candidates tie
    winner: str  # in words
    draft_winner: str

    @property
    def seeks_speed(self) -> bool:
        return next(iter(self.criteria)) != "error"  # what is narrower is smaller too


FASTEST = Objective(
    "fastest",
    {"latency": LATENCY_TIE, "error": ACCURACY_TIE},
    "the fastest that passes",
    "estimated to be the fastest that passes",
)
ACCURATE = Objective("accurate", {"error": ACCURACY_TIE, "latency": LATENCY_TIE}, *["the most accurate"] * 2)
SMALLEST = Objective("smallest", {"memory": _MEMORY_TIE} | FASTEST.criteria, *["the smallest that passes"] * 2)
OBJECTIVES = {objective.name: objective for objective in (FASTEST, ACCURATE, SMALLEST)}


def default_objective(target_ms: float | None) -> Objective:
    return FASTEST if target_ms is None else ACCURATE
