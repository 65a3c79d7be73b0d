"""The install table, the advice for each of its rows, and the trial builds."""

from dataclasses import dataclass, replace
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from scripted import ScriptedBackend

from precision_tuner import MachineError, doctor
from precision_tuner.backends.emulate import EmulateBackend
from precision_tuner.backends.tensorrt.library import import_tensorrt
from precision_tuner.health.installation import Installation, Problem
from precision_tuner.health.result import DoctorResult, doctor_lines

ROOT = Path(__file__).parents[2]
CUDA_13 = {"cuda-bindings": "13.5.1", "onnxruntime-gpu": "1.32.0", "tensorrt": "11.4", "tensorrt-cu13-libs": "11.4"}
CUDA_12 = {"cuda-bindings": "12.9.4", "onnxruntime-gpu": "1.26.0", "tensorrt-cu12": "11.4"}
JETPACK_6 = {"cuda-bindings": "12.9.4", "onnxruntime": "1.23.2", "tensorrt": "10.3.0"}
BOTH = "pip uninstall -y onnxruntime onnxruntime-gpu && pip install"


def without_tensorrt(packages):
    return {name: version for name, version in packages.items() if not name.startswith("tensorrt")}


@pytest.mark.parametrize(
    ("driver", "packages", "remedies"),
    [
        ("13.0", CUDA_13, []),
        ("13.0", CUDA_12, []),
        ("13.0", without_tensorrt(CUDA_13), ["pip install tensorrt-cu13"]),
        ("13.0", CUDA_13 | {"onnxruntime": "1.32.0"}, [f"{BOTH} 'onnxruntime-gpu'"]),
        ("12.4", CUDA_12, []),
        ("12.4", without_tensorrt(CUDA_12), ["pip install tensorrt-cu12"]),
        ("12.4", CUDA_12 | {"onnxruntime": "1.32.0"}, [f"{BOTH} 'onnxruntime-gpu<1.27'"]),
        (
            "12.4",
            CUDA_13,
            [
                "pip install 'onnxruntime-gpu<1.27'",
                "pip install 'cuda-bindings==12.*'",
                "pip uninstall -y tensorrt tensorrt-cu13-libs && pip install tensorrt-cu12",
            ],
        ),
        (
            "12.4",
            without_tensorrt(CUDA_12) | {"tensorrt-rtx": "1.7", "tensorrt-rtx-cu13": "1.7"},
            ["pip uninstall -y tensorrt-rtx tensorrt-rtx-cu13 && pip install tensorrt-rtx-cu12"],
        ),
        ("11.8", CUDA_12, ["install NVIDIA driver 525 or later"]),
        ("Jetson", JETPACK_6, []),
        ("Jetson", JETPACK_6 | {"cuda-bindings": "13.5.1"}, ["pip install 'cuda-bindings==12.*'"]),
        ("Jetson", JETPACK_6 | {"onnxruntime-gpu": "1.23.0"}, ["pip uninstall -y onnxruntime"]),
        ("Jetson", JETPACK_6 | {"tensorrt-cu12": "10.16"}, ["pip uninstall -y tensorrt tensorrt-cu12"]),
        (
            "Jetson",
            without_tensorrt(JETPACK_6),
            ["python3 -m venv --system-site-packages .venv && .venv/bin/pip install '.[cuda12]'"],
        ),
        (None, without_tensorrt(CUDA_13), []),
    ],
)
def test_each_mismatch_gets_the_command_that_mends_it(driver, packages, remedies):
    is_jetson, has_tensorrt = driver == "Jetson", packages != without_tensorrt(packages)
    installation = Installation("Linux", is_jetson, "12.6" if is_jetson else driver, packages, has_tensorrt)
    assert [problem.remedy for problem in installation.problems()] == remedies
    shown = "\n".join(doctor_lines(DoctorResult(installation, list(installation.problems()))))
    assert all(remedy in shown for remedy in remedies)


def required(extra, machine):
    """What an extra asks pip for on Linux, by package."""
    project = pytest.importorskip("tomllib").loads((ROOT / "pyproject.toml").read_text())["project"]
    pending, found = [*project["dependencies"], f"precision-tuner[{extra}]"], {}
    for one in map(Requirement, pending):
        if one.name == "precision-tuner":
            pending += [line for name in one.extras for line in project["optional-dependencies"][name]]
        elif not one.marker or one.marker.evaluate({"sys_platform": "linux", "platform_machine": machine}):
            found[one.name] = one.specifier & found.get(one.name, "")
    return {name: versions for name, versions in found.items() if name.startswith(("tensorrt", "onnxruntime", "cuda"))}


@pytest.mark.parametrize(
    ("extra", "machine", "allowed", "refused"),
    [
        ("tensorrt", "x86_64", {"tensorrt": "11.4", "onnxruntime-gpu": "1.32", "cuda-bindings": "13.5"}, {}),
        ("tensorrt-cu12", "x86_64", CUDA_12, {"onnxruntime-gpu": "1.27", "cuda-bindings": "13.0"}),
        ("cuda12", "aarch64", without_tensorrt(JETPACK_6), {"cuda-bindings": "13.0"}),
    ],
)
def test_each_line_of_the_install_table_asks_for_builds_that_fit(extra, machine, allowed, refused):
    assert f"pip install '.[{extra}]'" in (ROOT / "README.md").read_text()
    found = required(extra, machine)
    assert found.keys() == allowed.keys()
    assert all(version in found[name] for name, version in allowed.items())
    assert not any(version in found[name] for name, version in refused.items())


def verdicts(result):
    return {outcome.subject: outcome.verdict for outcome in result.outcomes}


@pytest.mark.usefixtures("inline_workers")
def test_a_builder_that_follows_its_plans_passes_and_one_that_lacks_a_type_says_so():
    result = doctor(backend=ScriptedBackend(lacks={"fp8": "too old"}))
    assert result.passed
    assert [subject for subject, verdict in verdicts(result).items() if verdict != "works"] == ["fp8"]
    assert "  fp8: absent (too old)" in doctor_lines(result)


@dataclass
class IgnoringPins(ScriptedBackend):
    def build(self, model, plan, profile):
        if plan.default == "bf16":
            raise RuntimeError("cannot open '/home/a person/x.so': no such file")
        return EmulateBackend().build(model, replace(plan, pinned=frozenset()), profile)


@pytest.mark.usefixtures("inline_workers")
def test_a_builder_that_ignores_pins_is_caught_and_no_path_is_shown():
    result = doctor(backend=IgnoringPins())
    faults = {subject: verdict for subject, verdict in verdicts(result).items() if verdict != "works"}
    assert (result.passed, faults) == (False, {"pins": "fails", "a lone fp32 product": "narrowed", "bf16": "fails"})
    assert "  bf16: fails (cannot open '(a path)': no such file)" in doctor_lines(result)


def test_without_a_gpu_it_says_so_and_a_broken_onnx_runtime_gets_its_remedy(cli, tmp_path):
    run = cli("doctor")
    assert (run.returncode, "only drafts" in run.stdout) == (3, True)
    (tmp_path / "onnxruntime.py").write_text("raise ImportError(f'{__file__} is broken')")
    run = cli("doctor")
    assert (run.returncode, BOTH in run.stdout, str(tmp_path) in run.stdout) == (1, True, False)


def test_a_windows_path_is_left_out_too():
    result = DoctorResult(Installation.here(), [Problem(r"no C:\Users\A Person\trt.dll", "")])
    assert "Person" not in "".join(doctor_lines(result))


@pytest.mark.gpu
def test_this_machine_passes():
    try:
        version = import_tensorrt().__version__
    except MachineError as error:
        pytest.skip(str(error))
    result = doctor()
    assert result.passed, list(doctor_lines(result))
    if version.startswith("8."):
        assert [subject for subject, verdict in verdicts(result).items() if verdict == "absent"] == ["bf16", "fp8"]
