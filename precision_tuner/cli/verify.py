"""Arguments of `tune verify`."""

from typing import Annotated

import typer

import precision_tuner
from precision_tuner.cli import options
from precision_tuner.cli.options import job_options, option, print_lines


def verify(
    context: typer.Context,
    policy: options.PolicyFile,
    backend: Annotated[str | None, option("NAME", "tensorrt, onnxruntime or emulate. Default: as tuned.")] = None,
    engine: Annotated[list[str] | None, option("FILE", "Check this engine instead of building one.")] = None,
    data: options.OtherData = None,
    job: options.JobFile = None,
    plugins: options.Plugins = None,
    latency_tolerance: Annotated[float, option("PERCENT", "How much slower it may be. Default: 10.")] = 10,
    atol: options.Atol = None,
    rtol: options.Rtol = None,
    promote: Annotated[bool, typer.Option("--promote", help="Record a pass as the policy's evidence.")] = False,
    as_json: options.AsJson = False,
    junit: Annotated[str | None, option("FILE.xml", "Also write the result for a CI system.")] = None,
    force: options.Force = False,
) -> None:
    """Check that a policy still holds. Exit 1 if it is inaccurate, misses its target or has become slower."""
    from precision_tuner.cli.console import live_progress
    from precision_tuner.reports.verification import verify_json, verify_lines

    with live_progress() as progress:
        result = precision_tuner.verify(progress=progress, **job_options(context, "as_json"))
    print_lines(verify_json(result).splitlines() if as_json else verify_lines(result))
    raise typer.Exit(0 if result.passed else 1)
