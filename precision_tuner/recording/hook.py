"""What runs inside the recorded program, as its `sitecustomize`.

That program has its own Python, so this file stands alone: it needs only Python 3.8, and NumPy once ONNX Runtime is
loaded. Each model gets a folder in the spool, and each kept call an `.npz` file with a `.json` file of its features.
"""

from __future__ import annotations

import ctypes
import hashlib
import importlib.machinery
import importlib.util
import json
import os
import signal
import sys
import threading
import time
import traceback
import zipfile
from collections import Counter
from contextlib import contextmanager
from functools import partial, wraps
from pathlib import Path
from typing import Any, Callable, Iterator  # noqa: UP035

LIMIT_VARIABLE = "PRECISION_TUNER_RECORD_LIMIT"
_SESSIONS = "onnxruntime.capi.onnxruntime_inference_collection"
_BOUND = "_precision_tuner_inputs"


def chosen(calls: dict[str, dict[str, float]], limit: int) -> set[str]:
    """By name, from their features. First come those that hold most extremes, and then an even draw of the rest."""
    drawn = sorted(calls, key=lambda name: calls[name]["draw"])
    if len(drawn) <= limit:
        return set(drawn)
    extremes: Counter[str] = Counter()
    for feature in sorted(calls[drawn[0]].keys() - {"draw", "time"}):
        values = [calls[name].get(feature, 0) for name in drawn]
        if min(values) < max(values):
            extremes.update(drawn[values.index(end(values))] for end in (min, max))
    return set(sorted(drawn, key=lambda name: -extremes[name])[:limit])


@contextmanager
def _own_errors_ignored() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if _is_from_a_signal_handler(error):
            raise


def _is_from_a_signal_handler(error: Exception) -> bool:
    """Such as a timeout, which is the program's own although it is raised here."""
    handlers = {getattr(signal.getsignal(number), "__code__", None) for number in signal.valid_signals()}
    return any(frame.f_code in handlers for frame, _ in traceback.walk_tb(error.__traceback__))


def file_stamp(path: str | Path) -> list[Any]:
    return [str(path), (status := Path(path).stat()).st_size, status.st_mtime_ns]


class _Recorder:
    """One for each process. Whatever goes wrong here is noted in the spool, and never reaches the program."""

    def __init__(self, spool: Path, limit: int) -> None:
        self._spool, self._limit = spool, limit
        self._start()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._start)

    def _start(self) -> None:
        self._lock, self._process = threading.Lock(), os.urandom(6).hex()
        self._kept: dict[Path, dict[str, dict[str, float]]] = {}
        self._counts: Counter[Path] = Counter()

    def around(self, run: Callable[..., Any], inputs_of: Callable[..., dict[str, Any]]) -> Callable[..., Any]:
        """The inputs are read first, since a run may overwrite them, and kept only if it takes them."""

        @wraps(run)
        def recorded(session: Any, *arguments: Any, **options: Any) -> Any:
            inputs = self._guarded(session, lambda _: _arrays(inputs_of(*arguments, **options)))
            result = run(session, *arguments, **options)
            if inputs:
                self._guarded(session, partial(self._offer, inputs))
            return result

        return recorded

    def _guarded(self, session: Any, action: Callable[[Path], Any]) -> Any:
        with _own_errors_ignored():
            folder = self._folder(session)
            try:
                return action(folder)
            except Exception as error:
                if _is_from_a_signal_handler(error):
                    raise
                (folder / "problem.txt").write_text(f"{type(error).__name__}: {error}", "utf-8", "replace")
        return None

    def _folder(self, session: Any) -> Path:
        if "_precision_tuner_folder" not in vars(session):
            path = getattr(session, "_precision_tuner_path", None)
            content = json.dumps(path).encode() if path else session._model_bytes
            folder = self._spool / hashlib.sha256(content).hexdigest()[:16]
            folder.mkdir(exist_ok=True)
            unfinished = folder / f"{os.urandom(6).hex()}.part"
            unfinished.write_bytes(content)
            unfinished.replace(folder / ("model.path" if path else "model.onnx"))
            session._precision_tuner_folder = folder
        return session._precision_tuner_folder

    def _offer(self, inputs: dict[str, Any], folder: Path) -> None:
        features = _features(inputs)
        with self._lock:
            self._counts[folder] += 1
            name, kept = f"{self._process}-{self._counts[folder]}", self._kept.setdefault(folder, {})
            features["draw"] = int(hashlib.sha256(name.encode()).hexdigest()[:12], 16)
            calls = {**kept, name: features}
            if name in (wanted := chosen(calls, self._limit)):
                _save(folder / f"{name}.npz", inputs, features)
                kept[name] = features
            for dropped in kept.keys() - wanted:
                del kept[dropped]
                for suffix in (".json", ".npz"):
                    (folder / f"{dropped}{suffix}").unlink()


def _arrays(inputs: dict[str, Any]) -> dict[str, Any]:
    import numpy as np

    def array(value: Any) -> Any:
        value = value() if callable(value) else value
        return np.array(value.numpy() if hasattr(value, "numpy") else value)

    arrays = {name: array(value) for name, value in inputs.items()}
    if unfit := [name for name, values in arrays.items() if values.dtype.kind not in "biuf"]:
        raise TypeError(f"input {unfit[0]!r} is no tensor of numbers")
    return arrays


def _features(inputs: dict[str, Any]) -> dict[str, float]:
    import numpy as np

    features = {"time": time.time(), "size": sum(values.size for values in inputs.values())}
    for name, values in inputs.items():
        features.update({f"{axis} of {name}": size for axis, size in enumerate(values.shape)})
        if values.dtype.kind == "f":
            features[f"peak of {name}"] = float(np.abs(values).max(initial=0, where=np.isfinite(values)))
    return features


def _save(path: Path, inputs: dict[str, Any], features: dict[str, float]) -> None:
    """The features come last, so a call that has them is whole. `np.savez` cannot take every name."""
    import numpy as np

    with zipfile.ZipFile(path, "w") as archive:
        for name, values in inputs.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as stream:
                np.save(stream, values)
    (unfinished := path.with_suffix(".part")).write_text(json.dumps(features))
    unfinished.replace(path.with_suffix(".json"))


def _at_address(device_type: str, device_id: int, element_type: Any, shape: Any, buffer_ptr: int) -> Any:
    """The values that were bound by their address."""
    import numpy as np

    values = np.empty(tuple(shape), element_type)
    if device_type == "cpu":
        ctypes.memmove(values.ctypes.data, buffer_ptr, values.nbytes)
    elif values.nbytes:
        driver = ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")
        ends = ctypes.c_void_p(values.ctypes.data), ctypes.c_uint64(buffer_ptr), ctypes.c_size_t(values.nbytes)
        if status := driver.cuCtxSynchronize() or driver.cuMemcpyDtoH_v2(*ends):
            raise RuntimeError(f"an input on {device_type} could not be read (CUDA error {status})")
    return values


def _after(owner: Any, method: str, note: Callable[..., Any]) -> None:
    original = getattr(owner, method)

    @wraps(original)
    def noting(*arguments: Any, **options: Any) -> Any:
        result = original(*arguments, **options)
        with _own_errors_ignored():
            note(*arguments, **options)
        return result

    setattr(owner, method, noting)


def _patch(module: Any, recorder: _Recorder) -> None:
    """Each function names its parameters as ONNX Runtime does, since a program may pass them by keyword."""

    def bound(binding: Any) -> dict[str, Any]:
        return vars(binding).setdefault(_BOUND, {})

    def note_path(session: Any, *_: Any, **__: Any) -> None:
        session._precision_tuner_path = session._model_path and file_stamp(Path(session._model_path).absolute())

    def note_address(binding: Any, name: str, *rest: Any, **options: Any) -> None:
        bound(binding)[name] = partial(_at_address, *rest, **options)

    def note_array(binding: Any, name: str, arr_on_cpu: Any) -> None:
        """ONNX Runtime copies an array that is not contiguous, and reads any other at each run."""
        bound(binding)[name] = arr_on_cpu if arr_on_cpu.flags.c_contiguous else arr_on_cpu.copy()

    _after(module.InferenceSession, "__init__", note_path)
    _after(module.IOBinding, "bind_cpu_input", note_array)
    _after(module.IOBinding, "bind_ortvalue_input", lambda own, name, ortvalue: bound(own).update({name: ortvalue}))
    _after(module.IOBinding, "bind_input", note_address)
    _after(module.IOBinding, "clear_binding_inputs", lambda own: bound(own).clear())
    feeds: dict[str, Callable[..., dict[str, Any]]] = {
        "run": lambda output_names, input_feed, *_, **__: input_feed,
        "run_async": lambda output_names, input_feed, *_, **__: input_feed,
        "run_with_ort_values": lambda output_names, input_dict_ort_values, *_, **__: input_dict_ort_values,
        "run_with_iobinding": lambda iobinding, *_, **__: bound(iobinding),
    }
    for method in feeds.keys() & vars(module.Session).keys():
        setattr(module.Session, method, recorder.around(getattr(module.Session, method), feeds[method]))


class _Finder:
    """Patches ONNX Runtime if the program imports it, and not before."""

    def __init__(self, recorder: _Recorder) -> None:
        self._recorder = recorder

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        spec: Any = importlib.machinery.PathFinder.find_spec(name, path) if name == _SESSIONS else None
        if spec:
            _after(spec.loader, "exec_module", partial(_patch, recorder=self._recorder))
        return spec


def _start() -> None:
    """The program's own `sitecustomize`, which this file hides, still runs."""
    spool = Path(__file__).parent
    sys.meta_path.insert(0, _Finder(_Recorder(spool, int(os.environ[LIMIT_VARIABLE]))))
    sys.path[:] = [entry for entry in sys.path if Path(entry) != spool]
    if (spec := importlib.machinery.PathFinder.find_spec(__name__)) and spec.loader:
        sys.modules[__name__] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    _start()
