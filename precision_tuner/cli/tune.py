"""Arguments of `tune`."""

from typing import Annotated

import typer

import precision_tuner
from precision_tuner.cli.options import (
    HELP,
    Atol,
    BackendName,
    Data,
    Force,
    Fresh,
    MaxShapes,
    MinShapes,
    Objective,
    OptShapes,
    Plugins,
    Precisions,
    Rollout,
    Rtol,
    Source,
    Storage,
    TargetLatency,
    TimeLimit,
    Workers,
    job_options,
    new_app,
    option,
)

tune_app = new_app()


def _print_version(asked: bool) -> None:
    if asked:
        print(f"precision-tuner {precision_tuner.__version__}")
        raise typer.Exit


@tune_app.command(
    context_settings=HELP,
    epilog="Other commands: tune batch, build, export, verify, diagnose and schema. Exit codes: 0 done, 1 no candidate"
    " meets the goals, 2 bad input, 3 this machine cannot do it.",
)
def tune(
    context: typer.Context,
    source: Source = None,
    data: Data = None,
    target_latency: TargetLatency = None,
    objective: Objective = None,
    precisions: Precisions = None,
    backend: BackendName = None,
    min_shapes: MinShapes = None,
    opt_shapes: OptShapes = None,
    max_shapes: MaxShapes = None,
    plugins: Plugins = None,
    rollout: Rollout = None,
    time_limit: TimeLimit = None,
    workers: Workers = None,
    atol: Atol = None,
    rtol: Rtol = None,
    start_from: Annotated[list[str] | None, option("POLICY.yaml", "Try this policy first.", "--from")] = None,
    report: Annotated[str | None, option("FILE.html", "Also write a report with charts.")] = None,
    output: Annotated[str | None, option("POLICY.yaml", "Default: NAME.policy.yaml.", "--output", "-o")] = None,
    storage: Storage = None,
    fresh: Fresh = False,
    force: Force = False,
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Find the per-layer precision policy that makes an ONNX model fast on TensorRT and keeps its fp32 answers."""
    from precision_tuner.cli.console import live_progress, print_result
    from precision_tuner.commands.tune import Interrupted

    try:
        with live_progress() as progress:
            result = precision_tuner.tune(progress=progress, **job_options(context, "version"))
    except Interrupted as interrupt:
        print_result(interrupt.result)
        raise
    print_result(result)
    raise typer.Exit(0 if result.policy else 1)
