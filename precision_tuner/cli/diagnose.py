"""Arguments of `tune diagnose`."""

from typing import Annotated

import typer

import precision_tuner
from precision_tuner.cli import options
from precision_tuner.cli.options import job_options, option, print_lines


def diagnose(
    context: typer.Context,
    source: options.Source = None,
    data: options.Data = None,
    preprocessor: options.Preprocessor = None,
    column: options.Column = None,
    task: options.Task = None,
    decoder: options.Decoder = None,
    precision: Annotated[str, option("NAME", "fp16 (the default), bf16, tf32 or fp32.")] = "fp16",
    backend: options.BackendName = None,
    min_shapes: options.MinShapes = None,
    opt_shapes: options.OptShapes = None,
    max_shapes: options.MaxShapes = None,
    plugins: options.Plugins = None,
    rollout: options.Rollout = None,
    atol: options.Atol = None,
    rtol: options.Rtol = None,
    time_limit: Annotated[
        str | None, option("TIME", "Such as 20m. Ends the search for the smallest failing part.")
    ] = None,
    share: Annotated[str | None, option("FILE.json", "Write a report with no names, weights or data.")] = None,
    subgraph: Annotated[
        str | None, option("FILE.onnx", "Write the smallest part that diverges, and its input.")
    ] = None,
    as_json: options.AsJson = False,
    force: options.Force = False,
) -> None:
    """Say why a model goes wrong: each fault's cause, first node, sample, evidence and fix. Exit 1 if there is one."""
    from precision_tuner.cli.console import live_progress
    from precision_tuner.cli.verdicts import diagnosis_json, diagnosis_lines

    with live_progress() as progress:
        result = precision_tuner.diagnose(progress=progress, **job_options(context, "as_json"))
    print_lines(diagnosis_json(result).splitlines() if as_json else diagnosis_lines(result))
    raise typer.Exit(int(bool(result.findings)))
