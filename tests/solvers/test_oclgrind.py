"""The portable kernels under Oclgrind, which finds stray accesses, races and divergent barriers."""

import os
import shutil
import subprocess
import sys

import pytest
from support import NDHWC, NHWC, ROOT

pytestmark = pytest.mark.skipif(not shutil.which("oclgrind"), reason="needs oclgrind")

# Each has a whole tile and a ragged one, or falls just short of one, along every axis that its kernels cut.
DENSE = "-n 2 -c 5 -H 5 -W 7 -k 18 -p 1 -q 1"
CASES = {
    "ConvDirectNaiveConvFwd": [f"conv {DENSE} -F 1"],
    "ConvDirectNaiveConvBwd": [f"conv {DENSE} -F 2"],
    "ConvDirectNaiveConvWrw": [f"conv {DENSE} -F 4"],
    "im2col_gemm": [f"convfp16 {DENSE} -u 2"],
    "implicit_gemm": [f"conv {DENSE} -u 2 -b 1", f"convfp16 -n 5 -c 4 -H 9 -W 9 -k 8 {NHWC}", f"convint8 {DENSE}"],
    "winograd_2x2": [f"conv -n 1 -c 3 -H 3 -W 5 -k 5 -p 1 -q 2 -j 2 {NHWC}"],
    "winograd_4x4": ["conv -n 1 -c 5 -H 5 -W 7 -k 3 -p 1 -q 1"],
    "winograd_rows": [f"conv -_ 3 -n 1 -c 3 -! 3 -H 2 -W 9 -k 5 -y 1 -x 5 -$ 1 -q 2 {NDHWC}"],
    "depthwise": [f"convfp16 -n 2 -c 10 -H 5 -W 9 -k 10 -g 10 -p 1 -q 1 -u 2 -v 2 {NHWC}"],
    "depthwise_strips": [
        f"convfp16 -n 2 -c 12 -H 5 -W 9 -k 12 -g 12 -p 1 -q 1 -u 2 {NHWC}",
        "conv -n 3 -c 5 -H 5 -W 9 -k 5 -g 5 -p 1 -q 1",
    ],
    "depthwise_planes": ["convfp16 -n 3 -c 24 -H 5 -W 9 -k 24 -g 24 -p 1 -q 1 -u 2 -v 2"],
    "direct": ["conv -n 2 -c 6 -H 5 -W 19 -k 9 -g 3 -p 1 -q 1 -v 2", f"convbfp16 -n 1 -c 16 -H 5 -W 9 -k 3 {NHWC}"],
    "register_tiles": [
        f"conv {DENSE} -v 2",
        f"conv {DENSE} {NHWC}",
        f"convfp16 -n 1 -c 16 -H 4 -W 9 -k 16 -g 8 {NHWC}",
        f"convint8 -n 1 -c 6 -H 4 -W 5 -k 5 {NHWC}",
        "conv -n 2 -c 5 -H 3 -W 9 -k 7 -y 1 -x 1",
        "conv -n 1 -c 5 -H 3 -W 19 -k 7 -y 1 -x 1 -u 2 -v 2",
        f"conv -n 2 -c 4 -H 3 -W 3 -k 16 -y 1 -x 1 {NHWC}",
    ],
}
RUN = """
import sys
from dataclasses import replace
from support import STYLES, problems, run_plan
from faltung import solvers
from faltung.runtime import get_device

solver, style, device, count = solvers.solver_named(sys.argv[1]), STYLES[sys.argv[2]], get_device("Oclgrind"), 0
for problem in (problem for command in sys.argv[3:] for problem in problems(command)):
    if not solver.refusals(problem, style):
        trial, _ = run_plan(problem, solvers.Choice.best_guess(solver, problem, style).plan(problem, style), device)
        assert (verdict := trial.against_cpu_reference()).passed, verdict
        count += 1
print(count)
"""
ONLY = {"depthwise_planes": "gpu", "depthwise_strips": "gpu", "register_tiles": "cpu"}


def under_oclgrind(code, arguments, log):
    # Oclgrind cannot run what LLVM makes of `restrict` in a function that it inlines.
    options = [
        "--data-races",
        "--build-options",
        "-Drestrict=",
        "--local-mem-size",
        str(2**18),
        "--log",
        log,
        "--max-errors",
        "3",
    ]
    command = ["oclgrind", *options, sys.executable, "-c", code, *arguments]
    uncached = os.environ | {"FALTUNG_CUSTOM_CACHE_DIR": str(log.parent)}
    done = subprocess.run(command, cwd=ROOT / "tests", env=uncached, capture_output=True, text=True, timeout=600)
    return done, log.read_text()


@pytest.mark.parametrize(
    ("solver", "style"), [(name, style) for name in CASES for style in ("cpu", "gpu") if ONLY.get(name, style) == style]
)
def test_kernels_run_clean(solver, style, tmp_path):
    done, log = under_oclgrind(RUN, [solver, style, *CASES[solver]], tmp_path / "log")
    assert log == ""
    assert done.returncode == 0, done.stderr
    assert int(done.stdout) >= len(CASES[solver])


def test_splits_are_turned_cleanly(tmp_path):
    """Only a large result is, so this device has one compute unit."""
    turning = """
from dataclasses import replace
from support import STYLES, problem, run_plan
from faltung.runtime import get_device
from faltung.solvers.splits import add_splits
from faltung.solvers.workspace import Workspace
layer, style = problem("conv -n 1 -c 12 -H 3 -W 3 -k 11 -F 4"), replace(STYLES["gpu"], compute_units=1)
workspace = Workspace(style)
partials = workspace.take(layer.dtype, layer.w.shape, (0, 1, 3, 4, 5, 2), copies=3)
launch = add_splits(layer, style, partials, 3)
run_plan(layer, workspace.plan([launch]), get_device("Oclgrind"))
print(launch.kernel)
"""
    done, log = under_oclgrind(turning, [], tmp_path / "log")
    assert (log, done.stdout.strip()) == ("", "add_and_turn"), done.stderr


def test_a_stray_read_is_reported(tmp_path):
    planted = RUN.replace("plan(problem, style), device", "plan(wider(problem), style), device").replace(
        "solver, style,", "wider = lambda p: replace(p, x=replace(p.x, offset=1))\nsolver, style,"
    )
    assert "Invalid read" in under_oclgrind(planted, ["85", "gpu", f"conv {DENSE} -F 1"], tmp_path / "log")[1]
