"""The wheel, built from the sdist, holds all that the package needs outside the checkout."""

import os
import shutil
import subprocess
import sys
import zipfile

from support import ROOT

JOB = "conv -n 1 -c 8 -H 9 -W 9 -k 8 -F 1 -t 1"


def test_the_wheel_runs_the_main_job(tmp_path):
    source = shutil.copytree(
        ROOT, tmp_path / "source", ignore=shutil.ignore_patterns(".*", "*.egg-info", "__pycache__")
    )
    subprocess.run([sys.executable, "-m", "build", "--no-isolation", source], check=True, capture_output=True)
    (wheel,) = source.glob("dist/*.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(tmp_path / "site")
        files = (path for path in ROOT.glob("faltung/**/*") if path.is_file() and "__pycache__" not in path.parts)
        assert {str(path.relative_to(ROOT)) for path in files} <= set(archive.namelist())

    code = f"import faltung.driver as driver; print(driver.__file__); driver.main({JOB.split()})"
    path = os.pathsep.join([str(tmp_path / "site"), os.environ.get("PYTHONPATH", "")])
    done = subprocess.run(
        [sys.executable, "-c", code],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": path},
        capture_output=True,
        text=True,
    )
    assert done.stdout.startswith(str(tmp_path / "site"))
    assert (done.returncode, done.stdout.count("Verifies OK")) == (0, 2), done.stderr
