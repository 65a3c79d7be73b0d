"""Where a policy and its engine go, and whether what is there may be replaced."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from precision_tuner import cache
from precision_tuner.destinations import Destination, identity
from precision_tuner.errors import InputError
from precision_tuner.files import located, sha256
from precision_tuner.graph.source import is_on_hub, resolve_source
from precision_tuner.policy import Policy, read_policy


def engine_path(policy: Path) -> Path:
    """No two policies share one, and none is a name that users give their own engines."""
    return policy.with_name(f"{policy.stem if policy.name.endswith('.policy.yaml') else policy.name}.engine")


def interrupted_path(policy: Path) -> Path:
    return policy.with_name(f"{policy.stem.removesuffix('.policy')}.interrupted.policy.yaml")


def relative_to_policy(path: Path, policy: Path) -> str:
    return Path(os.path.relpath(located(path), policy.parent.resolve())).as_posix()


def policy_home(path: Path) -> Path:
    """The name from which a policy's relative paths hold: a link itself, or the file that it leads to."""
    with suppress(InputError, RuntimeError):
        if path.is_symlink() and not is_on_hub(model := read_policy(path).model.path):
            homes: Iterable[Path] = (path, path.resolve())
            return next((home for home in homes if Path(resolve_source(model, home.parent)).exists()), path)
    return path


def is_for(policy: Policy, path: Path, model: str, model_sha256: str) -> bool:
    """Whether the policy at `path` is for this model, which may have been retrained or moved."""
    owner = resolve_source(policy.model.path, path.parent)
    return policy.model.sha256 == model_sha256 or identity(Path(owner)) == identity(Path(model))


def engine_destination(policy: Path) -> Destination:
    """Ours if the policy records it, or if a search measured it and was ended before it wrote the policy."""

    def is_ours(engine: Path) -> bool:
        digest = sha256(engine)
        with suppress(InputError):
            if (evidence := read_policy(policy).evidence) and evidence.engine and evidence.engine.sha256 == digest:
                return True
        return cache.path_of(digest, "engine").exists()

    return Destination.recognised("-o", engine_path(policy), is_ours, f"the engine that {policy.name} records")
