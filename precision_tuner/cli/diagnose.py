"""Arguments of `tune diagnose`."""

from typing import Annotated

import typer

import precision_tuner
from precision_tuner.cli.options import (
    HELP,
    AsJson,
    Atol,
    BackendName,
    Data,
    Force,
    MaxShapes,
    MinShapes,
    OptShapes,
    Plugins,
    Rollout,
    Rtol,
    Source,
    job_options,
    new_app,
    option,
    print_lines,
)

diagnose_app = new_app()


@diagnose_app.command(context_settings=HELP)
def diagnose(
    context: typer.Context,
    source: Source = None,
    data: Data = None,
    precision: Annotated[str, option("NAME", "fp16 (the default), bf16, tf32 or fp32.")] = "fp16",
    backend: BackendName = None,
    min_shapes: MinShapes = None,
    opt_shapes: OptShapes = None,
    max_shapes: MaxShapes = None,
    plugins: Plugins = None,
    rollout: Rollout = None,
    atol: Atol = None,
    rtol: Rtol = None,
    time_limit: Annotated[str | None, option("TIME", "Such as 20m. Narrowing a fault stops then.")] = None,
    share: Annotated[str | None, option("FILE.json", "Write a report with no names, weights or data.")] = None,
    subgraph: Annotated[
        str | None, option("FILE.onnx", "Write the smallest part that diverges, and its input.")
    ] = None,
    as_json: AsJson = False,
    force: Force = False,
) -> None:
    """Say why a model goes wrong: each fault's cause, first node, sample, evidence and fix. Exit 1 if there is one."""
    from precision_tuner.cli.console import live_progress
    from precision_tuner.cli.verdicts import diagnosis_json, diagnosis_lines

    with live_progress() as progress:
        result = precision_tuner.diagnose(progress=progress, **job_options(context, "as_json"))
    print_lines(diagnosis_json(result).splitlines() if as_json else diagnosis_lines(result))
    raise typer.Exit(int(bool(result.findings)))
