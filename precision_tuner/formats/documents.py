"""Read a YAML file into a validated value, with errors that name the line and the remedy."""

from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import Annotated, Any, TypeVar

import yaml
from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError, model_validator
from pydantic_core import ErrorDetails

from precision_tuner.system.errors import InputError, suggestion
from precision_tuner.system.size_limits import DOCUMENT_BYTES, require_at_most

FORMAT = 1


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _known_keys_with_values(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        is_other_format = "format" in cls.model_fields and str(fields.get("format") or FORMAT) != str(FORMAT)
        for key in fields:
            if key not in cls.model_fields and not is_other_format:  # then the format is the problem to report
                raise _UnknownKeyError(str(key), list(cls.model_fields))
        return {key: value for key, value in fields.items() if value is not None}


class _UnknownKeyError(ValueError):
    def __init__(self, key: str, known: list[str]) -> None:
        super().__init__(f"unknown key.{suggestion(key, known)} The keys here are {', '.join(known)}")
        self.key = key


def _lowered(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def _supported_format(value: Any) -> int:
    if str(value) != str(FORMAT):
        raise ValueError(f"this release reads format {FORMAT}, not {value}. Upgrade precision-tuner")
    return FORMAT


AnyCase = BeforeValidator(_lowered)
Format = Annotated[int, BeforeValidator(_supported_format)]
Patterns = Annotated[list[str], BeforeValidator(lambda one: [one] if isinstance(one, str) else one, str | list[str])]
Document = TypeVar("Document", bound=BaseModel)


class _TextLoader(yaml.SafeLoader):
    """Leaves scalars as text for the schema to convert: YAML alone reads the shape `0x8` as the number 8."""

    yaml_implicit_resolvers = {  # noqa: RUF012
        first: [(tag, pattern) for tag, pattern in resolvers if tag.endswith((":null", ":merge"))]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value!r} is given twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


def read_document(path: Path, schema: type[Document]) -> Document:
    try:
        require_at_most(path.stat().st_size, DOCUMENT_BYTES, str(path), "bytes", "Give a job or a policy.")
        content = path.read_bytes()
        fields = yaml.load(content, _TextLoader)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        remedy = "Correct the YAML: indent with spaces, and quote values with *, { or :."
        raise InputError(f"{path}, line {line}: {error.problem}. {remedy}") from error
    except yaml.YAMLError as error:
        raise InputError(f"{path} is not a YAML text file. Save it as UTF-8.") from error
    if not isinstance(fields, dict) or not fields:
        raise InputError(f"{path} holds no `key: value` lines. Start it with `model:`.")
    try:
        return schema.model_validate(fields)
    except ValidationError as error:
        keys, problem = explain(error)
        line = _line_of(yaml.compose(content, _TextLoader), keys)
        raise InputError(f"{path}, line {line}: {'.'.join(map(str, keys))}: {problem}") from error


def explain(error: ValidationError) -> tuple[list[str | int], str]:
    """The place and the description of the first problem."""
    details: ErrorDetails = error.errors()[0]
    keys, cause = list(details["loc"]), details.get("ctx", {}).get("error")
    if isinstance(cause, _UnknownKeyError):
        keys.append(cause.key)
    if cause is not None:
        return keys, f"{cause}."
    if details["type"] == "missing":
        return keys, "this key is required. Add it."
    if details["type"] in ("model_type", "dict_type"):
        return keys, "expected `key: value` lines, indented below it."
    given = f", not {details['input']!r}" if isinstance(details["input"], str | int | float) else ""
    return keys, f"{details['msg'].replace('Input should be', 'expected')}{given}."


def _line_of(node: yaml.Node | None, keys: Sequence[str | int]) -> int:
    line = 0
    for key in keys:
        if isinstance(node, yaml.MappingNode) and (entry := next((e for e in node.value if e[0].value == key), None)):
            line, node = entry[0].start_mark.line, entry[1]
        elif isinstance(node, yaml.SequenceNode) and isinstance(key, int) and key < len(node.value):
            node = node.value[key]
            line = node.start_mark.line
    return line + 1
