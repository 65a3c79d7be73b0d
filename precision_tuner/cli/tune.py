"""Arguments of `tune`."""

from typing import Annotated

import typer

import precision_tuner
from precision_tuner.cli import options
from precision_tuner.cli.options import job_options, option


def _print_version(asked: bool) -> None:
    if asked:
        print(f"precision-tuner {precision_tuner.__version__}")
        raise typer.Exit


def tune(
    context: typer.Context,
    source: options.Source = None,
    data: options.Data = None,
    preprocessor: options.Preprocessor = None,
    column: options.Column = None,
    task: options.Task = None,
    decoder: options.Decoder = None,
    encoder: options.Encoder = None,
    target_latency: options.TargetLatency = None,
    max_memory: options.MaxMemory = None,
    objective: options.Objective = None,
    precisions: options.Precisions = None,
    baselines: options.Baselines = None,
    backend: options.BackendName = None,
    min_shapes: options.MinShapes = None,
    opt_shapes: options.OptShapes = None,
    max_shapes: options.MaxShapes = None,
    lowering: options.Lowering = None,
    workspace: options.Workspace = None,
    half_io: options.HalfIO = None,
    drop_ignored: options.DropIgnored = None,
    plugins: options.Plugins = None,
    rollout: options.Rollout = None,
    time_limit: options.TimeLimit = None,
    workers: options.Workers = None,
    atol: options.Atol = None,
    rtol: options.Rtol = None,
    start_from: Annotated[list[str] | None, option("POLICY.yaml", "Try this policy first.", "--from")] = None,
    report: Annotated[str | None, option("FILE.html", "Also write a report with charts.")] = None,
    output: Annotated[str | None, option("POLICY.yaml", "Default: NAME.policy.yaml.", "--output", "-o")] = None,
    storage: options.Storage = None,
    fresh: options.Fresh = False,
    force: options.Force = False,
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Find the per-layer precision policy that makes an ONNX model fast on TensorRT and keeps its fp32 answers.

    Other commands: tune record, diagnose, batch, build, export, verify, doctor and schema. Exit codes: 0 done, 1 no
    candidate meets the goals, 2 bad input, 3 this machine cannot do it.
    """
    from precision_tuner.cli.console import live_progress, print_result
    from precision_tuner.commands.tune import Interrupted

    try:
        with live_progress() as progress:
            result = precision_tuner.tune(progress=progress, **job_options(context, "version"))
    except Interrupted as interrupt:
        print_result(interrupt.result)
        raise
    print_result(result)
    raise typer.Exit(0 if result.passed else 1)
