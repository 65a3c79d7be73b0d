"""The result of a batch as a table."""

from collections import Counter

from rich import box
from rich.table import Table
from rich.text import Text

from precision_tuner.batches.result import BatchResult, JobResult
from precision_tuner.cli.console import plain_console
from precision_tuner.system.errors import printable


def print_summary(result: BatchResult) -> None:
    table = Table(box=box.SIMPLE_HEAD)
    for heading in ("job", "result", "winner"):
        table.add_column(heading, overflow="fold")
    for heading in ("median ms", "error/limit", "took"):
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
