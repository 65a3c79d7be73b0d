"""The tables that compare.py prints."""

from dataclasses import dataclass, field
from itertools import chain
from statistics import geometric_mean

TUNER = "precision-tuner"
REBUILD = "rebuild"  # of the tuner's winner, and so no rival


@dataclass(frozen=True)
class Result:
    model: str
    tool: str
    seconds: float
    ms: float | None = None  # None without an engine
    ratios: dict[str, float] = field(default_factory=dict)  # of error to limit, for each role of case
    fresh: float | None = None  # the same, on samples that no tool has seen

    @property
    def passes(self):
        return self.ms is not None and max(self.ratios.values()) <= 1


def table(heading, rows):
    """Line by line, so that a run which is cut short keeps the rows so far."""
    return ("| " + " | ".join(row) + " |" for row in chain([heading, ["---"] * len(heading)], rows))


def shown(number, form=".2f"):
    return "" if number is None else format(number, form)


def quotient(dividend, divisor):
    return dividend / divisor if dividend and divisor else None


def engine_table(results):
    def row(one):
        verdict = "no engine" if one.ms is None else "passes" if one.passes else "fails"
        ratios = max(one.ratios.values(), default=None), one.ratios.get("held back"), one.fresh
        shares = (shown(ratio, ".2g") for ratio in ratios)
        return [one.model, one.tool, shown(one.ms, ".3f"), verdict, *shares, shown(one.seconds, ".0f")]

    heading = ["Model", "Tool", "ms", "Gate", "Worst of limit", "Held back", "Fresh", "Wall s"]
    return table(heading, map(row, results))


def ratio_table(results):
    """The tuned engine beside plain fp16 and the fastest other one that passes. A tuned engine that fails has none."""
    rows, gains = [], []
    for tuned in (one for one in results if one.tool == TUNER):
        others = [one for one in results if one.model == tuned.model and one is not tuned]
        plain = next((one for one in others if one.tool == "fp16"), None)
        rival = min((one for one in others if one.passes and one.tool != REBUILD), key=lambda one: one.ms, default=None)
        ms = tuned.ms if tuned.passes and (tuned.fresh or 0) <= 1 else None
        gains.append(quotient(rival and rival.ms, ms))
        beside_plain = quotient(ms, plain and plain.ms), quotient(tuned.seconds, plain and plain.seconds)
        rows.append([tuned.model, *map(shown, beside_plain), rival.tool if rival else "", shown(gains[-1])])
    if len(gains) > 1 and all(gains):
        rows.append(["Geometric mean", "", "", "", shown(geometric_mean(gains))])
    return table(["Model", "Latency ÷ fp16's", "Wall time ÷ fp16's", "Fastest passing peer", "Speed-up over it"], rows)
