"""The results of `verify`, `build` and `diagnose` as text, JSON and JUnit."""

import json
import math
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from xml.etree import ElementTree

from precision_tuner.accuracy.checks import Check, worst
from precision_tuner.building import BuildResult
from precision_tuner.diagnosing import Diagnosis
from precision_tuner.diagnosis.cause import finding_lines
from precision_tuner.errors import printable
from precision_tuner.files import staged
from precision_tuner.verifying import VerifyResult


def verify_lines(result: VerifyResult) -> Iterator[str]:
    for name, check in _worst_by_output(result).items():
        size = f"{check.ratio:.3g}x of the limit" if math.isfinite(check.ratio) else "beyond any limit"
        yield f"{name}: {size} at worst ({check.rule}), over {len(result.checks)} case(s)"
    if result.latency:
        yield f"Latency: {result.latency.median_ms:.3f} ms median, {result.latency.p99_ms:.3f} ms p99"
    yield from (f"Changed: {change}." for change in result.changes)
    yield from (f"Note: {note}." for note in result.notes)
    yield from (f"Fails: {failure}." for failure in [*result.accuracy_failures, *result.latency_failures])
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


def write_junit(result: VerifyResult, path: Path) -> None:
    """A test for each output, and one for the latency."""
    tests: dict[str, tuple[str, str] | None] = (
        {} if result.checks else {"build": ("failure", result.accuracy_failures[0])}
    )
    for name, check in _worst_by_output(result).items():
        tests[f"accuracy of {name}"] = (
            ("failure", " ".join(map(str, [f"{check}.", *result.causes]))) if check.ratio > 1 else None
        )
    if result.latency_failures:
        tests["latency"] = ("failure", "; ".join(result.latency_failures))
    else:
        tests["latency"] = None if result.latency_is_judged else ("skipped", "; ".join(result.notes))
    kinds = [outcome[0] for outcome in tests.values() if outcome]
    counts = {"tests": len(tests), "failures": kinds.count("failure"), "skipped": kinds.count("skipped")}
    title = printable(f"{result.policy.name} ({result.backend})")
    suite = ElementTree.Element("testsuite", {key: str(count) for key, count in counts.items()}, name=title)
    for name, outcome in tests.items():
        test = ElementTree.SubElement(suite, "testcase", classname=title, name=printable(name))
        if outcome:
            ElementTree.SubElement(test, outcome[0], message=printable(outcome[1]))
    ElementTree.SubElement(suite, "system-out").text = "\n".join(map(printable, verify_lines(result)))
    with staged(path) as stand_in:
        ElementTree.ElementTree(suite).write(stand_in, "utf-8", xml_declaration=True)


def build_lines(result: BuildResult) -> Iterator[str]:
    yield from (f"Fails: {failure}." for failure in result.failures)
    yield from (f"Likely cause: {cause}" for cause in result.causes)
    if result.path is None:
        yield "The engine fails the gate, so it was not written. Restore the policy's rules, or tune again."
    elif result.latency:
        yield f"Wrote {result.path}, which passes the gate and takes {result.latency.median_ms:.3f} ms."
    else:
        yield f"Wrote {result.path}, UNCHECKED. Check it with `tune verify --engine` where the samples are."


def diagnosis_lines(result: Diagnosis) -> Iterator[str]:
    subject = (
        f"The {result.precision} engine ({result.backend}, {result.gpu})"
        if result.gpu
        else f"Emulated {result.precision}"
    )
    data = "your samples" if result.on_real_data else "made-up data"
    if result.worst_check is None:
        yield f"{subject} did not run."
    elif result.worst_check.ratio > 1:
        yield f"{subject} fails on {result.worst_case}: {result.worst_check}."
    else:
        yield f"{subject} passes on {data}."
    yield from finding_lines([cause for cause in result.findings if not cause.probe], f"Faults on {data}:")
    heading = f"Faults on probes, which are made inputs and not among {data}:"
    yield from finding_lines([cause for cause in result.findings if cause.probe], heading)
    yield from [""] * bool(result.findings)
    yield from (f"Note: {note}." for note in result.notes)
    yield from (f"Wrote {path}" for path in result.written)


def diagnosis_json(result: Diagnosis) -> str:
    fields = {
        "precision": result.precision,
        "passes": not result.findings,
        "passes_on_samples": result.passes_on_samples,
        "on_real_data": result.on_real_data,
        "backend": result.backend,
        "gpu": result.gpu,
    }
    return json.dumps(fields | {"findings": list(map(asdict, result.findings)), "notes": result.notes}, indent=2)


def _worst_by_output(result: VerifyResult) -> dict[str, Check]:
    by_output: dict[str, list[Check]] = {}
    for check in (check for checks in result.checks.values() for check in checks):
        by_output.setdefault(check.output, []).append(check)
    return {name: worst(checks) for name, checks in by_output.items()}
