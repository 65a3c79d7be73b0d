"""The result of a batch, as a table and as JSON."""

import json
import re
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from rich import box
from rich.table import Table
from rich.text import Text

from precision_tuner.batches.result import JobResult
from precision_tuner.batching import BatchResult
from precision_tuner.errors import InputError, printable
from precision_tuner.files import require_report_path, staged
from precision_tuner.report.console import plain_console

_OURS = re.compile(rb'\s*(\{\s*"passed"|$)')


def summary_json(result: BatchResult) -> str:
    jobs = list(map(vars, result.jobs))
    return json.dumps({"passed": result.passed, "seconds": result.seconds, "jobs": jobs}, indent=2, default=str)


class SummaryFile:
    def __init__(self, path: Path) -> None:
        require_report_path(path, "--summary", ".json")
        if path.exists() and not _OURS.match(path.read_bytes()):
            raise InputError(f"--summary: {path} exists, and is no summary. Remove it, or choose another name.")
        path.unlink(missing_ok=True)  # so that an error leaves no earlier pass behind
        self._path, self._writer = path, ThreadPoolExecutor(1)
        self._latest: BatchResult | None = None

    def update(self, result: BatchResult) -> None:
        """In the background, where only the latest is written and a failure does not stop the jobs."""
        self._latest = result
        self._writer.submit(lambda: self._write(result) if result is self._latest else None)

    def finish(self, result: BatchResult) -> None:
        self._writer.shutdown()
        self._write(result)

    def _write(self, result: BatchResult) -> None:
        with staged(self._path) as stand_in:
            stand_in.write_bytes(f"{summary_json(result)}\n".encode())


def print_summary(result: BatchResult) -> None:
    table = Table(box=box.SIMPLE_HEAD)
    for heading in ("job", "result", "winner"):
        table.add_column(heading, overflow="fold")
    for heading in ("median ms", "of limit", "took"):
        table.add_column(heading, justify="right", no_wrap=True)
    for job in result.jobs:
        style = "red" if job.outcome != "met" else "" if job.evidence == "verified" else "yellow"
        table.add_row(*(Text(printable(cell)) for cell in _cells(job)), style=style)
    console = plain_console()
    console.print(table)
    lines = [f"{job.job}: {job.message}" for job in result.jobs if job.outcome in ("missed", "failed")]
    lines += [f"{job.job}: {note}." for job in result.jobs for note in job.cautions]
    for line in [*lines, _totals(result)]:
        console.print(Text(printable(line)), soft_wrap=True)


def _cells(job: JobResult) -> list[str]:
    return [
        job.job,
        _standing(job),
        job.message if job.outcome == "met" else "-",
        "-" if job.median_ms is None else f"{job.median_ms:.3f}",
        "-" if job.error_to_limit is None else f"{job.error_to_limit:.3g}x",
        "skipped" if job.skipped else "-" if job.outcome == "not finished" else f"{job.seconds:.0f} s",
    ]


def _standing(job: JobResult) -> str:
    if job.outcome != "met":
        return "goals missed" if job.outcome == "missed" else job.outcome
    return "verified" if job.evidence == "verified" else f"DRAFT ({job.evidence})"


def _totals(result: BatchResult) -> str:
    counts = ", ".join(f"{count} {standing}" for standing, count in Counter(map(_standing, result.jobs)).items())
    skipped = sum(job.skipped for job in result.jobs)
    totals = f"{len(result.jobs)} job(s) in {result.seconds:.1f} s: {counts}."
    return f"{totals} {skipped} skipped as unchanged." if skipped else totals
