"""`tune diagnose`: why a model's engine goes wrong."""

from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from precision_tuner.accuracy.cases import Reference
from precision_tuner.accuracy.checks import Check
from precision_tuner.backends.emulate import EmulateBackend
from precision_tuner.backends.machine import parallel_builds
from precision_tuner.backends.protocol import Environment
from precision_tuner.backends.select import select_backend, take_own_backend
from precision_tuner.commands.bench import Bench
from precision_tuner.commands.inputs import data_and_code
from precision_tuner.commands.outputs import require_free
from precision_tuner.commands.settings import load_job, over_task, require_values, stated_profile
from precision_tuner.diagnosis.cause import Cause
from precision_tuner.diagnosis.narrow import Part
from precision_tuner.formats.plan import Plan
from precision_tuner.formats.precisions import HALF_PRECISIONS, PRECISIONS, Precision
from precision_tuner.graph.load import load_model
from precision_tuner.graph.loops import open_ended_loops
from precision_tuner.graph.save import save_model
from precision_tuner.graph.source import fetch
from precision_tuner.lowering.operators import half_on_request
from precision_tuner.reports.shareable import shareable_destination, write_shareable
from precision_tuner.samples.probes import make_probes
from precision_tuner.system.destinations import Destination
from precision_tuner.system.errors import InputError, MachineError
from precision_tuner.system.files import staged, working_folder
from precision_tuner.system.interrupts import safe_interrupts
from precision_tuner.trials.clock import Clock
from precision_tuner.trials.evaluator import Evaluator, Progress
from precision_tuner.trials.trial import Candidate, Trial

_RUNS = 5  # of each case, to catch an answer that changes


@dataclass(frozen=True)
class Diagnosis:
    precision: Precision
    worst_case: str | None  # among the samples and the range ends; None if that engine did not run
    worst_check: Check | None
    findings: list[Cause]  # those that only a probe shows come last
    on_real_data: bool
    backend: str
    gpu: str | None  # None under emulation, which is optimistic
    notes: list[str]
    written: list[Path]

    @property
    def passes_on_samples(self) -> bool:
        is_right = self.worst_check is not None and self.worst_check.passes
        return is_right and all(cause.probe for cause in self.findings)


@safe_interrupts
def diagnose(
    source: str | Path | None = None,
    *,
    precision: str = "fp16",
    share: str | Path | None = None,
    subgraph: str | Path | None = None,
    force: bool = False,
    progress: Progress = lambda _: None,
    **options: Any,
) -> Diagnosis:
    """Explain each fault of a model, or a job's model, in plain `precision`. A GPU also tries TF32 and true fp32.

    `options` are keys of the job file. `share` takes a report without names, weights or data, and `subgraph` the
    smallest part of the model that an engine gets wrong.
    """
    asked = next((name for name in PRECISIONS if name == precision.lower()), None)
    if asked is None:
        raise InputError(f"--precision: expected fp16, bf16, tf32 or fp32, not {precision!r}.")
    own_backend = take_own_backend(options)
    job = load_job(source, options).model_copy(update={"target_latency": None}).without_memory_goals
    require_values(share=share, subgraph=subgraph)
    backend = select_backend(job, own_backend)
    if asked == "fp32" and not backend.uses_gpu:
        raise MachineError("Only an engine can be wrong in true fp32. Run this on a GPU, with a back end that uses it.")
    with ExitStack() as cleanup:
        model, files = load_model(model_file := fetch(job.model), cleanup.enter_context(working_folder()))
        inputs = [model_file, *files.weight_files, *data_and_code(job)]
        require_free(_destinations(share, subgraph), inputs, force=force)
        job = over_task(job, model)
        bench = Bench(job, model, stated_profile(job, model), backend, progress)
        samples, evaluator = bench.samples, None
        if backend.uses_gpu:
            workers = job.workers or min(3, parallel_builds(model.weight_bytes))
            evaluator = cleanup.enter_context(bench.workers(Clock(job.build_time_limit, job.time_limit), workers))
            evaluator.pool.start(workers)
        reference = bench.reference
        probes = make_probes(model, next(iter(samples.by_name.values())), job.accuracy.waive)
        if evaluator:
            environment, trials = evaluator.environment, _built(evaluator, reference, asked)
        else:  # in this process, where the explanation uses the same session
            progress(f"emulating {asked}")
            plain = Candidate(asked, Plan(asked, also_half=half_on_request(model)))
            checks = reference.score(bench.emulator.runner(plain.plan).run)
            environment, trials = EmulateBackend().start(), [Trial(plain, checks=checks)]
        explanation, cautions = bench.explain(trials, evaluator), bench.cautions(trials[-1].plan)
        written = _save_part(explanation.part, Path(subgraph)) if subgraph and explanation.part else []
        if share:
            write_shareable(Path(share), model, reference, environment, trials, explanation.causes)
            written.append(Path(share))
    real = [case.name for case in reference.cases if case.role != "probe"]
    case, check = (None, None) if trials[-1].failure else trials[-1].worst_case(real)
    notes = [*samples.notes, *_notes(environment, reference, trials, real, list(probes)), *cautions]
    notes += [
        f"floats decide when loop {name} ends, so rounding may keep it running; emulation left it in fp32"
        for name in sorted(open_ended_loops(model))
    ]
    is_an_export = any(one.key.startswith("precision_tuner") for one in model.proto.metadata_props)
    if explanation.causes and (job.always_fp32 or is_an_export):
        notes.append(f"plain {asked} ignores pins and Casts, so check a fix with `tune verify`")
    notes += ["no fault was narrowed to a subgraph, so none was written"] * bool(subgraph and not explanation.part)
    causes = explanation.causes
    return Diagnosis(asked, case, check, causes, bool(bench.data), backend.name, environment.gpu, notes, written)


def _destinations(share: str | Path | None, subgraph: str | Path | None) -> list[Destination]:
    found = [shareable_destination(Path(share))] if share else []
    if subgraph:
        parts = [(Path(subgraph), ".onnx"), (Path(subgraph).with_suffix(".npz"), ".npz")]
        found += [Destination("--subgraph", path, lambda _: "exists, and may be yours", end) for path, end in parts]
    return found


def _built(evaluator: Evaluator, reference: Reference, asked: Precision) -> list[Trial]:
    """The widest first, and the one asked for last."""
    lacks = evaluator.environment.lacks
    if asked in lacks:
        raise MachineError(f"--precision {asked}: {lacks[asked]}. Pass `--backend emulate` to emulate it.")
    evaluator.runs = _RUNS
    gaps = evaluator.nodes_without_kernel(asked) if asked in HALF_PRECISIONS else frozenset()
    for name in PRECISIONS[: min(2, PRECISIONS.index(asked))]:
        if name not in lacks:
            evaluator.submit(Candidate(name, Plan(name)), reference)
    evaluator.submit(Candidate(asked, Plan(asked, gaps, also_half=half_on_request(evaluator.model))), reference)
    trials = evaluator.collect(None)
    if all(trial.state == "refused" for trial in trials):
        raise InputError(trials[0].failure)
    if stopped := [trial for trial in trials if trial.failure and evaluator.clock.expired]:
        raise MachineError(f"The {stopped[0].candidate.label} engine was not built in time. Raise --time-limit.")
    return trials


def _notes(
    environment: Environment, reference: Reference, trials: list[Trial], real: list[str], probes: list[str]
) -> list[str]:
    notes = [f"the {trial.candidate.label} engine passes" for trial in trials[:-1] if trial.passes(real)]
    answered = {case.name for case in reference.cases}
    notes += [f"{name} was left out: even fp32 has no finite answer to it" for name in probes if name not in answered]
    if reference.plugin_free:
        notes.append(f"ONNX Runtime cannot run the model, so the reference is {reference.source}")
    if environment.gpu is None:
        notes.append("emulation is optimistic and builds no engine, so run this on a GPU as well")
    return notes


def _save_part(part: Part, path: Path) -> list[Path]:
    save_model(part.model, path, {})
    with staged(path.with_suffix(".npz")) as stand_in:
        np.savez(stand_in, **part.inputs)  # type: ignore[arg-type]
    return [path, path.with_suffix(".npz")]
