"""Where a policy and its engine go, and whether what is there may be replaced."""

import os
from contextlib import suppress
from pathlib import Path

from precision_tuner.formats.locations import is_on_hub, resolve_source
from precision_tuner.formats.policy import Policy, read_policy
from precision_tuner.graph.load import ModelFiles
from precision_tuner.system import cache
from precision_tuner.system.destinations import Destination, identity
from precision_tuner.system.errors import InputError
from precision_tuner.system.files import located, sha256


def engine_path(policy: Path) -> Path:
    """No two policies share one, and none is a name that users give their own engines."""
    return policy.with_name(f"{policy.stem if policy.name.endswith('.policy.yaml') else policy.name}.engine")


def interrupted_path(policy: Path) -> Path:
    return policy.with_name(f"{policy.stem.removesuffix('.policy')}.interrupted.policy.yaml")


def relative_to_policy(path: Path, policy: Path) -> str:
    return Path(os.path.relpath(located(path), policy.parent.resolve())).as_posix()


def location_in_policy(location: str, policy: Path) -> str:
    return location if is_on_hub(location) else relative_to_policy(Path(location), policy)


def policy_home(path: Path) -> Path:
    """The name from which a policy's relative paths hold: the file that a link leads to, or else the link itself."""
    with suppress(InputError, RuntimeError):
        if path.is_symlink():
            model, target = read_policy(path).model.path, path.resolve()
            return target if is_on_hub(model) or Path(resolve_source(model, target.parent)).exists() else path
    return path


def is_for(policy: Policy, path: Path, model: str, files: ModelFiles) -> bool:
    """Whether the policy at `path` is for this model, which may have been retrained or moved."""
    is_same = (policy.model.sha256, policy.model.weights_sha256) == (files.sha256, files.weights_sha256)
    return is_same or identity(Path(resolve_source(policy.model.path, path.parent))) == identity(Path(model))


def engine_destination(policy: Path) -> Destination:
    """Ours if the policy records it, or if a search measured it and was ended before it wrote the policy."""

    def is_ours(engine: Path) -> bool:
        digest = sha256(engine)
        with suppress(InputError):
            if (evidence := read_policy(policy).evidence) and evidence.engine and evidence.engine.sha256 == digest:
                return True
        return cache.path_of(digest, "engine").exists()

    return Destination.recognised("-o", engine_path(policy), is_ours, f"the engine that {policy.name} records")
