"""One fault, explained."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

_PATTERNS_SHOWN = 6


@dataclass(frozen=True)
class Cause:
    cause: str
    node: str | None  # the first or worst one; None where no node can be blamed
    sample: str | None
    evidence: str
    fix: str
    probe: bool = False  # whether only an input made to provoke faults shows it
    figures: dict[str, float | None] = field(default_factory=dict)  # None stands for NaN and infinity
    pins: tuple[str, ...] = ()  # patterns for the nodes that cure it in fp32
    subgraph: tuple[str, ...] = ()  # the fewest nodes found that still diverge
    module: str | None = None  # the node's module path, where the model has one

    @property
    def place(self) -> str | None:
        return f"{self.node} ({self.module})" if self.module else self.node

    def __str__(self) -> str:
        place = "".join([f" at node {self.place}" if self.node else "", f", on {self.sample}" if self.sample else ""])
        return f"{self.cause}{place}: {self.evidence}. {self.fix}"


def figures(**values: float) -> dict[str, float | None]:
    return {name: float(f"{value:.3g}") if math.isfinite(value) else None for name, value in values.items()}


def finding_lines(causes: list[Cause], heading: str) -> Iterator[str]:
    if causes:
        yield from ("", heading)
    for number, cause in enumerate(causes, 1):
        yield f"{number}. {cause.cause}"
        parts = {
            "Node": cause.place,
            "Sample": cause.sample and cause.sample.removeprefix("sample "),
            "Evidence": f"{cause.evidence}.",
            "Fix": cause.fix,
            "In fp32": " ".join(cause.pins[:_PATTERNS_SHOWN]) + " ..." * (len(cause.pins) > _PATTERNS_SHOWN),
        }
        yield from (f"   {label + ':':<10}{text}" for label, text in parts.items() if text)
