"""Arguments of `tune schema`."""

import json
from typing import Annotated

import typer

from precision_tuner.system.errors import InputError


def schema(kind: Annotated[str, typer.Argument(metavar="job|policy")]) -> None:
    """Print the JSON Schema of a job or policy file, for editors and linters."""
    from precision_tuner.formats.job import Job
    from precision_tuner.formats.policy import Policy

    if kind not in ("job", "policy"):
        raise InputError(f"Expected job or policy, not {kind!r}.")
    fields = (Job if kind == "job" else Policy).model_json_schema()
    print(json.dumps({"$schema": "https://json-schema.org/draft/2020-12/schema", **fields}, indent=2))
