"""The job: what to tune, on which data, toward which goals."""

import os
import re
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, ByteSize, Field, PositiveInt, TypeAdapter, ValidationError

from precision_tuner.formats.documents import FORMAT, AnyCase, Format, Patterns, Section, read_document
from precision_tuner.formats.limits import Limits
from precision_tuner.formats.locations import is_on_hub
from precision_tuner.formats.precisions import BYTE_TYPES, HALF_PRECISIONS, PRECISIONS, ByteType, Precision
from precision_tuner.system.errors import InputError
from precision_tuner.system.files import written_in

EXPORT_SUFFIXES = (".typed.onnx", ".ort-engine.onnx")
DEFAULT_JOB_FILES = ("tune.yaml", "tune.yml")
ObjectiveName = Literal["accurate", "fastest", "smallest"]
TaskName = Literal[
    "classification", "embedding", "retrieval", "reranking", "speech", "generation", "detection", "segmentation"
]
LoweringName = Literal["typed-graph", "builder-constraints"]
BUILD_SECONDS = 30 * 60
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


def _bytes(value: Any) -> int:
    with suppress(ValidationError):
        if (text := str(value).strip()).lower().endswith("b") and (size := TypeAdapter(ByteSize).validate_python(text)):
            return int(size)
    raise ValueError(f"{str(value)!r} is not a positive size. Write it like 800MB or 2GiB")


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
    if isinstance(_not_empty(value), str) and value.endswith(("/", os.sep)):
        raise ValueError(f"{value} is a folder. Add a file name, such as {value}model.policy.yaml")
    return value


def _not_empty(value: Any) -> Any:
    if isinstance(value, str) and not value.strip():
        raise ValueError("it is empty. Give a path, or leave the key out")
    return value


def _location(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else _not_empty(value)


def _one_or_more(value: Any) -> Any:
    return [value] if isinstance(value, str | os.PathLike) else value


def _listed(value: Any) -> Any:
    return value.split(",") if isinstance(value, str) else value


Milliseconds = Annotated[float, BeforeValidator(lambda value: round(1000 * _seconds(value, "5ms or 800us"), 9), str)]
Seconds = Annotated[float, Field(le=30 * 86400), BeforeValidator(lambda value: _seconds(value, "90s, 20m or 2h"), str)]
Bytes = Annotated[int, Field(lt=2**63), BeforeValidator(_bytes, str)]
Shape = Annotated[tuple[Annotated[int, Field(ge=0)], ...], BeforeValidator(_shape, str | int | list[int])]
Shapes = Annotated[dict[str, Shape], BeforeValidator(_shapes, str | dict[str, Shape])]
Paths = Annotated[tuple[Path, ...], BeforeValidator(_one_or_more, str | list[str])]
RequestedPrecision = Annotated[Literal["fp32", "tf32", "fp16", "bf16", "int8", "fp8", "best"], AnyCase]
_Listed = BeforeValidator(_listed, str | list[RequestedPrecision])


class Job(Section):
    format: Format = FORMAT
    model: Annotated[str, Field(min_length=1)]
    data: Annotated[Path, BeforeValidator(_not_empty)] | None = None
    preprocessor: Annotated[str, BeforeValidator(_location)] | None = None
    column: str | None = None
    decoder: Annotated[str, BeforeValidator(_location)] | None = None  # a model or a job
    encoder: Annotated[Path, BeforeValidator(_not_empty)] | None = None  # a policy
    task: Annotated[TaskName, AnyCase] | None = None
    output: Annotated[Path, BeforeValidator(_file_name)] | None = None
    target_latency: Milliseconds | None = None
    latency_statistic: Annotated[Literal["median", "p99"], AnyCase] = "median"
    max_memory: Bytes | None = None
    objective: Annotated[ObjectiveName, AnyCase] | None = None
    precisions: Annotated[tuple[RequestedPrecision, ...], Field(min_length=1), _Listed] = (
        "fp32", "tf32", "fp16", "bf16",
    )  # fmt: skip
    backend: Annotated[Literal["tensorrt", "onnxruntime", "emulate"], AnyCase] | None = None
    lowering: Annotated[LoweringName, AnyCase] | None = None
    workspace: Bytes | None = None
    plugins: Paths = ()
    min_shapes: Shapes = {}  # noqa: RUF012
    opt_shapes: Shapes = {}  # noqa: RUF012
    max_shapes: Shapes = {}  # noqa: RUF012
    accuracy: Limits = Limits()
    half_io: bool | None = None
    drop_ignored: bool | None = None
    always_fp32: Patterns = []  # noqa: RUF012
    never_int8: Patterns = []  # noqa: RUF012
    start_from: Annotated[Path, BeforeValidator(_not_empty)] | None = None
    report: Annotated[Path, BeforeValidator(_file_name)] | None = None
    baselines: bool = False
    time_limit: Seconds | None = None
    build_time_limit: Seconds = BUILD_SECONDS
    max_trials: PositiveInt = 24
    workers: PositiveInt | None = None

    @property
    def float_precisions(self) -> list[Precision]:
        """`best` brings both half precisions with it, and a byte type brings fp16 for the other layers."""
        implied = HALF_PRECISIONS if "best" in self.precisions else ("fp16",) * bool(self.byte_types)
        return [name for name in PRECISIONS if name in (*self.precisions, *implied)]

    @property
    def byte_types(self) -> list[ByteType]:
        return [name for name in BYTE_TYPES if name in self.precisions or "best" in self.precisions]

    @property
    def without_memory_goals(self) -> "Job":
        objective = None if self.objective == "smallest" else self.objective
        return self.model_copy(update={"max_memory": None, "objective": objective})

    @property
    def policy_path(self) -> Path:
        model = Path(self.model)
        return self.output or policy_beside(Path(model.name) if is_on_hub(self.model) else model)

    def relocated(self, move: Callable[[Path], Path]) -> "Job":
        """With each of its paths moved."""
        moved: dict[str, Any] = {key: move(path) for key, path in self if isinstance(path, Path)}
        locations = {"model": self.model, "preprocessor": self.preprocessor, "decoder": self.decoder}
        moved |= {key: str(move(Path(one))) for key, one in locations.items() if one and not is_on_hub(one)}
        if self.plugins:
            moved["plugins"] = tuple(map(move, self.plugins))
        if functions := self.accuracy.with_functions:
            names = {name: f"{move(own.function_file)}:{own.function_name}" for name, own in functions.items()}
            moved["accuracy"] = self.accuracy.with_outputs_changed({name: {"function": names[name]} for name in names})
        return self.model_copy(update=moved)


def read_job(path: Path) -> Job:
    job = read_document(path, Job).relocated(partial(path_in_job, path.parent))
    return job.model_copy(update={"output": job.output or policy_beside(path)})


def path_in_job(folder: Path, path: str | Path) -> Path:
    """The job file lies in `folder`, and may have been written on Windows."""
    return written_in(folder, str(path).replace("\\", "/"))


def is_job_file(name: str) -> bool:
    return name.lower().endswith((".yaml", ".yml"))


def policy_beside(path: Path) -> Path:
    return path.parent / f"{path.stem}.policy.yaml"


def only_job_here() -> Path:
    if jobs := list(filter(Path.is_file, map(Path, DEFAULT_JOB_FILES))):
        if jobs[1:]:
            raise InputError(f"This folder has both {' and '.join(DEFAULT_JOB_FILES)}. Name one, or remove the other.")
        return jobs[0]
    models = sorted(path for path in Path().glob("*.onnx") if not path.name.endswith(EXPORT_SUFFIXES))
    if len(models) != 1:
        found = f"several models ({', '.join(map(str, models))})" if models else "no .onnx file"
        raise InputError(f"This folder has no {DEFAULT_JOB_FILES[0]} and {found}. Name one: `tune MODEL.onnx`.")
    return models[0]
