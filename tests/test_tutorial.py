"""The commands of docs/tutorial.md, run in order as they stand on the page."""

import os
import re
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
from graphs import Example, normal, parse

ROOT = Path(__file__).parents[1]
PAGE = (ROOT / "docs" / "tutorial.md").read_text()
SETUP, *BLOCKS = re.findall(r"```(\w+)\n(.*?)```", PAGE, re.S)
EXPORT = "python export.py"


def steps():
    """Each block of commands, with the output that is shown for it. The CI workflow comes last."""
    for (language, text), (next_language, shown) in zip(BLOCKS, [*BLOCKS[1:], ("sh", "")], strict=True):
        if language == "sh":
            yield text.splitlines(), "" if next_language == "sh" else shown
    yield re.findall(r"- run: (tune .*)", PAGE), ""


def shell(line, folder):
    """What a line prints, once it has ended as its comment says. Any GPU is hidden."""
    programs = 'python() { "$PYTHON" "$@"; }; tune() { python -m precision_tuner "$@"; }'
    environment = os.environ | {"PYTHON": sys.executable, "CUDA_VISIBLE_DEVICES": ""}
    command = ["bash", "-c", f"{programs}; {line}"]
    run = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, check=False)
    assert run.returncode == (3 if "needs a GPU" in line else int("exits 1" in line)), (line, run.stdout, run.stderr)
    return run.stdout


def export_stand_in(folder):
    """As in T5, RMS norms square values that are too large. There are enough for the policy to give each a line."""
    norms = ["block.1/layer.0/layer_norm", "block.2/layer.1/DenseReluDense/input_norm", "final_layer_norm"]
    lines, names = ["x0 = Gather(table, input_ids)"], ["embed_tokens"]
    for i, norm in enumerate(norms):
        lines.append(
            f"h{i} = MatMul(x{i}, w)  square{i} = Pow(h{i}, two)  mean{i} = ReduceMean<axes=[-1]>(square{i})"
            f"  root{i} = Sqrt(mean{i})  x{i + 1} = Div(h{i}, root{i})"
        )
        names += [f"{norm}_projection", *[norm] * 4]
    proto = parse(
        f"(int64[2,32] input_ids) => (float[2,32,64] x3) {{ {'  '.join(lines)} }}",
        table=normal(50, 64),
        w=normal(64, 64, seed=1, scale=100),
        two=2.0,
    )
    for node, name in zip(proto.graph.node, names, strict=True):
        node.name = f"/encoder/{name}/{node.op_type}"
    example = Example(proto, lambda seed: {"input_ids": np.random.default_rng(seed).integers(0, 50, (2, 32))})
    example.save(folder)[0].rename(folder / "t5.onnx")


def test_the_setup_leads_to_the_export_script():
    (folder,) = re.findall(r"^cd (\S+)$", SETUP[1], re.M)
    assert (ROOT / folder / EXPORT.split()[1]).is_file()


def test_the_commands_run_on_a_small_model_with_the_same_fault(tmp_path):
    export_stand_in(tmp_path)
    printed = "".join(shell(line, tmp_path) for lines, _ in steps() for line in lines if line != EXPORT)
    for text in [
        "Emulated fp16 fails on sample",
        "1. overflow\n   Node:     /encoder/block.1/layer.0/layer_norm/Pow",
        "Winner: fp16 + range pins",
        "DRAFT (emulated): scored by emulation on your data, not by an engine.",
        "Wrote t5.policy.yaml, t5.html",
        "status: emulated",
        "t5.policy.yaml passes under emulation only.",
        "Changed: the rules were edited",
        "Fails: the policy lacks the overflow guard",
        "broken.policy.yaml FAILS under emulation.",
    ]:
        assert text in PAGE
        assert text in printed


def without_figures(text):
    """They vary with the CPU and the versions, and so does the padding of a table."""
    return " ".join(re.sub(r"\d[\d.]*(e[-+]?\d+)?", "0", text).split())


@pytest.mark.skipif(not (find_spec("torch") and find_spec("transformers")), reason="needs torch and transformers")
def test_flan_t5_gives_the_output_that_is_shown(tmp_path):
    shutil.copy(ROOT / "examples" / "flan_t5" / "export.py", tmp_path)
    for lines, shown in steps():
        printed = without_figures("".join(shell(line, tmp_path) for line in lines))
        for piece in map(without_figures, shown.split("...")):
            assert piece in printed
            printed = printed.partition(piece)[2] if piece else printed
