"""Keep each trial from its start, and recall it for the same model, data, gate, GPU and versions."""

import math
import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal, TypeVar

from pydantic import BaseModel, Field, ValidationError

from precision_tuner.accuracy.checks import Check
from precision_tuner.analysis.taps import SegmentErrors
from precision_tuner.backends.protocol import EngineLayers, Latency, Memory
from precision_tuner.formats.plan import Plan
from precision_tuner.system import cache
from precision_tuner.system.errors import MachineError, printable
from precision_tuner.system.files import Workspace, digest_of
from precision_tuner.trials.study_key import StudyKey
from precision_tuner.trials.trial import Candidate, Trial, Tried

if TYPE_CHECKING:
    from precision_tuner.trials.store import TrialStore

STUDY_FORMAT = 1
Result = TypeVar("Result")


class _Record(BaseModel):
    """A trial's user attributes."""

    plan: str
    search: str
    checks: Annotated[dict[str, Annotated[list[Check], Field(min_length=1)]], Field(min_length=1)]
    layers: EngineLayers | None
    engine: Annotated[str, Field(pattern="^[0-9a-f]{64}$")] | None
    segment_errors: SegmentErrors = {}
    memory: Memory | None = None
    latency: Latency | None = None
    gpu_was_busy: bool = False


class Study:
    """A fault of the storage ends the keeping, with a note, and not the search."""

    def __init__(self, key: StudyKey, url: str | None, files: Workspace, *, fresh: bool) -> None:
        self._key, self._files = key, files
        self.notes: list[str] = []
        self.location: str | None = None  # for optuna-dashboard
        self.is_finished = False  # whether this very search ran to its end, so that nothing more is built
        self._records: dict[str, list[tuple[int, _Record]]] = {}  # by plan
        self.earlier: list[Tried] = []  # by this very search
        self._running: dict[Plan, int] = {}  # the entries that have no result yet. Only `_thread` touches it.
        self._untimed: dict[Plan, tuple[int, str | None]] = {}  # with their entry and engine
        self._store: TrialStore | None = None
        self._connection = ExitStack()
        self._thread = ThreadPoolExecutor(1)
        digest = digest_of(STUDY_FORMAT, key.identity)
        self.name = f"{printable(key.name)[:80]}-{digest[:16]}"
        location = url or cache.path_of(digest, "db")
        is_new = not url and not os.path.exists(location)  # noqa: PTH110 (it never raises)
        self._opened = self._thread.submit(self._open, location, fresh, is_new)
        if not is_new:  # else the first builds need not wait for Optuna to load
            self._opened.result()

    def close(self) -> None:
        def prune_the_rest(store: "TrialStore") -> None:
            for entry in self._running.values():
                store.tell(entry, {}, "pruned")

        self._thread.submit(self._attempt, prune_the_rest)
        self._thread.submit(self._connection.close)
        self._thread.shutdown()

    def _open(self, location: str | Path, fresh: bool, is_new: bool) -> None:
        from precision_tuner.trials import database
        from precision_tuner.trials.store import TrialStore

        url = database.parse(location)
        self.location = database.shown(url)
        try:
            if isinstance(location, Path):
                cache.make_room_for(location)
                location.touch()
            storage = self._connection.enter_context(database.connected(url))
            self._store = TrialStore(storage, self.name, {"format": STUDY_FORMAT} | self._key.identity, fresh=fresh)
            if not is_new:
                self._read(self._store)
        except (*database.FAULTS, MachineError) as error:
            self._give_up(error)

    def _read(self, store: "TrialStore") -> None:
        for entry in store.entries():
            with suppress(ValidationError):  # such as one that was added in the dashboard
                record = _Record.model_validate(entry.attributes)
                self._records.setdefault(record.plan, []).append((entry.id, record))
                if record.search == self._key.search:
                    self.earlier.append((entry.parameters, record.plan))
        if tried := store.tried_by_finished(self._key.search):  # with those that it recalled from other searches
            self.is_finished, self.earlier = True, tried

    def _write(self, action: "Callable[[TrialStore], Result]") -> Result | None:
        self._opened.result()
        return self._thread.submit(self._attempt, action).result()

    def _attempt(self, action: "Callable[[TrialStore], Result]") -> Result | None:
        from precision_tuner.trials import database

        try:
            return action(self._store) if self._store else None
        except database.FAULTS as error:
            self._give_up(error)
            return None

    def _give_up(self, error: Exception) -> None:
        from precision_tuner.trials import database

        self.notes.append(
            f"not all trials could be kept in {self.location} ({database.reason(error)}), so another run would repeat"
            " them; repair or remove it, or choose another with --storage or PRECISION_TUNER_CACHE"
        )
        self._store = self.location = None

    def recall(self, candidate: Candidate) -> Trial | None:
        """One that still needs timing comes with its engine, or not at all."""
        if (found := self._best_record(candidate)) is None:
            return None
        entry, record = found
        trial = _trial(candidate, record)
        if self._key.is_timed and (record.latency is None or record.gpu_was_busy):
            if engine := self.engine_of(candidate):
                trial = replace(trial, built=engine, latency=None, gpu_was_busy=False)
            if record.latency is None:
                if engine is None:
                    return None
                self._untimed[trial.plan] = entry, record.engine
        return trial

    def engine_of(self, candidate: Candidate) -> Path | None:
        found = self._best_record(candidate)
        digest = found and found[1].engine
        return cache.fetch_engine(digest, self._files.new_file(".engine")) if digest else None

    def _best_record(self, candidate: Candidate) -> tuple[int, _Record] | None:
        """Of several builds, the fastest that passes. An engine that has ever failed never counts as passing."""
        records = self._records.get(candidate.plan.fingerprint(), [])
        failing = [found for found in records if not _trial(candidate, found[1]).passes()]
        wrong_engines = {record.engine for _, record in failing}

        def rank(found: tuple[int, _Record]) -> tuple[bool, float, int]:
            entry, record = found
            return record.gpu_was_busy, record.latency.median_ms if record.latency else math.inf, -entry

        passing = [found for found in records if found[1].engine not in wrong_engines]
        return min(passing or failing, key=rank, default=None)

    def ask(self, candidate: Candidate) -> None:
        """Start the trial of a candidate that is about to be built. The build does not wait for that."""

        def start(store: "TrialStore") -> None:
            self._running[candidate.plan] = self._entry(store, candidate)

        self._thread.submit(self._attempt, start)

    def _entry(self, store: "TrialStore", candidate: Candidate) -> int:
        """That of its running trial, or else a new one."""
        if candidate.plan in self._running:
            return self._running.pop(candidate.plan)
        identity = {"candidate": candidate.label, "plan": candidate.plan.fingerprint(), "search": self._key.search}
        return store.ask(candidate.parameters, identity)

    def tell(self, trial: Trial) -> None:
        """A failure to build or run is shown in the study but never recalled, since it may have been the machine's."""
        if trial.origin == "loaded" and trial.passes():
            return
        if trial.failure:
            outcome: Literal["failed", "pruned"] = "pruned" if trial.state == "stopped" else "failed"
            self._write(
                lambda store: store.tell(self._entry(store, trial.candidate), {"verdict": trial.verdict}, outcome)
            )
            return
        if trial.latency is None or trial.plan not in self._untimed:
            self._tell_accuracy(trial)
        if trial.latency is not None and (waiting := self._untimed.pop(trial.plan, None)):
            entry, engine = waiting
            timing = {"gpu_was_busy": trial.gpu_was_busy, "latency": asdict(trial.latency)}
            value = trial.latency.median_ms
            self._write(lambda store: store.tell(entry, timing, value))
            if engine and not trial.passes() and not trial.gpu_was_busy:
                cache.drop_engine(engine)

    def _tell_accuracy(self, trial: Trial) -> None:
        engine = cache.keep_engine(trial.built_engine) if trial.built_engine else None
        attributes = {"verdict": trial.verdict, "layers": trial.layers and asdict(trial.layers), "engine": engine}
        attributes |= {"memory": asdict(trial.memory)} if trial.memory else {}
        errors = {"segment_errors": trial.segment_errors} if trial.segment_errors else {}
        # The checks come last, since a record without them is never recalled.
        checks = {"checks": {case: list(map(asdict, found)) for case, found in trial.checks.items()}}

        def write(store: "TrialStore") -> None:
            entry = self._entry(store, trial.candidate)
            store.tell_accuracy(entry, attributes | errors | checks, trial.ratio())
            if self._key.is_timed:
                self._untimed[trial.plan] = entry, engine
            else:
                store.tell(entry, {}, trial.ratio())

        self._write(write)

    def finish(self, trials: Iterable[Trial]) -> None:
        tried = [(trial.candidate.parameters, trial.plan.fingerprint()) for trial in trials if not trial.failure]
        self._write(lambda store: store.finish(self._key.search, tried))


def _trial(candidate: Candidate, record: _Record) -> Trial:
    trial = Trial(candidate, origin="recalled", checks=record.checks, layers=record.layers)
    trial = replace(trial, segment_errors=record.segment_errors, memory=record.memory)
    return replace(trial, latency=record.latency, latency_under_load=record.latency, gpu_was_busy=record.gpu_was_busy)
