"""Arguments of `tune batch`."""

import sys
from contextlib import redirect_stdout
from typing import Annotated

import typer

import precision_tuner
from precision_tuner.cli import options
from precision_tuner.cli.options import job_options, option


def batch(
    context: typer.Context,
    sources: Annotated[list[str], typer.Argument(metavar="JOB.yaml | MODEL.onnx | FOLDER ...")],
    defaults: Annotated[list[str] | None, option("FILE.yaml", "Job keys for the jobs that do not set them.")] = None,
    data: Annotated[
        list[str] | None, option("PATH", "Such as '{folder}/{name}-samples'. Default: made up, for a draft.")
    ] = None,
    task: options.Task = None,
    target_latency: options.TargetLatency = None,
    max_memory: options.MaxMemory = None,
    objective: options.Objective = None,
    precisions: options.Precisions = None,
    baselines: options.Baselines = None,
    backend: Annotated[str | None, option("NAME", "tensorrt (default), onnxruntime or emulate.")] = None,
    lowering: options.Lowering = None,
    workspace: options.Workspace = None,
    half_io: options.HalfIO = None,
    plugins: options.Plugins = None,
    time_limit: options.TimeLimit = None,
    workers: options.Workers = None,
    atol: options.Atol = None,
    rtol: options.Rtol = None,
    start_from: Annotated[list[str] | None, option("POLICY.yaml", "Try this policy first.", "--from")] = None,
    report: Annotated[str | None, option("FILE.html", "Such as '{folder}/{name}.html'.")] = None,
    output: Annotated[
        str | None, option("FOLDER", "For the policies. Default: beside each job.", "--output", "-o")
    ] = None,
    gpus: Annotated[list[str] | None, option("LIST", "Such as 0,2, among the visible ones. Default: all.")] = None,
    parallel: Annotated[int | None, option("N", "Jobs at once on each GPU. Default: up to 3.")] = None,
    ray: Annotated[str | None, option("ADDRESS", "Run the jobs on this Ray cluster, such as head:6379.")] = None,
    storage: options.Storage = None,
    fresh: options.Fresh = False,
    force: options.Force = False,
    as_json: options.AsJson = False,
    summary: Annotated[str | None, option("FILE.json", "Also keep the JSON here, current after every job.")] = None,
) -> None:
    """Tune many models unattended. A failed job stops no other, and an unchanged one is skipped.

    In paths, {name} and {folder} stand for those of each job file or model. Exit codes: 0 every job met its goals, 1
    some did not, 2 bad usage, 3 this machine cannot do it.
    """
    from precision_tuner.batches.result import BatchResult
    from precision_tuner.batches.summary import summary_json
    from precision_tuner.cli.batch_table import print_summary
    from precision_tuner.cli.console import live_progress

    latest = None

    def on_change(result: BatchResult) -> None:
        nonlocal latest
        latest = result

    try:
        with redirect_stdout(sys.stderr), live_progress() as progress:  # Ray prints
            latest = precision_tuner.batch(progress=progress, on_change=on_change, **job_options(context, "as_json"))
    finally:
        if latest:
            print(summary_json(latest)) if as_json else print_summary(latest)
    raise typer.Exit(0 if latest.passed else 1)
