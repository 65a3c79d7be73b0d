"""The job: what to tune, on which data, toward which goals."""

import os
import re
from datetime import timedelta
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, PositiveFloat, PositiveInt, ValidationError

from precision_tuner.documents import FORMAT, AnyCase, Format, Section, explain, read_document
from precision_tuner.errors import InputError
from precision_tuner.graph.source import is_on_hub, resolve_source

DEFAULT_JOB_FILE = "tune.yaml"
_SECONDS = {"us": 1e-6, "µs": 1e-6, "μs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "min": 60, "h": 3600}
_DURATION = re.compile(r"((?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?)\s*(\D*)")
_DIMENSIONS = re.compile(r"\d+(\s*x\s*\d+)*")


def _seconds(value: Any, examples: str) -> float:
    text = f"{value.total_seconds()}s" if isinstance(value, timedelta) else str(value).strip()
    match = _DURATION.fullmatch(text.lower())
    if match and not match[2]:
        raise ValueError(f"{text} has no unit. Write it like {examples}")
    if not match or match[2] not in _SECONDS or float(match[1]) == 0:
        raise ValueError(f"{text!r} is not a positive time. Write it like {examples}")
    return float(match[1]) * _SECONDS[match[2]]


def _shape(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    text = value.strip().lower()
    if text != "scalar" and not _DIMENSIONS.fullmatch(text):
        raise ValueError(f"{value!r} is not a shape. Write it like 1x3x224x224")
    return re.findall(r"\d+", text)


def _shapes(value: Any) -> Any:
    """Accepts trtexec's `a:1x3,b:1x4` as well as a mapping."""
    if not isinstance(value, str):
        return value
    entries = [entry.strip().rpartition(":") for entry in value.split(",")]
    if not all(name for name, _, _ in entries):
        raise ValueError(f"{value!r} lacks an input's name. Write it like input_ids:1x128,attention_mask:1x128")
    return {name.strip("'"): shape for name, _, shape in entries}


def _file_name(value: Any) -> Any:
    if isinstance(value, str) and value.endswith(("/", os.sep)):
        raise ValueError(f"{value} is a folder. Add a file name, such as {value}model.policy.yaml")
    return value


def _listed(value: Any) -> Any:
    return value.split(",") if isinstance(value, str) else value


Milliseconds = Annotated[float, BeforeValidator(lambda value: round(1000 * _seconds(value, "5ms or 800us"), 9))]
Seconds = Annotated[float, BeforeValidator(lambda value: _seconds(value, "90s, 20m or 2h")), Field(le=30 * 86400)]
Shape = Annotated[tuple[Annotated[int, Field(ge=0)], ...], BeforeValidator(_shape)]
Shapes = Annotated[dict[str, Shape], BeforeValidator(_shapes)]
RequestedPrecision = Annotated[Literal["fp32", "tf32", "fp16", "bf16", "best"], AnyCase]


class OutputLimits(Section):
    top1_agreement: Annotated[float, Field(gt=0, le=1)]


class Limits(Section):
    tensor_error: PositiveFloat = 0.01
    row_error: PositiveFloat = 0.15
    expect_nan: bool = False
    outputs: dict[str, OutputLimits] = {}  # noqa: RUF012


class Job(Section):
    format: Format = FORMAT
    model: Annotated[str, Field(min_length=1)]
    data: Path | None = None
    output: Annotated[Path, BeforeValidator(_file_name)] | None = None
    target_latency: Milliseconds | None = None
    latency_statistic: Annotated[Literal["median", "p99"], AnyCase] = "median"
    objective: Annotated[Literal["accurate", "fastest"], AnyCase] | None = None
    precisions: Annotated[tuple[RequestedPrecision, ...], BeforeValidator(_listed), Field(min_length=1)] = (
        "fp32", "tf32", "fp16", "bf16",
    )  # fmt: skip
    backend: Annotated[Literal["tensorrt", "onnxruntime", "emulate"], AnyCase] | None = None
    min_shapes: Shapes = {}  # noqa: RUF012
    opt_shapes: Shapes = {}  # noqa: RUF012
    max_shapes: Shapes = {}  # noqa: RUF012
    accuracy: Limits = Limits()
    time_limit: Seconds | None = None
    build_time_limit: Seconds = 30 * 60
    max_trials: PositiveInt = 24
    workers: PositiveInt | None = None

    @property
    def policy_path(self) -> Path:
        model = Path(self.model)
        return self.output or _policy_beside(Path(model.name) if is_on_hub(self.model) else model)


def load_job(source: str | Path | None, options: dict[str, Any]) -> Job:
    """The job for a model, a job file or the current folder, with `options` overriding it."""
    if not isinstance(source, str | os.PathLike | None):
        raise InputError(f"Give tune the path of a model or job file, not a {type(source).__name__}. Save it first.")
    source = os.fspath(source or _only_job_here())
    if source.endswith(".policy.yaml"):
        raise InputError(f"{source} is a policy, not a job. Use `tune export {source}`, or tune its model.")
    job = _read_job(Path(source)) if source.lower().endswith((".yaml", ".yml")) else Job(model=source)
    try:
        overrides = Job.model_validate({"model": job.model} | options)
    except ValidationError as error:
        keys, problem = explain(error)
        raise InputError(f"--{str(keys[0]).replace('_', '-')}: {problem}") from error
    return job.model_copy(update={key: getattr(overrides, key) for key in overrides.model_fields_set})


def _read_job(path: Path) -> Job:
    job, base = read_document(path, Job), path.parent
    paths = {
        "model": resolve_source(job.model, base),
        "data": job.data and base / job.data.expanduser(),
        "output": base / job.output.expanduser() if job.output else _policy_beside(path),
    }
    return job.model_copy(update=paths)


def _policy_beside(path: Path) -> Path:
    return path.parent / f"{path.stem}.policy.yaml"


def _only_job_here() -> Path:
    if Path(DEFAULT_JOB_FILE).is_file():
        return Path(DEFAULT_JOB_FILE)
    models = sorted(path for path in Path().glob("*.onnx") if not path.name.endswith(".typed.onnx"))
    if len(models) != 1:
        found = f"several models ({', '.join(map(str, models))})" if models else "no .onnx file"
        raise InputError(f"This folder has no {DEFAULT_JOB_FILE} and {found}. Name one: `tune MODEL.onnx`.")
    return models[0]
