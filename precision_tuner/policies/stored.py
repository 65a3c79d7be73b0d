"""A stored policy with its model, as `build`, `export` and `verify` start from."""

import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from precision_tuner.backends.protocol import BuilderSettings
from precision_tuner.formats.job import Job, Shape
from precision_tuner.formats.locations import resolve_source
from precision_tuner.formats.plan import Plan
from precision_tuner.formats.policy import Evidence, Policy, read_policy
from precision_tuner.graph.load import ModelFiles, load_model
from precision_tuner.graph.model import Model
from precision_tuner.graph.source import fetch
from precision_tuner.policies.paths import policy_home
from precision_tuner.policies.rules import resolve_rules, selections
from precision_tuner.samples.shapes import Profile, stated_sizes
from precision_tuner.system.errors import InputError
from precision_tuner.system.files import sha256

PluginPaths = Sequence[str | Path] | str | Path | None


@dataclass(frozen=True)
class StoredPolicy:
    path: Path
    document: Policy
    source: Path  # the model's file
    model: Model
    files: ModelFiles

    @classmethod
    def open(cls, policy: str | Path, folder: Path) -> "StoredPolicy":
        """`folder` takes the working files."""
        if not isinstance(policy, str | os.PathLike):
            raise InputError(f"Give the path of a policy file, not a {type(policy).__name__}.")
        path = policy_home(Path(policy))
        if path.suffix.lower() == ".onnx":
            raise InputError(f"{path} is a model. Run `tune` on it first, and give the policy that it writes.")
        document = read_policy(path)
        source = fetch(resolve_source(document.model.path, path.parent), f"Correct `model.path` in {path}.")
        return cls(path, document, source, *load_model(source, folder))

    @property
    def evidence(self) -> Evidence:
        return self.document.evidence or Evidence(status="synthetic")

    @cached_property
    def plan(self) -> Plan:
        return resolve_rules(self.document.precision, self.model)

    @property
    def model_change(self) -> str | None:
        recorded, files = self.document.model, self.files
        if (files.sha256, files.weights_sha256) == (recorded.sha256, recorded.weights_sha256):
            return None
        if recorded.graph is None:
            return "the model's file has changed"
        if recorded.graph == self.model.fingerprint:
            return "the model's file has changed, but its graph is the same, as after retraining"
        return "the model's graph has changed, so the rules may miss new nodes"

    def rule_changes(self) -> Iterator[str]:
        """A new export may rename every node and still leave each rule with the same operations, or the reverse."""
        evidence, now = self.evidence, selections(self.document.precision, self.model)
        moved = [first for first, digest in (evidence.selections or {}).items() if now.get(first, digest) != digest]
        yield from (f"the rule that starts with {first!r} now selects other operations" for first in moved)
        is_renamed = evidence.selections and self.model_change and evidence.policy_sha256 == self.document.digest
        if evidence.plan not in (None, self.plan.fingerprint()) and not is_renamed:
            yield "the rules were edited, or now select other nodes"

    def require_same_model(self) -> None:
        if self.model_change:
            raise InputError(
                f"{self.source} has changed since {self.path} was made. Check the policy against it with"
                " `tune verify --promote`, tune it again, or restore the model."
            )

    @property
    def stated_profile(self) -> Profile:
        return recorded_profile(self.document, self.path, self.model)

    @property
    def dynamic_profile(self) -> Profile:
        """For the inputs whose shapes vary, which a build without samples must be told."""
        profile, inputs = self.stated_profile, self.model.inputs
        dynamic = [name for name, spec in inputs.items() if any(isinstance(dim, str) for dim in spec.dims)]
        if missing := [name for name in dynamic if name not in profile.opt]:
            raise InputError(
                f"{self.path} records no shapes for the dynamic input {missing[0]!r}. Add its min, opt and max under"
                " evidence.shapes, or tune again."
            )
        for part, shapes in profile.parts().items():
            stated_sizes(inputs, shapes, part)
        if missing := [name for name, spec in inputs.items() if spec.holds_shape and name not in profile.values]:
            raise InputError(f"{self.path} records no values for the shape input {missing[0]!r}. Tune again.")
        return profile.where(lambda name, _: name in dynamic)

    def plugins_from(self, given: PluginPaths) -> tuple[Path, ...]:
        """Those that the user names."""
        if (names := self.evidence.plugins) and not given:
            raise InputError(
                f"{self.path} was made with the plugins in {', '.join(names)}, and a policy never loads code. Give"
                " them with --plugins."
            )
        return tuple(map(Path, [given] if isinstance(given, str | os.PathLike) else given or ()))

    def builder_settings(self, plugins: tuple[Path, ...]) -> BuilderSettings:
        return BuilderSettings(plugins, self.evidence.lowering, self.evidence.workspace_bytes)

    def beside(self, suffix: str) -> Path:
        return self.path.with_name(self.path.stem.removesuffix(".policy") + suffix)

    @property
    def measured_engine(self) -> Path | None:
        return self.path.parent / self.evidence.engine.path if self.evidence.engine else None

    @property
    def has_its_engine(self) -> bool:
        """Whether the file beside it is the engine that was measured."""
        file, recorded = self.measured_engine, self.evidence.engine
        return bool(file and recorded and file.is_file() and sha256(file) == recorded.sha256)

    @property
    def recorded_job(self) -> Job:
        return recorded_job(self.document, self.path)


def recorded_job(policy: Policy, path: Path) -> Job:
    """With the files that the policy was tuned from, and how its data became samples."""
    fields: dict[str, Any] = {"model": resolve_source(policy.model.path, path.parent)}
    if data := policy.evidence and policy.evidence.data:
        places, paths = (
            {"preprocessor": data.preprocessor, "decoder": data.decoder},
            {"data": data.path, "encoder": data.encoder},
        )
        fields |= {key: resolve_source(place, path.parent) for key, place in places.items() if place}
        fields |= {key: path.parent / one for key, one in paths.items() if one} | {"column": data.column}
    return Job.model_construct(**fields)


def recorded_profile(policy: Policy, path: Path, model: Model) -> Profile:
    """The shapes of the inputs that the model still has."""
    evidence = policy.evidence or Evidence(status="synthetic")
    recorded = {name: parts for name, parts in (evidence.shapes or {}).items() if name in model.inputs}
    values = {
        name: (tuple(ends.min), tuple(ends.opt), tuple(ends.max))
        for name, ends in (evidence.shape_values or {}).items()
        if name in model.inputs and model.inputs[name].holds_shape
        if {len(ends.min), len(ends.opt), len(ends.max)} == {math.prod(map(int, model.inputs[name].dims))}
    }
    try:
        parse = TypeAdapter(Shape).validate_python
        low, usual, high = ({name: parse(recorded[name][part]) for name in recorded} for part in ("min", "opt", "max"))
        return Profile(low, usual, high, values, tuple(evidence.unequal_dimensions or ()))
    except (KeyError, ValidationError) as error:
        raise InputError(f"{path}: evidence.shapes needs each input's min, opt and max, like 1x3x224x224.") from error
