"""Write a policy as YAML that reads well in a pull request."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from precision_tuner.errors import InputError
from precision_tuner.files import staged
from precision_tuner.policy import Policy, read_policy

_LINE_WIDTH = 120


class _Dumper(yaml.SafeDumper):
    """Short collections of scalars go on one line, and a list is indented under its key."""

    def increase_indent(self, flow: bool = False, indentless: bool = False) -> None:
        super().increase_indent(flow, False)

    def represent_data(self, data: Any) -> yaml.Node:
        node = super().represent_data(data)
        if isinstance(node, yaml.CollectionNode) and len(str(data)) > _LINE_WIDTH - 20:
            node.flow_style = False
        elif isinstance(data, str) and not data.isprintable():
            node.style = '"'  # type: ignore[attr-defined]
        return node


def _dump(fields: dict[str, Any]) -> str:
    return yaml.dump(fields, Dumper=_Dumper, sort_keys=False, default_flow_style=None, width=10**6, allow_unicode=True)


def _fields(policy: Policy) -> dict[str, Any]:
    fields = policy.model_dump(exclude_none=True)
    if policy.accuracy:
        fields["accuracy"] = policy.accuracy.model_dump(exclude_defaults=True)
    return fields


def write_policy(policy: Policy, path: Path, heading: str, companions: Mapping[str, Path] | None = None) -> None:
    with staged(path, companions) as stand_in:
        stand_in.write_bytes(f"# {heading}\n{_dump(_fields(policy))}".encode())


def update_policy(policy: Policy, path: Path, heading: str, companions: Mapping[str, Path] | None = None) -> None:
    """Write only the sections that differ, so that the others keep their text and comments."""
    content, before = path.read_bytes(), read_policy(path)
    lines = content.decode(str(yaml.reader.Reader(content).encoding)).lstrip("\ufeff").splitlines(keepends=True)
    root, fields = yaml.compose("".join(lines), yaml.SafeLoader), _fields(policy)
    changed = [key for key, section in policy if section != getattr(before, key)]
    new = {key: _dump({key: fields[key]}) if key in fields else "" for key in changed}
    assert root is not None
    for key, value in reversed(root.value):
        while isinstance(value, yaml.CollectionNode) and not value.flow_style:
            value = value.value[-1][1] if isinstance(value, yaml.MappingNode) else value.value[-1]
        if key.value in new:
            lines[key.start_mark.line : value.end_mark.line + bool(value.end_mark.column)] = [new.pop(key.value)]
    body = "".join(lines[lines[0].startswith(("# DRAFT (", "# Verified with ")) :]).rstrip()
    with staged(path, companions) as stand_in:
        stand_in.write_bytes(f"# {heading}\n{body}\n{''.join(new.values())}".replace("\r\n", "\n").encode())
        with suppress(InputError):
            if read_policy(stand_in) == policy:
                return
        raise InputError(
            f"The policy passes, but {path} is laid out in a way that cannot be updated in place. Write its sections as"
            " plain `key:` blocks with no aliases or `...`, and promote it again."
        )
