"""What `verify` found, as text, JSON and JUnit."""

import json
import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from xml.etree import ElementTree

from precision_tuner.accuracy.checks import Check, worst
from precision_tuner.backends.protocol import Latency, Memory, megabytes
from precision_tuner.diagnosis.cause import Cause
from precision_tuner.system.destinations import Destination
from precision_tuner.system.errors import printable
from precision_tuner.system.files import staged


@dataclass(frozen=True)
class VerifyResult:
    policy: Path
    backend: str
    gpu: str | None  # None under emulation, where no engine is checked
    accuracy_failures: list[str]
    latency_failures: list[str]
    causes: list[Cause]
    changes: list[str]  # since the policy was made
    notes: list[str]
    checks: dict[str, list[Check]]  # by case
    latency: Latency | None
    latency_is_judged: bool
    written: list[Path]
    memory: Memory | None
    memory_failures: list[str]

    @property
    def failures(self) -> list[str]:
        return [*self.accuracy_failures, *self.latency_failures, *self.memory_failures]

    @property
    def passed(self) -> bool:
        return not self.failures

    def after(self, encoder: "VerifyResult") -> "VerifyResult":
        """A decoder's result, with what was found for its encoder."""
        keys = ("accuracy_failures", "latency_failures", "memory_failures", "changes", "notes")
        own = {key: getattr(self, key) for key in keys}
        joined = {
            key: [*(f"encoder: {one}" for one in getattr(encoder, key) if one not in own["notes"]), *own[key]]
            for key in keys
        }
        checks = {f"{case}, in the encoder": found for case, found in encoder.checks.items()}
        checks = {
            case: [replace(one, output=f"encoder: {one.output}") for one in found] for case, found in checks.items()
        }
        causes = [*encoder.causes, *self.causes]
        return replace(self, checks=self.checks and checks | self.checks, causes=causes, **joined)  # type: ignore[arg-type]


def verify_lines(result: VerifyResult) -> Iterator[str]:
    for name, check in _worst_by_output(result).items():
        size = f"{check.ratio:.3g}x the limit" if math.isfinite(check.ratio) else "beyond any limit"
        yield f"{name}: the worst error on {len(result.checks)} input(s) is {size} (the {check.rule} check)"
    if result.latency:
        yield f"Latency: {result.latency.median_ms:.3f} ms median, {result.latency.p99_ms:.3f} ms p99"
    if memory := result.memory:
        yield f"Memory: {megabytes(memory.engine_bytes)} engine, {megabytes(memory.activation_bytes)} activations"
    yield from (f"Changed: {change}." for change in result.changes)
    yield from (f"Note: {note}." for note in result.notes)
    yield from (f"Fails: {failure}." for failure in result.failures)
    yield from (f"Likely cause: {cause}" for cause in result.causes)
    yield from (f"Wrote {path}" for path in result.written)
    where = f"with {result.backend} on {result.gpu}" if result.gpu else "under emulation" + " only" * result.passed
    yield f"{result.policy} {'passes' if result.passed else 'FAILS'} {where}."


def verify_json(result: VerifyResult) -> str:
    outputs = {
        name: {"rule": check.rule, "error_to_limit": check.ratio if math.isfinite(check.ratio) else None}
        for name, check in _worst_by_output(result).items()
    }
    fields = {key: value for key, value in asdict(result).items() if key != "checks"}
    return json.dumps({"passed": result.passed, **fields, "outputs": outputs}, indent=2, default=str)


def write_junit(result: VerifyResult, path: Path, policy: Path) -> None:
    """A test for each output, one for the latency, and one for an engine's memory."""
    tests: dict[str, tuple[str, str] | None] = {}
    if not result.checks:
        tests["build"] = "failure", result.accuracy_failures[0]
    for name, check in _worst_by_output(result).items():
        message = " ".join(map(str, [f"{check}.", *result.causes]))
        tests[f"accuracy of {name}"] = None if check.passes else ("failure", message)
    if result.accuracy_failures and not any(tests.values()):  # a missing guard, or a replaced engine
        tests["policy"] = ("failure", "; ".join(result.accuracy_failures))
    if result.latency_failures:
        tests["latency"] = ("failure", "; ".join(result.latency_failures))
    else:
        tests["latency"] = None if result.latency_is_judged else ("skipped", "; ".join(result.notes))
    if result.memory:
        tests["memory"] = ("failure", "; ".join(result.memory_failures)) if result.memory_failures else None
    kinds = [outcome[0] for outcome in tests.values() if outcome]
    counts = {"tests": len(tests), "failures": kinds.count("failure"), "skipped": kinds.count("skipped")}
    title = printable(f"{policy.name} ({result.backend})")
    suite = ElementTree.Element("testsuite", {key: str(count) for key, count in counts.items()}, name=title)
    for name, outcome in tests.items():
        test = ElementTree.SubElement(suite, "testcase", classname=title, name=printable(name))
        if outcome:
            ElementTree.SubElement(test, outcome[0], message=printable(outcome[1]))
    ElementTree.SubElement(suite, "system-out").text = "\n".join(map(printable, verify_lines(result)))
    with staged(path) as stand_in:
        ElementTree.ElementTree(suite).write(stand_in, "utf-8", xml_declaration=True)


def junit_destination(path: Path, policy: Path) -> Destination:
    def is_ours(file: Path) -> bool:
        try:
            suite = ElementTree.parse(file).getroot()
        except (ElementTree.ParseError, LookupError, ValueError):  # the last two for an encoding
            return False
        names = suite.get("name", "").rpartition(" (")[0], suite.find("testcase[@name='latency']") is not None
        return suite.tag == "testsuite" and names == (printable(policy.name), True)

    return Destination.recognised("--junit", path, is_ours, f"an earlier result for {policy.name}", ".xml")


def _worst_by_output(result: VerifyResult) -> dict[str, Check]:
    by_output: dict[str, list[Check]] = {}
    for check in (check for checks in result.checks.values() for check in checks):
        by_output.setdefault(check.output, []).append(check)
    return {name: worst(checks) for name, checks in by_output.items()}
