import shutil
import subprocess
import sys
from pathlib import Path

import precision_tuner


def test_a_change_in_any_package_changes_the_version_that_trials_are_stored_under(tmp_path):
    copy = shutil.copytree(Path(precision_tuner.__file__).parent, tmp_path / "precision_tuner")
    script = "from precision_tuner.system.software import software; print(software()['precision-tuner'])"

    def version():
        return subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)

    before = version()
    with (copy / "accuracy" / "gate.py").open("a") as source:
        source.write("# changed")
    assert version() != before
