"""Every kernel that an NVIDIA GPU may be given assembles, for Ampere and for Hopper."""

import shutil

import pytest
from nvidia_gpus import A100, H100
from nvidia_gpus.assembly import assemble
from nvidia_gpus.emulator import Emulated
from support import NHWC, problems

from faltung import finder
from faltung.runtime import probes

pytestmark = pytest.mark.skipif(not shutil.which("clang-14"), reason="needs clang-14 and libclc-14")

LAYERS = (
    f"convfp16 -n 8 -c 64 -H 28 -W 28 -k 64 -p 1 -q 1 -u 2 -v 2 {NHWC}",
    "convbfp16 -n 8 -c 32 -H 28 -W 28 -k 64 -p 1 -q 1 -b 1 --activation silu -F 1",
    "conv -n 8 -c 128 -H 14 -W 14 -k 128 -p 1 -q 1",
    f"convint8 -n 8 -c 128 -H 14 -W 14 -k 128 -p 1 -q 1 {NHWC} -F 1",
    f"convfp16 -n 8 -c 96 -H 28 -W 28 -k 96 -g 96 -p 1 -q 1 {NHWC}",
    f"convint8 -n 8 -c 96 -H 28 -W 28 -k 96 -g 96 -p 1 -q 1 {NHWC} -F 1",
    "convfp16 -n 8 -c 96 -H 14 -W 14 -k 96 -g 96 -p 1 -q 1",
    "convfp16 -n 8 -c 96 -H 28 -W 28 -k 96 -g 96 -y 13 -x 13 -p 6 -q 6",
)


def _launches():
    """One for each kernel, type, direction and target."""
    launches = {}
    for target, device in ("sm_80", A100), ("sm_90a", H100):
        for problem in (problem for layer in LAYERS for problem in problems(layer)):
            for solution in finder.immediate(problem, device).solutions:
                for launch in solution.choice.plan(problem, device).launches:
                    varies = "mma" in launch.kernel or launch.defines.get("IN_WORDS")
                    manner = f"{problem.dtype}-{problem.direction}" if varies else ""
                    launches.setdefault(f"{launch.kernel}-{target}-{manner}", (launch, target))
    return [pytest.param(*case, id=name) for name, case in launches.items()]


@pytest.mark.parametrize(("launch", "target"), _launches())
def test_kernel_assembles(launch, target, tmp_path):
    assert "Performance Loss" not in assemble(launch, tmp_path, target)  # serialised wgmma, or setmaxnreg ignored


@pytest.mark.cpu
def test_the_probes_pass_on_the_emulator(device, monkeypatch):
    monkeypatch.setattr(probes, "Executable", Emulated)
    assert [name for name, (*_, probe) in probes._PATHS.items() if probe(device)] == ["ptx", "wgmma"]
