"""Arguments of `tune build`."""

from typing import Annotated

import typer

import precision_tuner
from precision_tuner.cli import options
from precision_tuner.cli.options import job_options, option, print_lines


def build(
    context: typer.Context,
    policy: options.PolicyFile,
    output: Annotated[str | None, option("OUT", "Default: NAME.engine.", "--output", "-o")] = None,
    data: options.OtherData = None,
    job: options.JobFile = None,
    plugins: options.Plugins = None,
    unchecked: Annotated[bool, typer.Option("--unchecked", help="Skip the accuracy check (no samples).")] = False,
    force: options.Force = False,
) -> None:
    """Build the policy's TensorRT engine with no search, and write it if it passes the accuracy check."""
    from precision_tuner.cli.console import live_progress
    from precision_tuner.cli.verdicts import build_lines

    with live_progress() as progress:
        result = precision_tuner.build(progress=progress, **job_options(context))
    print_lines(build_lines(result))
    raise typer.Exit(0 if result.path else 1)
