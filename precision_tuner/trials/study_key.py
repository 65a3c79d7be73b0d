"""What a study is of: everything that a trial's result depends on."""

import hashlib
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from precision_tuner.accuracy.cases import Reference
from precision_tuner.accuracy.transcripts import EncoderTranscriber
from precision_tuner.formats.job import Job
from precision_tuner.graph.load import ModelFiles
from precision_tuner.samples.labels import labels_key
from precision_tuner.system.files import digest_of, sha256
from precision_tuner.system.software import software
from precision_tuner.system.user_scripts import with_neighbours
from precision_tuner.trials.evaluator import Evaluator


@dataclass(frozen=True)
class StudyKey:
    name: str  # of the model
    identity: dict[str, Any]
    search: str  # a hash of what else decides which trials are tried
    is_timed: bool

    @classmethod
    def of(cls, job: Job, files: ModelFiles, search: str, evaluator: Evaluator, reference: Reference) -> "StudyKey":
        environment, limits = evaluator.environment, reference.gate.limits
        functions = {
            name: {"function": own.function_name, "function_sha256": sha256(*with_neighbours(own.function_file))}
            for name, own in limits.with_functions.items()
        }
        identity: dict[str, Any] = {
            "model": [files.sha256, files.weights_sha256],
            "data": _hash_of_inputs(reference),
            "gate": limits.with_outputs_changed(functions).model_dump(mode="json", exclude_none=True),
            "reference": reference.source,
            "backend": [evaluator.backend.name, environment.lowering],
            "gpu": environment.gpu,
            "versions": software() | environment.versions,
            "plugins": environment.plugins,
        } | ({"workspace": job.workspace} if job.workspace else {})
        if isinstance(transcriber := reference.transcriber, EncoderTranscriber):
            identity["decoder"] = transcriber.decoder_identity
        return cls(Path(job.model).stem, identity, search, evaluator.backend.uses_gpu)


def _hash_of_inputs(reference: Reference) -> str:
    """Of the values as they are fed, however they were stored, and of the shapes that engines are built for."""
    digest = hashlib.sha256(digest_of(asdict(reference.profile), reference.timed_case.name).encode())
    keys = set(map(labels_key, reference.gate.limits.true_labels))
    for case in reference.cases:
        labels = {key: array for key, array in case.load()[1].items() if key in keys} if keys else {}
        digest.update(repr(case.transcripts).encode() if case.transcripts else b"")
        for name, array in sorted((case.inputs | labels).items()):
            digest.update(digest_of(case.name, case.role, name, array.dtype, array.shape).encode() + array.tobytes())
    return digest.hexdigest()
