"""Arguments of `tune diagnose`."""

from typing import Annotated

import typer

import precision_tuner
from precision_tuner.cli.options import HELP, AsJson, Data, Source, new_app, option, print_lines

diagnose_app = new_app()


@diagnose_app.command(context_settings=HELP)
def diagnose(
    source: Source = None,
    data: Data = None,
    precision: Annotated[str, option("fp16|bf16", "Default: fp16.")] = "fp16",
    as_json: AsJson = False,
) -> None:
    """Say why a model goes wrong in plain half precision, by emulation. Exit 1 if it does."""
    from precision_tuner.report.verdict import diagnosis_json, diagnosis_lines

    result = precision_tuner.diagnose(source, precision=precision, data=data)
    print_lines(diagnosis_json(result).splitlines() if as_json else diagnosis_lines(result))
    raise typer.Exit(int(result.worst_check.ratio > 1))
