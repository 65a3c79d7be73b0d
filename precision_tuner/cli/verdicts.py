"""The results of `build` and `diagnose` as text and JSON."""

import json
from collections.abc import Iterator
from dataclasses import asdict

from precision_tuner.commands.build import BuildResult
from precision_tuner.commands.diagnose import Diagnosis
from precision_tuner.diagnosis.cause import finding_lines


def build_lines(result: BuildResult) -> Iterator[str]:
    yield from (f"Note: {note}." for note in result.notes)
    yield from (f"Fails: {failure}." for failure in result.failures)
    yield from (f"Likely cause: {cause}" for cause in result.causes)
    if result.path is None:
        yield "The engine fails, so it was not written. Restore the policy's rules, or tune again."
    elif result.latency:
        yield f"Wrote {result.path}, which passes the accuracy check and takes {result.latency.median_ms:.3f} ms."
    else:
        yield f"Wrote {result.path}, UNCHECKED. Check it with `tune verify --engine` where the samples are."


def diagnosis_lines(result: Diagnosis) -> Iterator[str]:
    engine = f"The {result.precision} engine ({result.backend}, {result.gpu})"
    subject = engine if result.gpu else f"Emulated {result.precision}"
    data = "your samples" if result.on_real_data else "made-up data"
    if result.worst_check is None:
        yield f"{subject} did not run."
    elif not result.worst_check.passes:
        yield f"{subject} fails on {result.worst_case}: {result.worst_check}."
    else:
        yield f"{subject} passes on {data}."
    yield from finding_lines([cause for cause in result.findings if not cause.probe], f"Faults on {data}:")
    heading = f"Faults on probes, which are generated inputs (zeros, a padded row) and not among {data}:"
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
