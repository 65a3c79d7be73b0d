"""The result of a batch, as a table and as JSON."""

import json
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from rich import box
from rich.table import Table
from rich.text import Text

from precision_tuner.batches.result import BatchResult, JobResult
from precision_tuner.destinations import Destination, json_keys
from precision_tuner.errors import printable
from precision_tuner.files import staged
from precision_tuner.report.console import plain_console


def summary_json(result: BatchResult) -> str:
    jobs = list(map(vars, result.jobs))
    return json.dumps({"passed": result.passed, "seconds": result.seconds, "jobs": jobs}, indent=2, default=str)


def summary_destination(path: Path) -> Destination:
    def is_ours(file: Path) -> bool:
        return json_keys(file) == {"passed", "seconds", "jobs"}

    return Destination.recognised("--summary", path, is_ours, "an earlier summary", ".json")


class SummaryFile:
    def __init__(self, destinations: list[Destination]) -> None:
        self._paths, self._writer = [one.path for one in destinations], ThreadPoolExecutor(1)
        self._latest: BatchResult | None = None

    def update(self, result: BatchResult) -> None:
        """In the background, where only the latest is written and a failure does not stop the jobs."""
        self._latest = result
        self._writer.submit(lambda: self._write(result) if result is self._latest else None)

    def close(self) -> None:
        self._writer.shutdown()
        if self._latest is not None:
            self._write(self._latest)

    def _write(self, result: BatchResult) -> None:
        for path in self._paths:
            with staged(path) as stand_in:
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
