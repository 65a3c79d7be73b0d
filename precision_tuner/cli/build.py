"""Arguments of `tune build`."""

from typing import Annotated

import typer

import precision_tuner
from precision_tuner.cli.options import (
    HELP,
    Force,
    JobFile,
    OtherData,
    Plugins,
    PolicyFile,
    job_options,
    new_app,
    option,
    print_lines,
)

build_app = new_app()


@build_app.command(context_settings=HELP)
def build(
    context: typer.Context,
    policy: PolicyFile,
    output: Annotated[str | None, option("OUT", "Default: NAME.engine.", "--output", "-o")] = None,
    data: OtherData = None,
    job: JobFile = None,
    plugins: Plugins = None,
    unchecked: Annotated[bool, typer.Option("--unchecked", help="Skip the gate, where there are no samples.")] = False,
    force: Force = False,
) -> None:
    """Build the policy's TensorRT engine with no search, and write it if it passes the gate."""
    from precision_tuner.cli.console import live_progress
    from precision_tuner.cli.verdicts import build_lines

    with live_progress() as progress:
        result = precision_tuner.build(progress=progress, **job_options(context))
    print_lines(build_lines(result))
    raise typer.Exit(0 if result.path else 1)
